"""flex_attention, split by heads. The user's functions still get each head's global number."""

from typing import Any

from torch import Tensor

from spectp import _torch
from spectp.spec.layout import WHOLE, Layout
from spectp.tensor.arguments import map_tensors, tensor_arguments
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.wrapper import Sharded, group_of, layout_of, order_of

_flex = _torch.flex_attention_op()


@rule_for(_flex)
def _rule(op: Any, query: Tensor, key: Tensor, *rest: Any) -> Any:
    tensors = tensor_arguments((query, key, *rest), {})
    if any(isinstance(tensor, Sharded) for tensor in tensors):
        return _on_own_heads
    heads = [None, "h", None, None]  # for the planner
    others = [[None] * tensor.ndim for tensor in tensors[3:]]
    return Rule([heads] * 3 + others, [heads], groups={"h": key.shape[1]})


def _on_own_heads(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, *rest: Any
) -> Any:
    pg, heads = group_of(*tensor_arguments((query, key, value, mask, *rest), {})), query.shape[1]
    split = next((s for s in layout_of(query).unsharded.splits if s.dim == 1), None)
    is_one_run_each = split and sorted(r for r, _ in split.cut.all_runs) == [
        *range(split.cut.parts)
    ]
    layout = Layout.of([split]) if split and is_one_run_each else WHOLE
    first = layout.ranges(1, heads, pg.mesh, pg.rank())[0][0]

    def own(tensor: Tensor) -> Tensor:
        if not layout or not split or tensor.shape[1] == 1:
            return to_shard(tensor, WHOLE, pg, layout.axes)
        if (cut := split.cut.coarsened(group := heads // tensor.shape[1])) is None:
            return own(tensor.repeat_interleave(group, 1))  # ranks would share a key head
        return to_shard(tensor, Layout.of([split._replace(cut=cut)]), pg)

    def renumbered_score(score: Tensor, batch: Tensor, head: Tensor, *more: Any) -> Any:
        return score_mod(score, batch, head + first, *more)

    def renumbered_mask(batch: Tensor, head: Tensor, *more: Any) -> Any:
        return mask[-1](batch, head + first, *more)

    blocks = (own(one) if getattr(one, "ndim", 0) > 2 else one for one in mask[:-1])
    rest = map_tensors(lambda tensor: to_shard(tensor, WHOLE, pg, layout.axes), rest, {})[0]
    shards = own(query), own(key), own(value)
    found = _flex(*shards, renumbered_score, (*blocks, renumbered_mask), *rest)
    return tuple(
        from_shard(one, layout, pg, order_of(one)) if one.ndim > 1 else one for one in found
    )
