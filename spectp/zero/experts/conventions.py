"""The ways in which models call a module of experts.

Each comes down to a `Routing`. Given rows that have reached their experts, a convention can also
call the module on just those.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp.tensor.arguments import Args
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.own_experts import OwnExperts

Forward = Callable[..., Tensor]
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
_CHUNK_ELEMENTS = 1 << 26


class Routing(NamedTuple):
    tokens: Tensor  # (tokens, width)
    experts: Tensor  # (tokens, k): those that each token goes to
    weights: Tensor | None = None  # (tokens, k), of their results. None only where k is 1.


def weighted_sum(results: Tensor, weights: Tensor | None) -> Tensor:
    """Sums (tokens, k, width) over k, in chunks, since float32 weights widen the product."""
    if weights is None:
        return results.squeeze(1)
    step = max(_CHUNK_ELEMENTS // max(results.shape[1:].numel(), 1), 1)
    pairs = zip(results.split(step), weights.split(step), strict=True)
    sums = [(rows * scales.unsqueeze(-1)).sum(1).to(rows.dtype) for rows, scales in pairs]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def _are_tokens(value: object, ndim: int = 2) -> bool:
    return isinstance(value, Tensor) and value.ndim == ndim and value.dtype in DTYPES


def _are_indices(value: object, ndim: int) -> bool:
    is_integer = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return isinstance(value, Tensor) and is_integer and value.ndim == ndim


def _in_expert_order(run: Callable[[Tensor], Tensor], rows: Tensor, experts: Tensor) -> Tensor:
    order = experts.argsort(stable=True)
    return run(rows.index_select(0, order)).index_select(0, order.argsort())


@dataclass(frozen=True)
class Convention:
    """One way of calling a module of experts. Each subclass names its arguments."""

    count: int  # of the experts

    def example(self, noise: Callable[..., Tensor], width: int, experts: Sequence[int]) -> Args:
        """Arguments that use these `experts`, and no others if that is possible."""
        raise NotImplementedError

    def routing(self, args: Args) -> Routing | None:
        """None if `args` are not of this convention."""
        raise NotImplementedError

    def run(self, forward: Forward, rows: Tensor, experts: Tensor, own: range) -> Tensor:
        """The result of each row's one expert, which is among this rank's `own`."""
        raise NotImplementedError

    def shaped(self, result: Tensor) -> Tensor:
        """What the module would return, given a row for each token."""
        return result

    @property
    def segments(self) -> int:
        """Context ranks share out each of so many equal parts of the tokens."""
        return 1


class Routed(Convention):
    """`module(tokens, chosen_experts, routing_weights)`, as most of transformers' models call."""

    def example(self, noise: Callable[..., Tensor], width: int, experts: Sequence[int]) -> Args:
        k, listed = min(len(experts), 2), [*experts, *experts]
        chosen = [listed[start : start + k] for start in (*range(len(experts)), 0)]
        return noise(len(chosen), width), torch.tensor(chosen), noise(len(chosen), k)

    def routing(self, args: Args) -> Routing | None:
        if len(args) != 3 or not (_are_tokens(args[0]) and _are_indices(args[1], 2)):
            return None
        fits = _are_tokens(args[2]) and args[2].shape == args[1].shape
        return Routing(*args) if fits and args[0].shape[0] == args[1].shape[0] else None

    def run(self, forward: Forward, rows: Tensor, experts: Tensor, own: range) -> Tensor:
        return forward(rows, experts.unsqueeze(1), rows.new_ones(len(rows), 1))


@dataclass(frozen=True)
class Sorted(Convention):
    """`module(rows, counts)`, with the rows sorted by expert."""

    counts_are_listed: bool  # and not a tensor

    def _counts(self, experts: Tensor) -> Any:
        counts = experts.bincount(minlength=self.count)
        return counts.tolist() if self.counts_are_listed else counts

    def example(self, noise: Callable[..., Tensor], width: int, experts: Sequence[int]) -> Args:
        chosen = torch.tensor([*experts, *experts, experts[0]])
        return noise(len(chosen), width), self._counts(chosen)

    def routing(self, args: Args) -> Routing | None:
        if len(args) != 2 or not _are_tokens(rows := args[0]):
            return None
        if isinstance(counts := args[1], list | tuple):
            counts = torch.tensor(counts, device=rows.device)
        if not _are_indices(counts, 1) or counts.shape[0] != self.count:
            return None
        experts = torch.repeat_interleave(full_tensor(counts).to(rows.device))
        # Rows beyond the last expert's are padding, whose results the model does not use.
        padding = experts.new_full((max(rows.shape[0] - len(experts), 0),), self.count - 1)
        return Routing(rows, torch.cat([experts, padding])[: rows.shape[0], None])

    def run(self, forward: Forward, rows: Tensor, experts: Tensor, own: range) -> Tensor:
        return _in_expert_order(lambda rows: forward(rows, self._counts(experts)), rows, experts)


@dataclass(frozen=True)
class Stacked(Convention):
    """`module(rows)`, with equally many for each expert: in a dim of their own, or all in one."""

    ndim: int

    def example(self, noise: Callable[..., Tensor], width: int, experts: Sequence[int]) -> Args:
        return (self.shaped(noise(3 * self.count, width)),)

    def routing(self, args: Args) -> Routing | None:
        if len(args) != 1 or not _are_tokens(x := args[0], self.ndim):
            return None
        if x.shape[0] % self.count or (self.ndim == 3 and x.shape[0] != self.count):
            return None
        rows = x.flatten(0, -2)
        experts = torch.arange(self.count, device=rows.device)
        return Routing(rows, experts.repeat_interleave(rows.shape[0] // self.count)[:, None])

    def run(self, forward: Forward, rows: Tensor, experts: Tensor, own: range) -> Tensor:
        each = len(rows) // max(len(own), 1)

        def on_own(rows: Tensor) -> Tensor:
            part = rows[: each * len(own)]
            if self.ndim == 3:
                stacked = OwnExperts.of(part.unflatten(0, (len(own), each)), own, self.count)
            else:
                stacked = OwnExperts.of(part, own, self.count, each)
            result: Any = forward(stacked)
            results = result.part.flatten(0, -2)
            return results if own else rows.new_zeros(len(rows), results.shape[1]).to(results)

        return _in_expert_order(on_own, rows, experts)

    def shaped(self, result: Tensor) -> Tensor:
        each = result.shape[0] // self.count
        return result.unflatten(0, (self.count, each)) if self.ndim == 3 else result

    @property
    def segments(self) -> int:
        return self.count


def conventions(count: int) -> list[Convention]:
    by_counts = Sorted(count, False), Sorted(count, True)
    return [Routed(count), *by_counts, Stacked(count, 2), Stacked(count, 3)]
