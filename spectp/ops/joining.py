"""Ops that join, repeat or pad tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from spectp import _torch
from spectp.ops.patterns import all_but, wrapped_dims
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.tensor.redistribute import group_of, layout_of
from spectp.tensor.registry import Step, handler_for, rule_for
from spectp.tensor.rules import Rule, Solution
from spectp.tensor.steps import RuleStep

aten = torch.ops.aten


def _is_ignored(tensor: torch.Tensor) -> bool:
    """cat skips these, whatever the others' shape. Caches start out as one."""
    return tensor.shape == (0,)


@rule_for(aten.cat.default)
def _cat_rule(tensors: Sequence[torch.Tensor], dim: int = 0) -> Rule:
    dims = all_but(dim, max(tensor.ndim for tensor in tensors))
    return Rule([[None] if _is_ignored(t) else dims for t in tensors], [dims], linear=True)


@handler_for(aten.cat.default)
def _cat_along_a_split(op: _torch.Op, tensors: Sequence[Any], dim: int = 0) -> Step | None:
    """Every piece stays where it is: the result has one segment after another."""
    leader = max((t for t in tensors if layout_of(t)), key=lambda tensor: tensor.numel())
    (dim,), lead = wrapped_dims(dim, leader.ndim), layout_of(leader).summed
    joined = [tensor for tensor in tensors if not _is_ignored(tensor) or leader.ndim == 1]
    if dim not in lead.dims or len({t.shape[:dim] + t.shape[dim + 1 :] for t in joined}) > 1:
        return None

    def piece(tensor: torch.Tensor, split: Split) -> Split:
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
    return RuleStep(Solution(inputs, [output], Rule([], [])), tensors, group_of(leader))


@rule_for(aten.stack.default)
def _stack(tensors: Sequence[torch.Tensor], dim: int = 0) -> Rule:
    dims = list(range(tensors[0].ndim))
    (dim,) = wrapped_dims(dim, len(dims) + 1)
    return Rule([dims] * len(tensors), [[*dims[:dim], None, *dims[dim:]]], linear=True)


@handler_for(aten.repeat.default)
def _repeat(op: _torch.Op, tensor: torch.Tensor, repeats: Sequence[int]) -> Step | None:
    layout, new = layout_of(tensor), len(repeats) - tensor.ndim
    if new < 0 or min(repeats, default=1) < 1:
        return None
    splits = (
        Split(axis, dim + new, cut.tiled(repeats[dim + new])) for axis, dim, cut in layout.splits
    )
    solution = Solution([layout], [Layout.of(splits, layout.partial)], Rule([], []))
    return RuleStep(solution, [tensor], group_of(tensor))


@rule_for(aten.constant_pad_nd.default)
def _pad(tensor: torch.Tensor, pad: Sequence[int], value: Any = 0) -> Rule:
    padded = {tensor.ndim - 1 - index // 2 for index, amount in enumerate(pad) if amount}
    dims = [None if dim in padded else dim for dim in range(tensor.ndim)]
    return Rule([dims], [dims])
