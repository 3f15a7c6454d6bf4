"""Turns a Rule and its arguments' layouts into the layouts that the op runs in."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod

from torch import Tensor

from spectp._torch import guard_or_false, statically_known_true
from spectp.comm.process_group import ProcessGroup
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import CP
from spectp.tensor.rules import Dims, Rule
from spectp.tensor.wrapper import Sharded, layout_of


@dataclass
class Solution:
    """The layouts in which an op's inputs and outputs are, while it runs on the shards."""

    inputs: list[Layout]
    outputs: list[Layout]
    axes: frozenset[str] = frozenset()  # along which the ranks do different work
    summed: tuple[str, ...] = ()  # along which the op leaves partial results
    adds: bool = True  # whether this is the rank that adds the addend

    @cached_property
    def gradients(self) -> list[Layout]:
        """The inputs' layouts, partial where the ranks do different work with the same shard."""
        return [Layout.of(one.splits, self.axes - one.axes) for one in self.inputs]


def solve(rule: Rule, tensors: Sequence[Tensor], written: int | None, pg: ProcessGroup) -> Solution:
    """Picks, for each axis, the factor to split that moves the least data.

    An op that writes to `tensors[written]` has no choice: it follows that tensor. One that needs
    the sequence whole trades the context ranks' cut for another, and so gathers nothing.
    """
    layouts = [layout_of(tensor) for tensor in tensors]
    if rule.repeats is not None:
        return _repeated(layouts[0], rule.repeats, len(rule.repeats) - tensors[0].ndim)
    if rule.joins is not None and (joined := _joined(tensors, rule.joins)) is not None:
        return joined
    sizes = _factor_sizes(rule, tensors)
    kept = _kept_partials(rule, layouts, written)

    chosen: dict[str, tuple[Hashable, Cut]] = {}
    for axis in sorted({split.axis for layout in layouts for split in layout.splits}):
        if not all(pg.mesh.independent(axis, other) for other in (*chosen, *kept)):
            continue
        places = range(len(tensors)) if written is None else [written]
        found = [_offer(rule, rule.inputs[i], layouts[i].on(axis), sizes, chosen) for i in places]
        offers = list(filter(None, found))
        if offers and offers.count(offers[0]) == len(offers):
            chosen[axis] = offers[0]
        elif offers:
            chosen[axis] = min(offers, key=lambda offer: _cost(rule, tensors, axis, *offer))
        elif axis == CP and written is None and (trade := _trade(rule, tensors, sizes)):
            chosen[axis] = trade

    def layout(dims: Dims, partial: frozenset[str], like: int) -> Layout:
        """A grouped factor is as wide as in the input `like`."""
        splits = []
        for axis, (factor, cut) in chosen.items():
            if factor in dims:
                if factor in (rule.groups or ()) and factor in rule.inputs[like] and cut.size:
                    cut = cut.scaled(
                        tensors[like].shape[rule.inputs[like].index(factor)] // cut.size
                    )
                splits.append(Split(axis, dims.index(factor), cut))
        return Layout.of(splits, partial)

    inputs = [layout(dims, kept, index) for index, dims in enumerate(rule.inputs)]
    summed = tuple(axis for axis, (factor, _) in chosen.items() if _is_summed(rule, factor))
    # Results are grouped like a convolution's weight, or like attention's query.
    outputs = [layout(dims, kept.union(summed), int(rule.product)) for dims in rule.outputs]
    adds = rule.addend is None or all(pg.coordinate(a) == chosen[a][1].fullest for a in summed)
    return Solution(inputs, outputs, frozenset(chosen), summed, adds)


def _kept_partials(rule: Rule, layouts: Sequence[Layout], written: int | None) -> frozenset[str]:
    """The axes along which partial sums pass through a linear op without being reduced."""
    if not rule.linear or written not in (None, 0):
        return frozenset()
    kept = frozenset.intersection(*(layout.partial for layout in layouts))
    # A tied weight's gradient adds a whole term to a partial one, and is reduced once, later.
    if written is None and not any(layout.on(CP) for layout in layouts):
        kept |= {CP} & frozenset().union(*(layout.partial for layout in layouts))
    return kept


