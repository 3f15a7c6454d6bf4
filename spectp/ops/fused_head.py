"""A language model's head and its loss in one, on logits that are never whole.

Tensor ranks each have some of the classes, and context ranks some of the tokens. A rank computes
its logits a chunk of tokens at a time, and keeps a few statistics of each token, in float32. The
size of a chunk follows from the layout, so the tensor ranks exchange those in the same collectives.

Backward computes the logits again. A loss that is a sum over the tokens knows its gradient up to a
factor, so there forward computes that too, and no product is repeated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from spectp.comm.collectives import Along, transfer
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import is_host_readable
from spectp.ops.reductions import accumulating_dtype
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split, count_before
from spectp.spec.mesh import CP, TP
from spectp.tensor import backends
from spectp.tensor.autocast import computing_dtype, without_autocast
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import full_tensor, needs_grad
from spectp.tensor.wrapper import group_of, layout_of

_CHUNK_ELEMENTS, _LEAST_ROWS = 1 << 24, 128  # fewer rows would not keep a product busy


class Statistics(NamedTuple):
    """For each token, over all classes. Those that were not asked for are None."""

    log_sum: Any  # of the exponentials
    picked: Any  # the target's logit
    total: Any = None  # of the logits, each times its class's weight
    entropy: Any = None
    log_sum_of_squares: Any = None  # of the probabilities; it has no gradient
    first_best: Any = None  # the first class with the largest logit


class Transform(NamedTuple):
    """The logits are `cap * tanh(scale * product / cap) / temperature`."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def apply_(self, products: Tensor) -> Tensor:
        if self.cap is not None:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        return products if self == Transform() else products.mul_(self.scale / self.temperature)

    def slope(self, logits: Tensor) -> Tensor | float:
        linear = self.scale / self.temperature
        if self.cap is None:
            return linear
        return (logits * (self.temperature / self.cap)).square_().neg_().add_(1).mul_(linear)


@dataclass
class _Head:
    """What one rank needs beside its shards."""

    pg: ProcessGroup
    by_class: Layout
    chunk_rows: int
    dtype: torch.dtype  # of the products
    classes: Tensor  # the numbers of its own, ascending
    positions: Tensor  # of each token's target among those, or -1
    class_weights: Tensor | None
    transform: Transform
    wanted: frozenset[str]

    def chunks(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Any]:
        """Each chunk's rows, and its logits. They all use the same memory."""
        shape = min(len(x), self.chunk_rows), len(weight)
        memory = backends.out_for(shape, x)
        memory = x.new_empty(shape) if memory is None else memory
        for start in range(0, max(len(x), 1), self.chunk_rows):
            own = x[rows := slice(start, start + self.chunk_rows)]
            products = torch.mm(own, weight.t(), out=memory[: len(own)])
            products = products if bias is None else products.add_(bias)
            yield rows, self.transform.apply_(products.to(accumulating_dtype(self.dtype)))

    def statistics(self, logits: Tensor, rows: slice) -> tuple[Statistics, Tensor, Tensor]:
        """A collective. Also gives `exp(logits - shift)`, perhaps in place, and that shift."""
        positions, wanted = self.positions[rows], self.wanted
        columns = logits if logits.shape[1] else logits.new_full((len(logits), 1), -torch.inf)
        picked = columns.gather(1, positions.clamp(min=0)[:, None]).squeeze(1)
        own = {"picked": picked.masked_fill(positions < 0, 0)}
        if "first_best" in wanted and logits.shape[1]:
            own["top"], places = columns.max(1)
            own["best"] = self.classes[places].to(picked.dtype)
        else:
            own["top"], own["best"] = columns.amax(1), torch.zeros_like(picked)
        if "total" in wanted:
            weights = self.class_weights
            own["total"] = logits.sum(1) if weights is None else logits @ weights.to(logits.dtype)
        shift = own["top"].nan_to_num(torch.nan, None, 0)
        keeps_logits = "entropy" in wanted or self.transform.cap is not None
        powers = (logits - shift[:, None] if keeps_logits else logits.sub_(shift[:, None])).exp_()
        own["sum"] = powers.sum(1)
        if "entropy" in wanted:
            own["weighted"] = torch.einsum("tc,tc->t", powers, logits)
        if "log_sum_of_squares" in wanted:
            own["squares"] = torch.einsum("tc,tc->t", powers, powers)
        return self._combined(own), powers, shift

    def _combined(self, own: dict[str, Tensor]) -> Statistics:
        """A collective. Merges each tensor rank's statistics over its own classes."""
        stacked = torch.stack(list(own.values()))[None]
        for axis, _, cut in self.by_class.splits:
            by_rank = Cut.even(cut.parts, cut.parts)
            stacked = transfer("all_gather", stacked, Along(self.pg, axis, 0, by_rank))
        found = dict(zip(own, stacked.unbind(1), strict=True))  # each is (ranks, tokens)
        top = found["top"].amax(0)
        factors = (found["top"] - top).exp()
        total = (found["sum"] * factors).sum(0)
        result = {"log_sum": top + total.log(), "picked": found["picked"].sum(0)}
        if "total" in found:
            result["total"] = found["total"].sum(0)
        if "weighted" in found:
            result["entropy"] = result["log_sum"] - (found["weighted"] * factors).sum(0) / total
        if "squares" in found:
            squares = (found["squares"] * factors.square()).sum(0)
            result["log_sum_of_squares"] = squares.log() - 2 * total.log()
        if "first_best" in self.wanted:
            result["first_best"] = found["best"].where(found["top"] == top, torch.inf).amin(0)
        return Statistics(**result)

    def logits_gradient(
        self, logits: Tensor, rows: slice, known: Statistics, grads: Statistics, powers: Any = None
    ) -> Tensor:
        """The products' gradient, given the statistics' gradients. It may overwrite the logits."""
        slope, of_shares = self.transform.slope(logits), grads.log_sum[rows, None]
        if powers is not None:
            grad = powers[0].mul_(of_shares * (powers[1] - known.log_sum).exp()[:, None])
        elif grads.entropy is None:
            grad = logits.sub_(known.log_sum[:, None]).exp_().mul_(of_shares)
        else:
            log_shares = logits.sub_(known.log_sum[:, None])
            factors = (log_shares + known.entropy[:, None]).mul_(-grads.entropy[rows, None])
            grad = log_shares.exp_().mul_(factors.add_(of_shares))
        if grads.total is not None and self.class_weights is None:
            grad.add_(grads.total[rows, None])
        elif grads.total is not None:
            grad.addr_(grads.total[rows], self.class_weights.to(grad.dtype))  # type: ignore[union-attr]
        if grad.shape[1]:
            positions = self.positions[rows, None]
            picked = grads.picked[rows, None].masked_fill(positions < 0, 0)
            grad.scatter_add_(1, positions.clamp(min=0), picked)
        return grad if isinstance(slope, float) and slope == 1 else grad.mul_(slope)


