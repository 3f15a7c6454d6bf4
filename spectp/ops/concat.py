"""Ops that join, repeat or pad tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spectp.ops.patterns import all_but, wrapped_dims
from spectp.tensor.arguments import OpLike
from spectp.tensor.rules import Rule, rule_for

aten = torch.ops.aten


@rule_for(aten.cat.default, shortcuts=[torch.cat])
def _cat(op: OpLike, tensors: Sequence[Tensor], dim: int = 0) -> Rule:
    ndim = max(tensor.ndim for tensor in tensors)
    dims, (dim,) = all_but(dim, ndim), wrapped_dims(dim, ndim)
    # cat skips tensors of shape (0,), whatever the others' shape. Caches start out as one.
    inputs = [[None] if tensor.shape == (0,) else dims for tensor in tensors]
    return Rule(inputs, [dims], linear=True, joins=dim)


@rule_for(aten.stack.default)
def _stack(op: OpLike, tensors: Sequence[Tensor], dim: int = 0) -> Rule:
    dims = list(range(tensors[0].ndim))
    (dim,) = wrapped_dims(dim, len(dims) + 1)
    return Rule([dims] * len(tensors), [[*dims[:dim], None, *dims[dim:]]], linear=True)


@rule_for(aten.repeat.default)
def _repeat(op: OpLike, tensor: Tensor, repeats: Sequence[int]) -> Rule | None:
    new_dims, dims = len(repeats) - tensor.ndim, range(tensor.ndim)
    if new_dims < 0 or any(times < 1 for times in repeats):
        return None
    return Rule([dims], [[*[None] * new_dims, *dims]], repeats=tuple(repeats))


@rule_for(aten.constant_pad_nd.default)
def _pad(op: OpLike, tensor: Tensor, pad: Sequence[int], value: Any = 0) -> Rule:
    padded = {tensor.ndim - 1 - index // 2 for index, amount in enumerate(pad) if amount}
    dims = [None if dim in padded else dim for dim in range(tensor.ndim)]
    return Rule([dims], [dims])
