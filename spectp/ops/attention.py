"""Attention, split by batch and by heads. Each rank calls torch's own kernel on its share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spectp import devices
from spectp.ops import context_parallel
from spectp.ops.patterns import broadcast_dims, broadcast_shape
from spectp.ops.random import independent_shards
from spectp.tensor import dispatch
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.rules import Level, Rule, rule_for
from spectp.tensor.wrapper import Sharded, layout_of, order_of

_attend = F.scaled_dot_product_attention


@rule_for(_attend)
def _attention(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """Answers as `_rule` does, with a special case for dropout during CUDA graph capture."""
    answer = _rule(op, *args, **kwargs)
    drops = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    is_split = any(isinstance(tensor, Sharded) for tensor in tensor_arguments(args, kwargs))
    if not (drops and is_split and answer is not None):
        return answer
    if (usual := dispatch.recipe_from(answer, op, args, kwargs, Level.FUNCTION)) is None:
        return None

    def with_dropout(*args: Any, **kwargs: Any) -> Tensor:
        # While a CUDA graph is captured, shards cannot be given random streams of their own.
        if devices.is_capturing():
            return dispatch.through_aten(op, args, kwargs)
        return usual.record(args, kwargs)

    return with_dropout


def _rule(
    op: OpLike,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Splits by batch and heads. `context_parallel.py` takes over if the sequence is split."""
    if not query.ndim == key.ndim == value.ndim >= 3:
        return None
    if enable_gqa and context_parallel.would_share_keys(layout_of(query), query, key):
        return _with_own_keys
    if dropout_p and (query.is_cpu or (isinstance(query, Sharded) and query._meta.is_traced)):
        # On the CPU torch decomposes it into ops that draw the dropout mask of one process.
        return None
    batch, heads = query.shape[:-2], query.ndim - 3
    grouped = enable_gqa and 1 < key.shape[heads] == value.shape[heads]
    shapes = [t.shape[:-2] for t in (query, key, value, attn_mask) if t is not None]
    if grouped:
        shapes[1:3] = [(*shape[:-1], batch[-1]) for shape in shapes[1:3]]  # type: ignore[misc]
    if broadcast_shape(shapes) != batch:
        return None
    is_long = any(map(context_parallel.along_sequence, (query, key)))
    is_usual = key.shape[:-1] == value.shape[:-1] and not (is_causal and attn_mask is not None)
    if (
        is_long
        and is_usual
        and (way := context_parallel.choose(query, key, attn_mask, dropout_p, is_causal))
    ):
        return way
    inputs = [[*broadcast_dims(shape, batch), None, None] for shape in shapes]
    if attn_mask is not None:
        inputs[3] = inputs[3][-attn_mask.ndim :]
    groups: Any = {heads: key.shape[heads]} if grouped else None
    order = order_of(query)
    rule = Rule(inputs, inputs[:1], groups=groups, order=order if order[-1] == heads + 2 else None)
    if dropout_p and isinstance(query, Sharded):
        meta = query._meta
        rule.local = independent_shards(meta.device, meta.pg, meta.layout)(op)
    return rule


def _with_own_keys(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
    key, value = context_parallel.own_keys(layout_of(query), query, key, value)
    return dispatch.call(_attend, (query, key, value, *rest), kwargs)
