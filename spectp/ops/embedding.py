"""Embedding lookups in a table that is split by rows, by features or by both."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.ops.weighted import batch_splits, finish, grid_layout, on_grid
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import DEPTH, DP, ROW
from spectp.tensor import large_results
from spectp.tensor.boundaries import conform, from_shard, full_tensor, to_shard
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.functions import on_tensor_axes
from spectp.tensor.redistribute import layout_of
from spectp.tensor.registry import function_handler, rule_for
from spectp.tensor.rules import Rule


@rule_for(torch.ops.aten.embedding.default)
def _rule(weight: Tensor, ids: Tensor, *_: Any) -> Rule:
    return Rule([[None, "features"], range(ids.ndim)], [[*range(ids.ndim), "features"]])


@lru_cache(maxsize=64)
def local_positions(layout: Layout, dim: int, size: int, pg: ProcessGroup, device: Any) -> Tensor:
    """For each index of `dim`, its place in this rank's shard, or -1."""
    with torch.inference_mode(False):
        positions, taken = torch.full((size,), -1, device=device), 0
        for start, length in layout.ranges(dim, size, pg.mesh, pg.rank()):
            positions[start : start + length] = torch.arange(taken, taken + length, device=device)
            taken += length
    return positions


class _LargeTable(torch.autograd.Function):
    """`F.embedding`, with the table's gradient in the memory for large results."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape, ctx.padding_idx = table.shape, padding_idx
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        out = None if _torch.is_batched(grad) else large_results.out_for(ctx.shape, grad)
        of_table = grad.new_zeros(ctx.shape) if out is None else out.zero_()
        of_table.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding_idx is not None:
            of_table[ctx.padding_idx] = 0
        return None, of_table, None


def _rows(ids: Tensor, table: Tensor, padding_idx: int | None) -> Tensor:
    is_ordinary = not (_torch.under_functorch() or _torch.in_forward_ad())
    if table.requires_grad and is_ordinary and large_results.is_large(table.shape, table):
        return _LargeTable.apply(ids, table, padding_idx)
    return F.embedding(ids, table, padding_idx)


def _lookup(ids: Tensor, weight: Any, padding_idx: int | None, scale_grad_by_freq: bool) -> Tensor:
    meta = weight._meta
    pg, layout, (rows, _) = meta.pg, meta.layout.summed.without(DP), meta.shape
    # Every rank looks every id up here, so one that is out of range raises on all of them.
    positions = local_positions(layout, 0, rows, pg, meta.device)
    found = F.embedding(ids, positions.unsqueeze(1)).squeeze(-1)
    batch = WHOLE
    has_batch = ids.ndim > 0 and len(ids) > 1  # one row is most often positions, to be broadcast
    if on_grid(meta) and has_batch and not scale_grad_by_freq:
        batch = batch_splits(len(ids), pg.mesh).without(ROW)
        found = to_shard(found, batch, pg)
    table = to_shard(weight, layout, pg, batch.axes)
    if padding_idx is not None:
        padding_idx = (
            None if positions.is_meta or positions[padding_idx] < 0 else int(positions[padding_idx])
        )
    if not len(table):
        table = torch.cat([table, table.new_zeros(1, table.shape[1])])
    if 0 not in layout.dims:
        local = F.embedding(found, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq)
    elif scale_grad_by_freq:  # others' ids must not count as uses of some row of ours
        mine = F.embedding(found[found >= 0], table, padding_idx, scale_grad_by_freq=True)
        local = table.new_zeros(*found.shape, table.shape[1]).index_put((found >= 0,), mine)
    else:
        local = _rows(found.clamp(min=0), table, padding_idx)
        local = local.masked_fill_((found < 0).unsqueeze(-1), 0)
    features = (split._replace(dim=ids.ndim) for split in layout.splits if split.dim == 1)
    summed = (split.axis for split in layout.splits if split.dim == 0)
    result = from_shard(local, Layout.of((*batch.splits, *features), summed), pg)
    if on_grid(meta):
        features_cut = Cut.even(meta.shape[1], pg.mesh.side)
        wanted = grid_layout(result, features_cut, pg.mesh)
        return conform(result, wanted if has_batch else wanted.without(DEPTH, ROW), pg)
    return result


class _SparseGradient(torch.autograd.Function):
    """Backward: the table's whole gradient as a plain sparse tensor, which is small."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, padding_idx: int | None, lookup: Any) -> Any:
        ctx.ids, ctx.rows = ids, len(weight)
        ctx.padding = -1 if padding_idx is None else padding_idx % len(weight)
        return lookup()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        backward = torch.ops.aten.embedding_backward
        return (
            backward(full_tensor(grad), ctx.ids, ctx.rows, ctx.padding, False, True),
            None,
            None,
            None,
        )


@function_handler(F.embedding)
def _embedding(
    function: Any,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    split = isinstance(weight, ShardedTensor) and on_tensor_axes([weight]) and weight.ndim == 2
    if not split or not isinstance(weight, ShardedTensor) or not layout_of(weight).splits:
        return NotImplemented
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        return NotImplemented  # torch has the words for it
    ids = full_tensor(input)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    lookup = partial(
        finish, weight._meta, partial(_lookup, ids, weight, padding_idx, scale_grad_by_freq)
    )
    return _SparseGradient.apply(weight, ids, padding_idx, lookup) if sparse else lookup()