class _Gradients:
    """The gradients of the input, weight and bias, summed over the chunks in float32."""

    def __init__(self, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self._x, self._weight, wide = x, weight, accumulating_dtype(x.dtype)
        shapes = x.shape, weight.shape, weight.shape[:1]
        pairs = zip(shapes, wanted, strict=True)
        self.sums = [x.new_zeros(shape, dtype=wide) if flag else None for shape, flag in pairs]

    def add(self, grad: Tensor, rows: slice) -> None:
        (of_x, of_weight, of_bias), x = self.sums, self._x[rows]
        if of_bias is not None:
            of_bias.add_(grad.sum(0))
        narrow = grad.to(x.dtype)
        if of_x is not None:
            of_x[rows] = narrow @ self._weight
        if of_weight is not None and x.dtype == grad.dtype:
            of_weight.addmm_(grad.t(), x)
        elif of_weight is not None and is_host_readable(x):  # the CPU has no faster half precision
            of_weight.addmm_(grad.t(), x.to(grad.dtype))
        elif of_weight is not None:
            of_weight.add_(narrow.t() @ x)


def _scan(head: _Head, operands: Any, grads: Statistics | None, wanted: Any) -> Any:
    """The statistics of all tokens, and with `grads` for those, the operands' gradients too."""
    found = list[Statistics]()
    sums = _Gradients(operands[0], operands[1], wanted if grads else [False] * 3)
    with without_autocast(operands[0]):
        for rows, logits in head.chunks(*operands):
            statistics, *powers = head.statistics(logits, rows)
            found.append(statistics)
            if grads is not None:
                sums.add(head.logits_gradient(logits, rows, statistics, grads, powers), rows)
    columns = zip(*found, strict=True)
    return Statistics(*(None if one[0] is None else torch.cat(one) for one in columns)), sums.sums


def _cast(head: _Head, operands: Sequence[Tensor | None]) -> list[Any]:
    return [None if one is None else one.to(head.dtype) for one in operands]


class _PerToken(torch.autograd.Function):
    """Forward: each token's statistics. Backward: computes the logits again, chunk by chunk."""

    @staticmethod
    def forward(ctx: Any, head: _Head, *operands: Tensor | None) -> Any:
        found = _scan(head, _cast(head, operands), None, ())[0]
        ctx.head = head
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, found.log_sum, found.entropy)
        ctx.mark_non_differentiable(*(one for one in found[-2:] if one is not None))
        return tuple(found)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        *operands, log_sum, entropy = ctx.saved_tensors
        head, operands, zeros = ctx.head, _cast(ctx.head, operands), torch.zeros_like(log_sum)
        grads = Statistics(*(zeros if one is None else one for one in given[:2]), *given[2:])
        sums = _Gradients(operands[0], operands[1], ctx.needs_input_grad[1:])
        with without_autocast(log_sum):
            for rows, logits in head.chunks(*operands):
                known = Statistics(
                    log_sum[rows], None, None, entropy if entropy is None else entropy[rows]
                )
                sums.add(head.logits_gradient(logits, rows, known, grads), rows)
        return None, *sums.sums


