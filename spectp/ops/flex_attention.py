"""flex_attention, split by heads. The user's functions still get each head's global number."""

from typing import Any

from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import CP
from spectp.tensor.arguments import OpLike, map_tensors, tensor_arguments
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import redistribute
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.wrapper import Sharded, group_of, layout_of, order_of

_flex = _torch.flex_attention_op()


@rule_for(_flex)
def _rule(op: OpLike, query: Tensor, key: Tensor, *rest: Any) -> Any:
    tensors = tensor_arguments((query, key, *rest), {})
    if any(isinstance(tensor, Sharded) for tensor in tensors):
        return _on_own_heads
    heads = [None, "h", None, None]  # for the planner
    others = [[None] * tensor.ndim for tensor in tensors[3:]]
    return Rule([heads] * 3 + others, [heads], groups={"h": key.shape[1]})


def _by_heads(query: Tensor, pg: ProcessGroup) -> Layout:
    """The first layout that gives each rank one run of heads, by a trade if need be."""
    heads, given = query.shape[1], layout_of(query).unsharded
    kept = Layout.of(split for split in given.without(CP).splits if split.dim == 1)
    traded = [kept.split_evenly(CP, 1, heads, pg.mesh.cp)] if given.on(CP) else []
    for layout in (*traded, kept):
        if all(len(layout.ranges(1, heads, pg.mesh, rank)) == 1 for rank in pg.replica.ranks):
            return layout
    return WHOLE


def _on_own_heads(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, *rest: Any
) -> Any:
    """Calls the kernel on this rank's heads, with the user's functions renumbered to match."""
    pg, heads = group_of(*tensor_arguments((query, key, value, mask, *rest), {})), query.shape[1]
    layout = _by_heads(query, pg)
    first = layout.ranges(1, heads, pg.mesh, pg.rank())[0][0]

    def own(tensor: Tensor) -> Tensor:
        if not layout or tensor.shape[1] == 1:
            return to_shard(tensor, WHOLE, pg, layout.axes)
        group = heads // tensor.shape[1]
        splits = [split._replace(cut=split.cut.coarsened(group)) for split in layout.splits]  # type: ignore[arg-type]
        if any(split.cut is None for split in splits):
            return own(tensor.repeat_interleave(group, 1))  # ranks would share a key head
        return to_shard(tensor, Layout.of(splits), pg)

    def renumbered_score(score: Tensor, batch: Tensor, head: Tensor, *more: Any) -> Any:
        return score_mod(score, batch, head + first, *more)

    def renumbered_mask(batch: Tensor, head: Tensor, *more: Any) -> Any:
        return mask[-1](batch, head + first, *more)

    blocks = (own(one) if getattr(one, "ndim", 0) > 2 else one for one in mask[:-1])
    rest = map_tensors(lambda tensor: to_shard(tensor, WHOLE, pg, layout.axes), rest, {})[0]
    shards = own(query), own(key), own(value)
    found = _flex(*shards, renumbered_score, (*blocks, renumbered_mask), *rest)
    found = [from_shard(one, layout, pg, order_of(one)) if one.ndim > 1 else one for one in found]
    if (split := layout_of(query).on(CP)) and split.dim == 2:
        found[0] = redistribute(found[0], layout.plus(split), pg)
    return tuple(found)
