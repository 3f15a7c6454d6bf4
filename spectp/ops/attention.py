"""Attention, split by batch and by heads. Each rank calls torch's own kernel on its share."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spectp.ops.patterns import broadcast_dims, broadcast_shape
from spectp.ops.random import independent_shards
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments
from spectp.tensor.functions import on_tensor_axes, run_on_shards, run_whole
from spectp.tensor.redistribute import group_of, layout_of, order_of
from spectp.tensor.registry import function_handler, function_rule
from spectp.tensor.rules import Rule, solve
from spectp.tensor.shortcuts import LEARNERS, SameCall, Shortcut

_attend = F.scaled_dot_product_attention


@function_rule(_attend)
def attention_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Rule | None:
    if not query.ndim == key.ndim == value.ndim >= 3 or (dropout_p and query.device.type == "cpu"):
        return None
    batch, heads = query.shape[:-2], query.ndim - 3
    grouped = enable_gqa and 1 < key.shape[heads] == value.shape[heads]
    shapes = [t.shape[:-2] for t in (query, key, value, attn_mask) if t is not None]
    if grouped:
        shapes[1:3] = [(*shape[:-1], batch[-1]) for shape in shapes[1:3]]  # type: ignore[misc]
    if broadcast_shape(shapes) != batch:
        return None
    inputs = [[*broadcast_dims(shape, batch), None, None] for shape in shapes]
    if attn_mask is not None:
        inputs[3] = inputs[3][-attn_mask.ndim :]
    groups: Any = {heads: key.shape[heads]} if grouped else None
    order = order_of(query)
    return Rule(inputs, inputs[:1], groups=groups, order=order if order[-1] == heads + 2 else None)


def _with_own_keys(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Where ranks would share a key head, each query head gets a copy of its own."""
    if query.ndim == key.ndim >= 3 and key.shape[-3] > 1 and query.shape[-3] % key.shape[-3] == 0:
        share = query.shape[-3] // key.shape[-3]
        cuts = [split.cut for split in layout_of(query).splits if split.dim == query.ndim - 3]
        if any(cut.coarsened(share) is None for cut in cuts):
            return key.repeat_interleave(share, -3), value.repeat_interleave(share, -3)
    return key, value


def _dropout(args: Args, kwargs: Kwargs) -> Any:
    return args[4] if len(args) > 4 else kwargs.get("dropout_p")


@function_handler(_attend)
def _attention(
    function: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any
) -> Any:
    if kwargs.get("enable_gqa"):
        key, value = _with_own_keys(query, key, value)
    args: Args = (query, key, value, *rest)
    rule = attention_rule(*args, **kwargs)
    if rule is None or not on_tensor_axes(tensor_arguments(args, kwargs)):
        # With dropout on CPU, torch spells attention out in ops that draw one process's mask.
        return run_whole(function, args, kwargs)
    if _dropout(args, kwargs):
        with independent_shards(query.device, group_of(*args, *kwargs.values()), layout_of(query)):
            return run_on_shards(function, rule, args, kwargs)
    return run_on_shards(function, rule, args, kwargs)


def _learn(function: Any, args: Args, kwargs: Kwargs, result: Any, seen: Any) -> Shortcut | None:
    tensors, rule = tensor_arguments(args, kwargs), attention_rule(*args, **kwargs)
    if rule is None or _dropout(args, kwargs) or seen:
        return None
    if not layout_of(result) or not result._local.numel():
        return None
    if [len(dims) for dims in rule.inputs] != [tensor.ndim for tensor in tensors]:
        return None
    in_place = solve(rule, tensors, None, group_of(result)).inputs == list(map(layout_of, tensors))
    return SameCall(function, result) if in_place else None


LEARNERS[_attend] = _learn
