"""Rules say how an op's dims relate, as einsum does; one solver derives the layouts from them.

Dims that carry the same *factor* must be cut alike. None marks a dim that the op needs whole. If a
split factor is missing from the outputs, each rank is left with a partial result.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from spectp.comm.process_group import ProcessGroup
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.meta import Order
from spectp.tensor.redistribute import layout_of

Dims = Sequence[Hashable | None]


@dataclass
class Rule:
    inputs: Sequence[Dims]  # one for each tensor argument, in order
    outputs: Sequence[Dims]
    reduce: str = "sum"  # how partial results combine
    addend: int | None = None  # an input that is added to the sum, and so must count once
    product: bool = False  # the op multiplies its inputs and sums over the missing factors
    linear: bool = False  # on partial sums, the op gives a partial sum
    needs_data: bool = False  # the op fails on an empty shard
    groups: dict[Hashable, int] | None = None  # sizes of factors that dims hold multiples of
    order: Order | None = None  # the outputs' memory order; contiguous by default
    local: Callable[..., Any] | None = None  # runs on the shards in place of the op


@dataclass
class Solution:
    inputs: list[Layout]
    outputs: list[Layout]
    rule: Rule
    axes: frozenset[str] = frozenset()  # along which the ranks do different work
    summed: tuple[str, ...] = ()  # along which the op leaves partial results
    adds: bool = True  # is this the rank that adds the addend?


def solve(
    rule: Rule, tensors: Sequence[torch.Tensor], written: int | None, pg: ProcessGroup
) -> Solution:
    """Picks, for each axis, the factor to split that moves the least data.

    An op that writes to `tensors[written]` has no choice: it follows that tensor.
    """
    layouts = [layout_of(tensor) for tensor in tensors]
    sizes = _factor_sizes(rule, tensors)
    kept = layouts[0].partial if rule.linear and written in (None, 0) else frozenset()
    kept = kept.intersection(*(layout.partial for layout in layouts))
    chosen: dict[str, tuple[Hashable, Cut]] = {}
    for axis in sorted({split.axis for layout in layouts for split in layout.splits}):
        if not all(pg.mesh.independent(axis, other) for other in (*chosen, *kept)):
            continue
        offers = []
        for index in range(len(tensors)) if written is None else [written]:
            split = layouts[index].on(axis)
            factor = None if split is None else rule.inputs[index][split.dim]
            if split is not None and factor in sizes:
                cut = split.cut.coarsened(split.cut.size // sizes[factor] if sizes[factor] else 1)
                recut = any(factor == other for other, _ in chosen.values())
                if cut is not None and not (rule.needs_data and (recut or 0 in cut.sizes)):
                    offers.append((factor, cut))
        if offers:
            chosen[axis] = min(offers, key=lambda offer: _cost(rule, tensors, axis, *offer))

    def layout(dims: Dims, shape: Sequence[int] | None, partial: frozenset[str]) -> Layout:
        splits = []
        for axis, (factor, cut) in chosen.items():
            if factor in dims:
                dim = dims.index(factor)
                scale = shape[dim] // cut.size if shape and cut.size else 1
                splits.append(Split(axis, dim, cut.scaled(scale)))
        return Layout.of(splits, partial)

    inputs = [layout(dims, t.shape, kept) for dims, t in zip(rule.inputs, tensors, strict=True)]
    summed = tuple(axis for axis, (factor, _) in chosen.items() if _is_summed(rule, factor))
    scales = _output_scales(rule, tensors, sizes)
    outputs = [
        layout(dims, [sizes.get(f, 1) * scales.get(f, 1) for f in dims], kept.union(summed))
        for dims in rule.outputs
    ]
    adds = all(pg.axis(axis).rank == chosen[axis][1].fullest for axis in summed)
    return Solution(inputs, outputs, rule, frozenset(chosen), summed, adds)


def _factor_sizes(rule: Rule, tensors: Sequence[torch.Tensor]) -> dict[Hashable, int]:
    """The factors that can be split. Where sizes disagree, the op gets whole dims and objects."""
    seen: dict[Hashable, set[int]] = {}
    for dims, tensor in zip(rule.inputs, tensors, strict=True):
        for factor, size in zip(dims, tensor.shape, strict=True):
            seen.setdefault(factor, set()).update([size] if dims.count(factor) == 1 else [-1, -2])
    seen.pop(None, None)
    sizes = {factor: min(found) for factor, found in seen.items() if len(found) == 1}
    for factor, size in (rule.groups or {}).items():
        if size and all(found % size == 0 for found in seen.get(factor, ())):
            sizes[factor] = size
    return sizes


def _output_scales(
    rule: Rule, tensors: Sequence[torch.Tensor], sizes: dict[Hashable, int]
) -> dict[Hashable, int]:
    """A grouped factor is as wide in the output as in the input that `groups` is named after."""
    source = 1 if rule.product else 0  # a convolution's weight; attention's query
    dims = rule.inputs[source] if rule.groups else ()
    grouped = (f for f in rule.groups or () if f in dims and f in sizes)
    return {f: tensors[source].shape[dims.index(f)] // sizes[f] for f in grouped}


def _is_summed(rule: Rule, factor: Hashable) -> bool:
    return not any(factor in dims for dims in rule.outputs)


def _cost(
    rule: Rule, tensors: Sequence[torch.Tensor], axis: str, factor: Hashable, cut: Cut
) -> tuple[bool, bool, int]:
    moves_weight, moved = False, 0
    for dims, tensor in zip(rule.inputs, tensors, strict=True):
        split = layout_of(tensor).on(axis)
        if isinstance(tensor, ShardedTensor) and split is not None:
            stays = dims[split.dim] == factor and (split.cut == cut or bool(rule.groups))
            if not stays:
                moves_weight |= rule.product and tensor._meta.compute is not None
                moved += tensor._meta.shape.numel()
    return moves_weight, _is_summed(rule, factor), moved
