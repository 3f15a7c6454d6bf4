"""Fused attention kernels, forward and backward, on each rank's own heads.

A model may call torch's directly, or flash-attn's, which the hub also ships under other namespaces.
They are told by the op's name, and their arguments by theirs. Whatever is unusual gathers.
"""

from functools import partial
from typing import Any

from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import CP
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.bare_shards import call_on_shards
from spectp.tensor.rules import FAMILIES, Rule
from spectp.tensor.solver import solve
from spectp.tensor.wrapper import Sharded, assemble, group_of, layout_of, order_of

_TORCH = "flash_attention efficient_attention cudnn_attention flash_attention_for_cpu".split()
_KERNELS = {
    **{f"_scaled_dot_product_{name}{end}": -3 for name in _TORCH for end in ("", "_backward")},
    **{
        f"_flash_attn_{kind}{way}": -2
        for kind in ("", "varlen_")
        for way in ("forward", "backward")
    },
}  # the dim of the heads
_UNUSUAL = "dropout_p", "return_debug_mask", "return_softmax"
_LIKE_QUERY = set("query key value out grad_out grad_out_ q k v dout dq dk dv".split())
_MASKS, _LOG_SUMS = {"attn_bias", "attn_mask"}, {"logsumexp", "softmax_lse"}
_SHARED = set(
    "cum_seq_q cum_seq_k philox_seed philox_offset rng_state cu_seqlens_q cu_seqlens_k".split()
)


def _rule(heads: int, op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    """Splits every argument that has heads along them. `heads` is that dim of the query."""
    named = _torch.named_arguments(op, args, kwargs)
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    query, key = (tensors.get(long, tensors.get(long[0])) for long in ("query", "key"))
    is_unusual = any(map(named.get, _UNUSUAL)) or any(named.get("grad_input_mask", ())[3:])
    if query is None or key is None or is_unusual:
        return None
    if tensors.keys() - _LIKE_QUERY - _MASKS - _LOG_SUMS - _SHARED:
        return None
    heads %= query.ndim

    def dims(name: str, tensor: Tensor) -> list[str | None]:
        at = heads if name in _LIKE_QUERY else None
        if name in _LOG_SUMS:
            at = query.ndim - 3
        elif name in _MASKS and tensor.shape[-3:-2] == query.shape[heads : heads + 1]:
            at = tensor.ndim - 3 if tensor.ndim > 2 else None
        return ["h" if dim == at else None for dim in range(tensor.ndim)]

    inputs, groups = [dims(*pair) for pair in tensors.items()], {"h": key.shape[heads]}
    outputs = [dims("query", query), dims("logsumexp", query)[:-1]]
    rule = Rule(inputs, outputs, groups=groups, needs_data=True)  # type: ignore[arg-type]
    if not any(isinstance(tensor, Sharded) for tensor in tensors.values()):
        return rule  # for the planner
    pg = group_of(*tensors.values())
    solution = solve(rule, list(tensors.values()), None, pg)
    layouts = solution.inputs
    if CP not in solution.axes and any(layout_of(t).on(CP) for t in tensors.values()):
        layouts = _with_shared_heads(rule, list(tensors.values()), layouts, key, heads, pg)
    first = list(tensors).index("query" if "query" in tensors else "q")
    return partial(_on_own_heads, op, pg, layouts, first) if any(layouts) else None


def _with_shared_heads(
    rule: Rule,
    tensors: list[Tensor],
    layouts: list[Layout],
    key: Tensor,
    heads: int,
    pg: ProcessGroup,
) -> list[Layout]:
    """Trades a cut along the sequence for one by heads, where every rank gets some."""
    own = next(layout for t, layout in zip(tensors, layouts, strict=True) if t is key)
    shared, count = own.split_evenly(CP, heads, key.shape[heads], pg.mesh.cp), key.shape[heads]
    split: Any = shared.on(CP)
    if any(shared.local_shape(key.shape, pg.mesh, r)[heads] == 0 for r in pg.replica.ranks):
        return layouts
    places = (dims.index("h") if "h" in dims else None for dims in rule.inputs)
    return [
        layout if at is None else layout.plus(Split(CP, at, split.cut.scaled(t.shape[at] // count)))
        for t, layout, at in zip(tensors, layouts, places, strict=True)
    ]


def _on_own_heads(
    op: _torch.Op, pg: ProcessGroup, layouts: list[Layout], first: int, /, *args: Any, **kwargs: Any
) -> Any:
    """Query, key and value are the tensors from position `first` on."""
    tensors = tensor_arguments(args, kwargs)
    results = call_on_shards(op, args, kwargs, layouts, pg)
    like_inputs = [(layouts[i], pg, order_of(tensors[i])) for i in range(first, first + 3)]
    of_log_sums = Layout.of(s._replace(dim=tensors[first].ndim - 3) for s in layouts[first].splits)
    if isinstance(results, Tensor):
        return assemble(results, of_log_sums, pg)
    places = like_inputs if first else [like_inputs[0], (of_log_sums, pg, None)]
    split = [assemble(result, *place) for result, place in zip(results, places, strict=False)]
    return (*split, *results[len(split) :])


def _family(op: _torch.Op) -> Any:
    heads = _KERNELS.get(_torch.op_name(op))
    return heads and partial(_rule, heads)


FAMILIES.append(_family)
