"""Ops on pictures and signals, split by batch and by channels. Autograd sees them on the shards."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.ops.patterns import pattern_rule
from spectp.spec.layout import Layout
from spectp.tensor import dispatch
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.boundaries import full_tensor, redistribute
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.wrapper import Sharded, layout_of, order_of

_POOLS = "avg_pool{}d adaptive_avg_pool{}d max_pool{}d max_pool{}d_with_indices max_unpool{}d "
_POOLS += "adaptive_max_pool{}d adaptive_max_pool{}d_with_indices"


def _channels_last(x: Tensor) -> Any:
    return order_of(x) if x.ndim > 3 and order_of(x) == (0, *range(2, x.ndim), 1) else None


def _spanning(count: int, op: OpLike, input: Tensor, *args: Any, **kwargs: Any) -> Rule:
    """The last `count` dims stay whole. A pool may also return its indices."""
    dims = [dim if dim < input.ndim - count else None for dim in range(input.ndim)]
    inputs = [dims] * len(tensor_arguments((input, *args), kwargs))
    return Rule(inputs, [dims] * 2, order=_channels_last(input))


for _count in (1, 2, 3):
    rule_for(*(getattr(F, n.format(_count)) for n in _POOLS.split()))(partial(_spanning, _count))
rule_for(F.pixel_shuffle, F.pixel_unshuffle)(partial(_spanning, 3))
rule_for(F.interpolate)(lambda op, input, *_, **__: _spanning(input.ndim - 2, op, input))
rule_for(F.channel_shuffle)(lambda op, input, *_, **__: _spanning(input.ndim - 1, op, input))
rule_for(F.unfold)(pattern_rule("... _ _ _ -> ... _ _"))
rule_for(F.fold)(pattern_rule("... _ _ -> ... _ _ _"))


@rule_for(F.pad)
def _pad(op: OpLike, input: Tensor, pad: Any, mode: str = "constant", **_: object) -> Rule | None:
    return None if mode == "constant" else _spanning(len(pad) // 2, op, input)


@rule_for(F.grid_sample, torch.grid_sampler_2d, torch.grid_sampler_3d)
def _sample(op: OpLike, input: Tensor, *_: object, **__: object) -> Rule:
    dims = ["b", "c", *[None] * (input.ndim - 2)]
    return Rule([dims, ["b", *[None] * (input.ndim - 1)]], [dims])


def _by_channel(batch: Any, x: Tensor, vectors: list[Tensor], **options: Any) -> Rule | None:
    if x.ndim < 2 or any(vector.shape != x.shape[1:2] for vector in vectors):
        return None
    dims = [batch, "c", *[None] * (x.ndim - 2)]
    return Rule([dims, *[["c"]] * len(vectors)], [dims], order=_channels_last(x), **options)


@rule_for(F.group_norm)
def _group_norm(op: OpLike, input: Tensor, num_groups: int, **kwargs: Any) -> Rule | None:
    if input.ndim < 2 or num_groups < 1 or not input.shape[1] or input.shape[1] % num_groups:
        return None
    width = input.shape[1] // num_groups

    def own_groups(
        x: Tensor, _: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        return torch.group_norm(x, x.shape[1] // width, weight, bias, eps)

    vectors = tensor_arguments((), kwargs)
    return _by_channel("b", input, vectors, groups={"c": num_groups}, local=own_groups)


@rule_for(F.instance_norm)
def _instance_norm(
    op: OpLike, input: Tensor, running_mean: Any = None, **kwargs: Any
) -> Rule | None:
    return _by_channel("b", input, tensor_arguments((), kwargs)) if running_mean is None else None


@rule_for(F.batch_norm)
def _batch_norm(op: OpLike, input: Tensor, *running: Any, training: bool, **kwargs: Any) -> Any:
    """Splits by channels. Running statistics that are whole are updated from the ranks' parts."""
    by_channel = Layout.of(s._replace(dim=0) for s in layout_of(input).splits if s.dim == 1)

    def with_own_statistics(x: Sharded, *whole: Tensor, **kwargs: Any) -> Tensor:
        own = [redistribute(one, by_channel, x._meta.pg) for one in whole]
        result = dispatch.call(op, (x, *own), kwargs)
        for one, part in zip(whole, own, strict=True):
            one.data.copy_(full_tensor(part))  # as the kernel does, with no new version
        return result

    rule = _by_channel(None, input, tensor_arguments(running, kwargs))
    if not training or all(one is None for one in running):
        return rule
    if not rule or None in running or not by_channel or layout_of(input).dims != {1}:
        return None
    is_own = all(layout_of(one) == by_channel for one in running)
    is_usual = all(map(dispatch.holds_its_value, tensor_arguments((input, *running), kwargs)))
    is_alike = all(
        layout_of(t) in (by_channel, Layout()) for t in tensor_arguments(running, kwargs)
    )
    return None if not (is_usual and is_alike) else rule if is_own else with_own_statistics