class _WeightedSum(torch.autograd.Function):
    """The sum over this rank's tokens of their statistics, each times its one of `factors`."""

    @staticmethod
    def forward(ctx: Any, head: _Head, factors: Statistics, wanted: Any, *operands: Any) -> Tensor:
        ctx.head, ctx.factors = head, factors
        ctx.save_for_backward(*operands)
        grads = factors if any(wanted) else None
        found, ctx.sums = _scan(head, _cast(head, operands), grads, wanted)
        terms = sum(a * b for a, b in zip(factors, found, strict=True) if a is not None)
        return terms.where(factors.log_sum != 0, 0).sum()  # type: ignore[union-attr]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        sums, ctx.sums, operands = ctx.sums, None, ctx.saved_tensors
        if sums is None:  # an earlier backward pass has taken them
            sums = _scan(
                ctx.head, _cast(ctx.head, operands), ctx.factors, ctx.needs_input_grad[3:]
            )[1]
        return None, None, None, *(None if one is None else one.mul_(grad) for one in sums)


class FusedHead:
    """`x` is (tokens, width), and `targets` a plain tensor of classes below `classes`.

    Only the first `classes` rows of `weight` count, if that is given. `wanted` names the optional
    `Statistics`.
    """

    def __init__(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        wanted: Sequence[str] = (),
        transform: Transform = Transform(),  # noqa: B008
        class_weights: Tensor | None = None,
        classes: int | None = None,
    ) -> None:
        self._pg = pg = group_of(x, weight, bias)
        self._by_token = by_token = _along_first_dim(x, CP, pg)
        by_class = _along_first_dim(weight, TP, pg)
        numbers = to_shard(torch.arange(weight.shape[0], device=x.device), by_class, pg)
        shards = [
            to_shard(x, by_token, pg, by_class.axes),
            to_shard(weight, by_class, pg, by_token.axes),
            None if bias is None else to_shard(bias, by_class, pg, by_token.axes),
        ]
        if classes is not None and classes < weight.shape[0]:
            ranges = by_class.ranges(0, weight.shape[0], pg.mesh, pg.rank())
            numbers = numbers[: (count := count_before(ranges, classes))]
            shards[1:] = (one if one is None else one[:count] for one in shards[1:])
        lookup = numbers.new_full(weight.shape[:1] if classes is None else (classes,), -1)
        lookup[numbers] = torch.arange(len(numbers), device=x.device)
        # Every rank looks every target up, so one that is out of range raises on all of them.
        positions = to_shard(lookup.gather(0, targets), by_token, pg)
        most = max((max(split.cut.sizes) for split in by_class.splits), default=weight.shape[0])
        rows = max(_CHUNK_ELEMENTS // max(most, 1), _LEAST_ROWS)
        if class_weights is not None:
            class_weights = to_shard(class_weights, by_class, pg)
        fields = numbers, positions, class_weights, transform, frozenset(wanted)
        self._head = _Head(pg, by_class, rows, computing_dtype(x), *fields)
        self._shards = shards

    def per_token(self) -> Statistics:
        """Each token's statistics, as plain tensors."""
        found = _PerToken.apply(self._head, *self._shards)
        own = (one if one is None else from_shard(one, self._by_token, self._pg) for one in found)
        return Statistics(*(one if one is None else full_tensor(one) for one in own))

    def weighted_sum(self, factors: Statistics) -> Tensor:
        """The sum of the statistics times plain `factors`. It skips tokens whose `log_sum` is 0."""
        pg, by_token = self._pg, self._by_token
        own = Statistics(*(one if one is None else to_shard(one, by_token, pg) for one in factors))
        wanted = [one is not None and needs_grad(one) for one in self._shards]
        total = _WeightedSum.apply(self._head, own, wanted, *self._shards)
        return full_tensor(from_shard(total, Layout.of((), by_token.axes), pg))


def _along_first_dim(tensor: Tensor, axis: str, pg: ProcessGroup) -> Layout:
    """`tensor`'s own cut of dim 0 along `axis`, or else an even one."""
    split = layout_of(tensor).on(axis)
    if split is None or split.dim != 0:
        split = Split(axis, 0, Cut.even(tensor.shape[0], pg.mesh.degree(axis)))
    return WHOLE.plus(split).effective
