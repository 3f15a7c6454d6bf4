"""Ops that look up, write or reorder along some dims and leave the others alone."""

from collections.abc import Sequence
from typing import Any

import torch

from spectp import _torch
from spectp.ops.patterns import all_but, broadcast_dims, broadcast_shape
from spectp.spec.layout import Layout
from spectp.spec.mesh import CP
from spectp.tensor.arguments import OpLike, map_tensors, tensor_arguments
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.dispatch import through_aten
from spectp.tensor.fallback import gathering_for
from spectp.tensor.redistribute import shard_of
from spectp.tensor.rules import Dims, Rule, rule_for
from spectp.tensor.wrapper import Sharded, assemble, layout_of

aten = torch.ops.aten
Indices = Sequence[torch.Tensor | None]


@rule_for(
    aten.cumsum,
    aten.cumsum_,
    aten.cumprod,
    aten.flip,
    aten.cummax.default,
    aten.cummin.default,
    aten.logcumsumexp.default,
    aten.scatter_reduce,
    aten.scatter_reduce_,
    aten.scatter,
    aten.scatter_,
    aten.scatter_add,
    aten.scatter_add_,
)
def along(op: OpLike, tensor: torch.Tensor, dim: Any, *args: Any, **kwargs: Any) -> Rule:
    dims = all_but(dim, tensor.ndim)
    return Rule([dims] * len(tensor_arguments((tensor, *args), kwargs)), [dims] * 2)  # as sort has


@rule_for(aten.sort.default, aten.sort.stable, aten.glu.default)
def _along_last(op: OpLike, tensor: torch.Tensor, dim: int = -1, *_: object, **__: object) -> Rule:
    return along(op, tensor, dim)


rule_for(aten.linalg_cross.default)(lambda op, x, y, dim=-1: along(op, x, dim, y))
rule_for(aten.slice_scatter.default)(lambda op, x, part, dim=0, *_: along(op, x, dim, part))
rule_for(aten.rot90.default)(lambda op, x, k=1, dims=(0, 1): along(op, x, dims))


@rule_for(aten.searchsorted.Tensor)
def _search(op: OpLike, table: torch.Tensor, values: torch.Tensor, **kwargs: Any) -> Rule | None:
    return along(op, table, -1, values, **kwargs) if table.ndim > 1 else None


@rule_for(aten.renorm.default)
def _renorm(op: OpLike, tensor: torch.Tensor, p: Any, dim: int, *_: object) -> Rule:
    dims = [None if other is not None else "kept" for other in all_but(dim, tensor.ndim)]
    return Rule([dims], [dims], needs_data=True)


@rule_for(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def _in_a_table(op: OpLike, values: torch.Tensor, table: torch.Tensor, **_: object) -> Rule:
    return Rule([range(values.ndim), [None] * table.ndim], [range(values.ndim)])


@rule_for(aten.roll.default)
def _roll(op: OpLike, tensor: torch.Tensor, shifts: Any, dims: Sequence[int] = ()) -> Rule:
    return along(op, tensor, dims)


@rule_for(aten.tril, aten.tril_, aten.triu, aten.triu_)
def _triangle(op: OpLike, tensor: torch.Tensor, diagonal: int = 0) -> Rule | None:
    return along(op, tensor, (-2, -1)) if tensor.ndim >= 2 else None


@rule_for(
    aten.index_select.default,
    aten.index_add.default,
    aten.index_add_.default,
    aten.index_copy.default,
    aten.index_copy_.default,
    aten.index_fill.int_Scalar,
    aten.index_fill_.int_Scalar,
)
def _by_index(
    op: OpLike, tensor: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **_: object
) -> Rule:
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


@rule_for(torch.tensor_split, torch.Tensor.tensor_split, *_torch.PACKED_SEQUENCE_FUNCTIONS)
def _reads_lengths(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """These read integers straight from a tensor's memory, before any dispatch."""

    def is_lengths(tensor: torch.Tensor) -> bool:
        return isinstance(tensor, Sharded) and tensor.dtype == torch.int64 and tensor.ndim <= 1

    def with_whole_lengths(first: Any, *rest: Any, **named: Any) -> Any:
        rest, named = map_tensors(lambda t: full_tensor(t) if is_lengths(t) else t, rest, named)
        return through_aten(op, (first, *rest), named)

    has_lengths = args and any(map(is_lengths, tensor_arguments(args[1:], kwargs)))
    return with_whole_lengths if has_lengths else None


def _own_rows(tensor: Sharded, indices: Any) -> torch.Tensor:
    """Tokens that are picked or reordered, as for experts, are shared out again."""
    pg, others, index = tensor._meta.pg, tensor._meta.layout.summed.without(CP), indices[0]
    of_rows = Layout().split_evenly(CP, 0, index.shape[0], pg.mesh.cp)
    with gathering_for(aten.index.Tensor):
        whole, index = shard_of(tensor, others, pg), full_tensor(index)
    # Every rank looks every index up, so one that is out of range raises on all of them.
    index = torch.arange(len(whole), device=index.device)[index]
    return assemble(whole[shard_of(index, of_rows, pg)], others.keeping(CP, of_rows), pg)


@rule_for(aten.index.Tensor)
def _index(op: OpLike, tensor: torch.Tensor, indices: Any) -> Any:
    is_by_rows = len(indices) == 1 and indices[0].ndim == 1 and indices[0].dtype == torch.int64
    if is_by_rows and [s.axis for s in layout_of(tensor).splits if s.dim == 0] == [CP]:
        return _own_rows
    found = _indexed(tensor, indices)
    return found and Rule(found[0], [found[1]])


@rule_for(aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
def _index_put(
    op: OpLike, tensor: torch.Tensor, indices: Indices, values: torch.Tensor, *_: object
) -> Rule | None:
    found = _indexed(tensor, indices)
    if found is None:
        return None
    inputs, result, shape = found
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if any(size not in (1, full) and full != -1 for size, full in sizes):
        return None
    return Rule([*inputs, broadcast_dims(values.shape, shape, result)], [inputs[0]])
