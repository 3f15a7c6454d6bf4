"""Embedding lookups in a table that is split by rows, by features or by both."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.ops.compute_spec import finish, grid_layout, on_grid
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, batch_splits, count_before, intersect
from spectp.spec.mesh import DEPTH, ROW
from spectp.tensor import backends
from spectp.tensor.arguments import OpLike
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import full_tensor, redistribute
from spectp.tensor.meta import Meta
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.wrapper import Sharded, layout_of


@rule_for(torch.ops.aten.embedding.default)
def _lookup_rule(op: OpLike, weight: Tensor, ids: Tensor, *_: object) -> Rule:
    return Rule([[None, "features"], range(ids.ndim)], [[*range(ids.ndim), "features"]])


@lru_cache(maxsize=64)
def _positions(owned: tuple[tuple[int, int], ...], size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        indices, taken = torch.arange(size, device=device), 0
        positions = torch.full_like(indices, -1)
        for start, length in owned:
            is_mine = (start <= indices) & (indices < start + length)
            positions = torch.where(is_mine, indices - start + taken, positions)
            taken += length
    return positions


def local_positions(meta: Meta, dim: int) -> Tensor:
    """For each index of `dim`, its place in this rank's shard, or -1."""
    make = _positions.__wrapped__ if meta.is_traced else _positions
    return make(tuple(meta.owned(dim)), meta.shape[dim], meta.device)


def _lookup(
    ids: Tensor, weight: Sharded, padding_idx: int | None, scale_grad_by_freq: bool
) -> Tensor:
    """Looks up the rows that this rank has, with zeros for the others. The sum is the result."""
    meta = weight._meta
    pg, layout, (rows, _) = meta.pg, meta.layout.summed.unsharded, meta.shape
    # Every rank looks every id up here, so one that is out of range raises on all of them.
    found = F.embedding(ids, local_positions(meta, 0).unsqueeze(1)).squeeze(-1)
    batch = WHOLE
    has_batch = ids.ndim > 0 and ids.shape[0] > 1  # one row is mostly positions, to be broadcast
    if on_grid(meta) and has_batch and not scale_grad_by_freq:
        batch = batch_splits(ids.shape[0], pg.mesh).without(ROW)
        found = to_shard(found, batch, pg)
    table = to_shard(weight, layout, pg, batch.axes)
    if padding_idx is not None:
        row, owned = padding_idx % rows, meta.owned(0)
        padding_idx = count_before(owned, row) if intersect(owned, [(row, 1)]) else None
    if not len(table):
        table = torch.cat([table, table.new_zeros(1, table.shape[1])])
    if 0 not in layout.dims:
        local = F.embedding(found, table, padding_idx, scale_grad_by_freq=scale_grad_by_freq)
    elif scale_grad_by_freq:  # others' ids must not count as uses of some row of ours
        mine = F.embedding(found[found >= 0], table, padding_idx, scale_grad_by_freq=True)
        local = table.new_zeros(*found.shape, table.shape[1]).index_put((found >= 0,), mine)
    else:
        local = backends.embedding(found.clamp(min=0), table, padding_idx)
        local = local.masked_fill_((found < 0).unsqueeze(-1), 0)
    features = (split._replace(dim=ids.ndim) for split in layout.splits if split.dim == 1)
    summed = (split.axis for split in layout.splits if split.dim == 0)
    result = from_shard(local, Layout.of((*batch.splits, *features), summed), pg)
    if on_grid(meta):
        features_cut = Cut.even(meta.shape[1], pg.mesh.side)
        wanted = grid_layout(result, features_cut, pg.mesh)
        return redistribute(result, wanted if has_batch else wanted.without(DEPTH, ROW), pg)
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
        sparse = backward(full_tensor(grad), ctx.ids, ctx.rows, ctx.padding, False, True)
        return sparse, None, None, None


@rule_for(F.embedding)
def _rule(
    op: OpLike, input: Tensor, weight: Tensor, padding_idx: Any = None, *_: object, **__: object
) -> Any:
    if not (layout_of(weight).summed.is_model_parallel and weight.ndim == 2):
        return None
    is_valid = padding_idx is None or -len(weight) <= padding_idx < len(weight)
    return _embedding if is_valid else None  # torch raises its own error for a bad padding_idx.


def _embedding(
    input: Tensor,
    weight: Sharded,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    ids = full_tensor(input)
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), ids.contiguous(), max_norm, norm_type)
    lookup = partial(
        finish, weight._meta, partial(_lookup, ids, weight, padding_idx, scale_grad_by_freq)
    )
    return _SparseGradient.apply(weight, ids, padding_idx, lookup) if sparse else lookup()
