"""Follows every allocation of one pass on meta tensors, and finds the most that is held at once.

A layer that stands for several counts so many times: for what it leaves to a later phase (saved
tensors, its part of a cache, gradients), and for its traffic. Its temporaries count once.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import accumulate, count
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.comm.records import CollectiveRecord, logging_to, open_logs
from spectp.planner.meta_kernels import KnownValues
from spectp.planner.sizing.layer_sampling import by_parameter
from spectp.planner.sizing.operations import flops_of
from spectp.spec.mesh import CP
from spectp.tensor.arguments import tensor_arguments, tensors_in
from spectp.tensor.wrapper import stored


@dataclass
class _Block:
    nbytes: int
    more: int  # how many more layers its own stands for
    made: float
    is_of_experts: bool
    freed: float = inf


class ExpertLayers(NamedTuple):
    """What expert ranks could split."""

    most: int = 1  # experts in one layer
    weights: frozenset[int] = frozenset()  # by id
    # For each module of experts, how many rows its arguments send to them.
    rows: Mapping[nn.Module, Callable[[Any], int]] = {}


@dataclass
class Effort:
    """What takes time in a pass."""

    flops: Counter[torch.dtype] = field(default_factory=Counter)
    moved: int = 0  # the bytes that ops read and write
    # Both by axis, and by whether backward makes them.
    received: Counter[tuple[str, bool]] = field(default_factory=Counter)
    collectives: Counter[tuple[str, bool]] = field(default_factory=Counter)


class Footprint(NamedTuple):
    """What a traced step has allocated and done."""

    # Over time, the bytes of activations, of ordinary gradients, and of experts' gradients.
    moments: list[tuple[int, int, int]]
    effort: Effort
    routed: list[tuple[int, int]]  # the bytes of a layer's rows for experts, and how many such
    kept_by_experts: int  # the bytes that they save for backward

    def peak(self, of_gradients: float = 0, of_experts: float = 0) -> int:
        """The peak in bytes, if a rank keeps only the given share of each gradient."""
        moments = self.moments
        return round(max(held + of_gradients * a + of_experts * b for held, a, b in moments))


class Meter(KnownValues):
    """A dispatch mode that notes when each block of memory is made and freed."""

    def __init__(
        self, model: nn.Module, more: Mapping[nn.Module, int], experts: ExpertLayers
    ) -> None:
        super().__init__()
        self._model, self._more, self._clock = model, more, count()
        self._of_parameter = by_parameter(more)
        self._blocks: list[_Block] = []
        self._alive: dict[int, _Block] = {}
        self._spans: list[tuple[float, float, int]] = []  # of each such layer's autograd nodes
        self._effort, self._experts, self._routed = Effort(), experts, list[tuple[int, int]]()
        self._is_in_experts = False

    def _more_now(self) -> int:
        if not _torch.in_backward():
            return self._spans[-1][2] if self._spans and self._spans[-1][1] == inf else 0
        node = _torch.running_node()
        if _torch.in_leaf_node():
            return self._of_parameter.get(id(node.variable), 0)
        number = -1 if node is None else _torch.node_number(node)
        return next((more for first, end, more in self._spans if first <= number < end), 0)

    def _enter(self, layer: nn.Module, *_: object) -> None:
        if not _torch.in_backward():
            self._spans.append((_torch.next_node_number(), inf, self._more[layer]))

    def _leave(self, layer: nn.Module, *_: object) -> None:
        if not _torch.in_backward():
            self._spans[-1] = self._spans[-1][0], _torch.next_node_number(), self._more[layer]

    def _route(self, module: nn.Module, args: Any) -> None:
        rows, self._is_in_experts = self._experts.rows[module](args), True
        self._routed.append((rows * args[0].shape[-1] * args[0].itemsize, 1 + self._more_now()))

    def _leave_experts(self, *_: object) -> None:
        self._is_in_experts = False

    def append(self, record: CollectiveRecord) -> None:
        # In a real run, the engine's buckets sum weights' gradients over the context ranks.
        if (record.kind, record.axis) == ("all_reduce", CP) and _torch.in_leaf_node():
            return
        key, times = (record.axis, _torch.in_backward()), 1 + self._more_now()
        self._effort.received[key] += record.nbytes * times
        self._effort.collectives[key] += times

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        times, read = 1 + self._more_now(), tensor_arguments(args, kwargs)
        if flops := flops_of(op, args, kwargs, result):
            self._effort.flops[read[0].dtype] += flops * times
        if not op.is_view and "empty" not in op.__name__:
            written = [tensor.nbytes for tensor in tensors_in([result])]
            # An op that is no product, such as a lookup, reads about as much as it writes.
            sizes = (t.nbytes if flops else min(t.nbytes, max(written, default=0)) for t in read)
            self._effort.moved += (sum(written) + sum(sizes)) * times

    def run(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = super().run(op, args, kwargs)
        self._count(op, args, kwargs, result)
        given = {_torch.storage_id(tensor) for tensor in tensor_arguments(args, kwargs)}
        for tensor in tensors_in([result]):
            key, storage = _torch.storage_id(tensor), tensor.untyped_storage()
            if tensor.is_meta and key not in given and key not in self._alive:
                self._alive[key] = _Block(
                    storage.nbytes(), self._more_now(), next(self._clock), self._is_in_experts
                )
                self._blocks.append(self._alive[key])
                weakref.finalize(storage, self._free, key)
        return result

    def _free(self, key: int) -> None:
        self._alive.pop(key).freed = next(self._clock)

    def measure(self, forward: Callable[[], Any], trains: bool) -> Footprint:
        """In training, `forward` returns the loss."""
        with ExitStack() as stack:
            for layer in self._more:
                stack.enter_context(layer.register_forward_pre_hook(self._enter))
                stack.enter_context(layer.register_forward_hook(self._leave))
            for module in self._experts.rows:
                stack.enter_context(module.register_forward_pre_hook(self._route))
                stack.enter_context(module.register_forward_hook(self._leave_experts))
            stack.enter_context(logging_to(open_logs, self))
            stack.enter_context(self)
            result, turn = forward(), next(self._clock)
            if trains:
                result.backward()
        grads = {id(p): stored(p.grad) for p in self._model.parameters() if p.grad is not None}
        footprint = self._footprint(turn, grads)
        self._model.zero_grad()
        return footprint

    def _footprint(self, turn: float, grads: dict[int, Tensor]) -> Footprint:
        """Adds the blocks up over time. `turn` is the moment at which forward ended."""
        of_grads = {id(self._alive[_torch.storage_id(g)]): key for key, g in grads.items()}
        # The other layers' gradients arrive only as their activations go.
        last = {b.more: b.made for b in self._blocks if id(b) in of_grads}
        changes: list[tuple[float, int, int, int]] = []
        for block in self._blocks:
            if (parameter := of_grads.get(id(block))) is not None:
                more = self._of_parameter.get(parameter, 0)
                for time, times in (block.made, 1), (last.get(more, block.made), more):
                    nbytes, is_expert = times * block.nbytes, parameter in self._experts.weights
                    changes.append((time, 0, 0, nbytes) if is_expert else (time, 0, nbytes, 0))
            else:
                nbytes = block.nbytes * (1 + block.more * (block.made < turn < block.freed))
                changes += (block.made, nbytes, 0, 0), (block.freed, -nbytes, 0, 0)
        _, *columns = zip(*sorted(changes), strict=True)
        moments: Any = [*zip(*map(accumulate, columns), strict=True)]
        kept = (b for b in self._blocks if b.is_of_experts and b.made < turn < b.freed)
        by_experts = sum(block.nbytes * (1 + block.more) for block in kept)
        return Footprint(moments, self._effort, self._routed, by_experts)
