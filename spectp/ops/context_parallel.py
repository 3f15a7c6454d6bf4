"""Attention on a sequence that is cut along the context axis. There are three ways.

* `_by_heads` trades the cut for one by heads, with an all-to-all before and after.
* `_by_queries` is for too few heads, and for masks, which every rank would otherwise keep whole.
  Each rank gathers the keys and values for its own queries, and in backward does so again.
* `_by_keys` is for a few whole queries on a long cache, as in decoding. The cache stays put.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.ops.attention_blocks import InBlocks, attend_causally, blocks_of
from spectp.ops.random import independent_shards
from spectp.spec.cut import Cut, even_sizes
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import CP
from spectp.tensor import dispatch
from spectp.tensor.autocast import computing_dtype, without_autocast
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import redistribute
from spectp.tensor.wrapper import Sharded, group_of, layout_of, order_of

_attend: Any = F.scaled_dot_product_attention
# Beyond this imbalance of heads, recomputing attention in backward is cheaper.
_MOST_IMBALANCE = 1.25


def along_sequence(tensor: Tensor) -> bool:
    split = layout_of(tensor).on(CP)
    return split is not None and split.dim == tensor.ndim - 2


def _by_batch_and_heads(tensor: Tensor) -> Layout:
    """The splits along the other axes that attention can keep."""
    others = layout_of(tensor).without(CP).splits
    return Layout.of(split for split in others if split.dim < tensor.ndim - 2)


def _shared_heads(tensor: Tensor, dim: int, pg: ProcessGroup) -> Layout | None:
    """`tensor`'s layout with its heads shared out along the context axis, if that is balanced."""
    others, parts = _by_batch_and_heads(tensor), pg.mesh.cp
    counts = next((s.cut.sizes for s in others.splits if s.dim == dim), [tensor.shape[dim]])
    is_balanced = -(-max(counts) // parts) * parts <= _MOST_IMBALANCE * max(counts)
    return others.split_evenly(CP, dim, tensor.shape[dim], parts) if is_balanced else None


def choose(query: Tensor, key: Tensor, mask: Tensor | None, dropout: float, is_causal: bool) -> Any:
    """The decomposition for these arguments, which are of one batch and have as many dims."""
    if not along_sequence(query):
        is_short = _torch.statically_known_true(query.shape[-2] < query.shape[-1])
        return _by_keys if is_short and not (dropout or is_causal) else None
    has_rows = mask is not None and mask.ndim > 1 and not _torch.guard_or_false(mask.shape[-2] == 1)
    is_shareable = _shared_heads(query, query.ndim - 3, group_of(query)) is not None
    return _by_heads if is_shareable and not has_rows else _by_queries


def _like(layout: Layout, query: Tensor, other: Tensor) -> Layout:
    """`layout`, of the query, for a key or a mask that may be broadcast or have fewer heads."""
    splits, offset = [], other.ndim - query.ndim
    for axis, dim, cut in layout.splits:
        if dim + offset >= 0 and not _torch.guard_or_false(other.shape[dim + offset] == 1):
            is_heads = dim == query.ndim - 3
            own: Any = cut.coarsened(cut.size // other.shape[dim + offset]) if is_heads else cut
            splits.append(Split(axis, dim + offset, own))
    return Layout.of(splits)


def would_share_keys(layout: Layout, query: Tensor, key: Tensor) -> bool:
    """Whether, with the query in `layout`, some key head would be needed on several ranks."""
    if key.shape[-3] <= 1 or query.shape[-3] % key.shape[-3]:
        return False
    cuts = [split.cut for split in layout.splits if split.dim == query.ndim - 3]
    return any(cut.coarsened(query.shape[-3] // key.shape[-3]) is None for cut in cuts)


def own_keys(layout: Layout, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Where ranks would share a key head, each query head gets a copy of its own."""
    if not would_share_keys(layout, query, key):
        return [key, value]
    return [t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value)]


def _by_heads(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
    pg, heads = group_of(query), query.ndim - 3
    layout: Any = _shared_heads(query, heads, pg)
    if (of_keys := _shared_heads(key, heads, pg)) and key.shape[-3] < query.shape[-3]:
        split: Any = of_keys.on(CP)
        layout = layout.plus(split._replace(cut=split.cut.scaled(query.shape[-3] // key.shape[-3])))
    key, value = (
        redistribute(t, _like(layout, query, t), pg) for t in own_keys(layout, query, key, value)
    )
    result = dispatch.call(_attend, (redistribute(query, layout, pg), key, value, *rest), options)
    return redistribute(result, _by_batch_and_heads(query).keeping(CP, layout_of(query)), pg)


def _by_keys(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_: object,
    scale: float | None = None,
    **__: object,
) -> Tensor:
    """Attention in separate ops, so that only the softmax's statistics and the result travel."""

    def product(x: Tensor, matrices: Tensor) -> Tensor:
        """The heads that share a key head become more rows."""
        rows = x.reshape(*x.shape[:-3], matrices.shape[-3], -1, x.shape[-1])
        found = dispatch.call(torch.matmul, (rows, matrices), {})
        return found.reshape(*x.shape[:-1], -1)

    dtype, wide = computing_dtype(query), torch.promote_types(query.dtype, torch.float32)
    with without_autocast(query):
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        scores = product(query.to(wide) * scale, key.to(wide).transpose(-1, -2))
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, -torch.inf)
        elif attn_mask is not None:
            scores = dispatch.through_aten(torch.add, (scores, attn_mask), {})
        return product(_torch.safe_softmax(scores, -1), value.to(wide)).to(dtype)


def _zigzag(length: int, parts: int) -> Cut:
    """Gives each rank an early and a late chunk of queries, so that causal work is even."""
    owners = [*range(parts), *reversed(range(parts))]
    return Cut.from_runs(parts, zip(owners, even_sizes(length, 2 * parts), strict=True))


def _by_queries(
    query: Sharded,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention of each rank's own queries on the gathered keys and values."""
    pg, rows = group_of(query), query.ndim - 2
    given = _by_batch_and_heads(query).keeping(CP, layout_of(query))
    is_eager = not (query._meta.is_traced or _torch.in_forward_ad())
    is_in_blocks, layout = is_eager and not dropout_p, given
    if is_in_blocks or (is_eager and is_causal):
        layout = given.plus(Split(CP, rows, _zigzag(query.shape[rows], pg.mesh.cp)))
    key, value = own_keys(layout, query, key, value)
    if is_causal and not is_eager:
        shape = query.shape[rows], key.shape[rows]
        attn_mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    whole = _like(layout.without(CP), query, key)
    held = whole.keeping(CP, layout_of(key) if is_in_blocks and along_sequence(key) else Layout())
    dtype = computing_dtype(query)
    shards: Any = [to_shard(redistribute(query, layout, pg), layout, pg).to(dtype)]
    shards += [to_shard(t, held, pg, layout.axes - held.axes).to(dtype) for t in (key, value)]
    is_shared = False  # a mask that all layers use is not copied for each
    if attn_mask is not None:
        attn_mask = attn_mask if attn_mask.ndim > 1 else attn_mask.unsqueeze(0)
        is_shared = is_in_blocks and not (attn_mask.requires_grad or layout_of(attn_mask).on(CP))
        of_mask = _like(layout.without(CP) if is_shared else layout, query, attn_mask)
        attn_mask = to_shard(attn_mask, of_mask, pg, layout.axes - of_mask.axes)
    ranges = layout.ranges(rows, query.shape[rows], pg.mesh, pg.rank()) if is_eager else []
    if is_in_blocks:
        blocks = partial(blocks_of, ranges, is_causal, is_shared)
        local = InBlocks.apply(blocks, (held, whole, pg), options, *shards, attn_mask)
    else:
        with independent_shards(query.device, pg, layout):
            if is_causal and is_eager:
                local = attend_causally(ranges, options | {"dropout_p": dropout_p}, *shards)
            else:
                local = _attend(*shards, attn_mask, dropout_p, **options)
    order = order_of(query)
    return redistribute(
        from_shard(local, layout, pg, order if order[-1] == rows + 1 else None), given, pg
    )
