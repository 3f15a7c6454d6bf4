"""Ops that look up, write or reorder along some dims and leave the others alone."""

from collections.abc import Sequence
from typing import Any

import torch

from spectp import _torch
from spectp.ops.patterns import all_but, broadcast_dims, broadcast_shape, wrapped_dims
from spectp.spec.layout import Layout
from spectp.spec.mesh import DP
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.registry import function_handler, rule_for
from spectp.tensor.respec import set_layout
from spectp.tensor.rules import Dims, Rule

aten = torch.ops.aten
Indices = Sequence[torch.Tensor | None]


def _same_dims(dims: Dims, args: Any, kwargs: Any, outputs: int = 1) -> Rule:
    return Rule([dims] * len(tensor_arguments(args, kwargs)), [dims] * outputs)


@rule_for(
    aten.cumsum,
    aten.cumsum_,
    aten.cumprod,
    aten.flip,
    aten.gather,
    aten.scatter,
    aten.scatter_,
    aten.scatter_add,
    aten.scatter_add_,
)
def _along(tensor: torch.Tensor, dim: Any, *args: Any, **kwargs: Any) -> Rule:
    return _same_dims(all_but(dim, tensor.ndim), (tensor, *args), kwargs)


@rule_for(aten.sort.default, aten.sort.stable, aten.glu.default)
def _along_last(tensor: torch.Tensor, dim: int = -1, *_: Any, **__: Any) -> Rule:
    return _same_dims(all_but(dim, tensor.ndim), (tensor,), {}, outputs=2)


@rule_for(aten.topk.default)
def _topk(tensor: torch.Tensor, k: int, dim: int = -1, *_: Any) -> Rule:
    return _along_last(tensor, dim)


@rule_for(aten.roll.default)
def _roll(tensor: torch.Tensor, shifts: Any, dims: Sequence[int] = ()) -> Rule:
    return _along(tensor, dims)


@rule_for(aten.tril, aten.tril_, aten.triu, aten.triu_)
def _triangle(tensor: torch.Tensor, diagonal: int = 0) -> Rule | None:
    return _along(tensor, (-2, -1)) if tensor.ndim >= 2 else None


@rule_for(
    aten.index_select.default,
    aten.index_add.default,
    aten.index_add_.default,
    aten.index_copy.default,
    aten.index_copy_.default,
    aten.index_fill.int_Scalar,
    aten.index_fill_.int_Scalar,
)
def _by_index(tensor: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **_: Any) -> Rule:
    dims = all_but(dim, tensor.ndim)
    return Rule([dims, [None] * index.ndim, *[dims] * len(tensor_arguments(args, {}))], [dims])


def _indexed(tensor: torch.Tensor, indices: Indices) -> tuple[list[Dims], Dims, list[int]] | None:
    """For `tensor[indices]`: the inputs' factors, and the result's factors and shape."""
    used: list[int] = []
    shapes, position = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        width = index.ndim if index is not None and is_mask else 1
        if index is not None:
            used += range(position, position + width)
            shapes.append((1,) if is_mask else index.shape)
        position += width
    shape = broadcast_shape(shapes)
    if shape is None or not used or position > tensor.ndim:
        return None
    rest = [dim for dim in range(tensor.ndim) if dim not in used]
    at = used[0] if used[-1] - used[0] == len(used) - 1 else 0
    result = [*rest[:at], *[None] * len(shape), *rest[at:]]
    inputs = [all_but(used, tensor.ndim), *([None] * i.ndim for i in indices if i is not None)]
    return inputs, result, [-1 if dim is None else tensor.shape[dim] for dim in result]


@rule_for(aten.index.Tensor)
def _index(tensor: torch.Tensor, indices: Indices) -> Rule | None:
    found = _indexed(tensor, indices)
    return found and Rule(found[0], [found[1]])


@rule_for(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(
    tensor: torch.Tensor, indices: Indices, values: torch.Tensor, *_: Any
) -> Rule | None:
    found = _indexed(tensor, indices)
    if found is None:
        return None
    inputs, result, shape = found
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if any(size not in (1, full) and full != -1 for size, full in sizes):
        return None
    return Rule([*inputs, broadcast_dims(values.shape, shape, result)], [inputs[0]])


def _adopt_heads(buffer: torch.Tensor, value: Any, indexed: set[int]) -> None:
    """Splits a plain buffer like the values that are stored in it: it is a key/value cache.

    Left whole it would be right too, but every write would gather.
    """
    if type(buffer) is not torch.Tensor or type(value) is not ShardedTensor:
        return
    layout: Layout = value._meta.layout
    by_heads = buffer.ndim == value.ndim == 4 and layout.dims <= {1, 2} - indexed
    if not by_heads or layout.partial or layout.on(DP) or torch.is_grad_enabled():
        return
    fits = all(buffer.shape[dim] == value.shape[dim] for dim in layout.dims)
    if fits and not buffer.requires_grad and _torch.is_sole_owner(buffer):
        with torch.inference_mode(buffer.is_inference()):
            set_layout(buffer, value._meta.pg, layout, None)


@function_handler(torch.Tensor.index_copy_)
def _index_copy_into_cache(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4:
        _adopt_heads(args[0], args[3], wrapped_dims(args[1], args[0].ndim))
    return NotImplemented


@function_handler(torch.Tensor.__setitem__)
def _set_item_in_cache(function: Any, buffer: torch.Tensor, index: Any, value: Any) -> Any:
    if type(index) is tuple and all(isinstance(one, slice | torch.Tensor) for one in index):
        whole = [isinstance(one, slice) and one == slice(None) for one in index]
        _adopt_heads(buffer, value, {dim for dim, is_whole in enumerate(whole) if not is_whole})
    return NotImplemented