def _offer(
    rule: Rule,
    dims: Dims,
    split: Split | None,
    sizes: dict[Hashable, int],
    chosen: dict[str, tuple[Hashable, Cut]],
) -> tuple[Hashable, Cut] | None:
    """The factor and cut under which an input could keep its `split`, if the op allows that."""
    if split is None or (factor := dims[split.dim]) not in sizes:
        return None
    is_grouped = factor in (rule.groups or ()) and sizes[factor]
    cut = split.cut.coarsened(split.cut.size // sizes[factor]) if is_grouped else split.cut
    is_cut_twice = any(factor == other for other, _ in chosen.values())
    if cut is None or (rule.needs_data and (is_cut_twice or 0 in cut.sizes)):
        return None
    return factor, cut


def trades(layout: Layout, shape: Sequence[int]) -> Iterator[Split]:
    """The other cuts that give every context rank a part, the best first.

    Heads come before their features in a shape, and the batch is last since it is often small.
    """
    old, rest = layout.on(CP), layout.without(CP)
    assert old is not None
    for dim in (*range(1, len(shape)), 0):
        share = next((max(s.cut.sizes) for s in rest.splits if s.dim == dim), shape[dim])
        if dim != old.dim and statically_known_true(share >= old.cut.parts):
            yield rest.split_evenly(CP, dim, shape[dim], old.cut.parts).on(CP)  # type: ignore[misc]


def _trade(
    rule: Rule, tensors: Sequence[Tensor], sizes: dict[Hashable, int]
) -> tuple[Hashable, Cut] | None:
    """A factor that the first tensor of floats on context ranks could be cut by instead."""
    pairs = zip(rule.inputs, tensors, strict=True)
    cut = ((dims, t) for dims, t in pairs if layout_of(t).on(CP) and t.dtype.is_floating_point)
    for dims, tensor in islice(cut, 1):
        for _, dim, new in trades(layout := layout_of(tensor), tensor.shape):
            fits = dims[dim] in sizes and statically_known_true(sizes[dims[dim]] == new.size)
            may_be_empty = rule.needs_data and dim in layout.dims
            if fits and not may_be_empty and not _is_summed(rule, dims[dim]):
                return dims[dim], new
    return None


def _factor_sizes(rule: Rule, tensors: Sequence[Tensor]) -> dict[Hashable, int]:
    """The sizes of the factors that can be split. Mismatched dims stay whole, so the op raises."""
    seen: dict[Hashable, list[int]] = {}
    for dims, tensor in zip(rule.inputs, tensors, strict=True):
        for factor, size in zip(dims, tensor.shape, strict=True):
            seen.setdefault(factor, []).extend([size] if dims.count(factor) == 1 else [-1, -2])
    seen.pop(None, None)
    sizes = {
        f: all_[0] for f, all_ in seen.items() if all(guard_or_false(n == all_[0]) for n in all_)
    }
    for factor, size in (rule.groups or {}).items():
        if size and all(found % size == 0 for found in seen.get(factor, ())):
            sizes[factor] = size
    return sizes


def _is_summed(rule: Rule, factor: Hashable) -> bool:
    return not any(factor in dims for dims in rule.outputs)


def _cost(
    rule: Rule, tensors: Sequence[Tensor], axis: str, factor: Hashable, cut: Cut
) -> tuple[bool, bool, int]:
    """The sort key of a choice. Moving a weight is worst, then a partial sum, then more data."""
    moves_weight, moved = False, 0
    for dims, tensor in zip(rule.inputs, tensors, strict=True):
        split = layout_of(tensor).on(axis)
        if isinstance(tensor, Sharded) and split is not None:
            stays = dims[split.dim] == factor and (split.cut == cut or bool(rule.groups))
            if not stays:
                moves_weight |= rule.product and tensor._meta.compute is not None
                moved += prod(tensor.shape)
    return moves_weight, _is_summed(rule, factor), moved


def _repeated(layout: Layout, repeats: Sequence[int], new_dims: int) -> Solution:
    splits = (
        Split(axis, dim + new_dims, cut.tiled(repeats[dim + new_dims]))
        for axis, dim, cut in layout.splits
    )
    return Solution([layout], [Layout.of(splits, layout.partial)])


def _joined(tensors: Sequence[Tensor], dim: int) -> Solution | None:
    """Concatenates along a split dim without moving data: each input is a segment of the cut."""
    along = [tensor for tensor in tensors if dim in layout_of(tensor).dims]
    if not along:
        return None
    leader = max(along, key=lambda tensor: tensor.shape[dim])
    lead = layout_of(leader).summed
    joined = [tensor for tensor in tensors if tensor.ndim == leader.ndim]
    rest = [tensor.shape[:dim] + tensor.shape[dim + 1 :] for tensor in joined]
    if rest.count(rest[0]) < len(rest):
        return None

    def piece(tensor: Tensor, split: Split) -> Split:
        own = layout_of(tensor).on(split.axis)
        if split.dim != dim:
            return split
        if own is not None and own.dim == dim:
            return own
        return split._replace(cut=Cut.even(tensor.shape[dim], split.cut.parts))

    inputs = [
        Layout.of(piece(t, split) for split in lead.splits) if t.ndim == leader.ndim else WHOLE
        for t in tensors
    ]
    output = Layout.of(
        split._replace(cut=Cut.concatenated([piece(tensor, split).cut for tensor in joined]))
        if split.dim == dim
        else split
        for split in lead.splits
    )
    return Solution(inputs, [output])
