"""Convolutions, split by batch, by channels or by whole groups."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spectp.ops.weighted import find_weight, finish
from spectp.tensor import dispatch
from spectp.tensor.rules import Dims, Rule, rule_for
from spectp.tensor.shared_input import shared_input
from spectp.tensor.wrapper import layout_of

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


def _named(*args: Any, **kwargs: Any) -> dict[str, Any]:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    return {name: given[name] for name in _ARGUMENTS if name in given}


def _convolve(**given: Any) -> Tensor:
    """On whole tensors, or on shards that hold some of the groups."""
    if given.get("groups", 1) > 1:
        given["groups"] = given["input"].shape[1] // given["weight"].shape[1]
    return _CONVOLUTIONS[given["input"].ndim](**given)


@rule_for(*_CONVOLUTIONS.values())
def _convolution(op: Any, *args: Any, **kwargs: Any) -> Any:
    given = _named(*args, **kwargs)
    rule, is_in_order = _rule(op, **given), list(given)[len(args) :] == list(kwargs)
    if rule is not None and (find_weight(given["weight"]) is not None or not is_in_order):
        return _in_steps
    return rule


@rule_for(_convolve)
def _rule(op: Any, **given: Any) -> Rule | None:
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    groups = given.get("groups", 1)
    if (
        x.ndim != weight.ndim
        or x.ndim not in _CONVOLUTIONS
        or x.shape[1] != weight.shape[1] * groups
    ):
        return None
    space = [None] * (x.ndim - 2)
    inputs: list[Dims]
    if groups == 1:
        inputs = [["b", "in", *space], ["out", "in", *space], *([] if bias is None else [["out"]])]
        return Rule(
            inputs, [["b", "out", *space]], addend=None if bias is None else 2, product=True
        )

    def on_shards(*args: Any, **kwargs: Any) -> Tensor:
        return _convolve(**_named(*args, **kwargs))

    inputs = [["b", "g", *space], ["g", None, *space], *([] if bias is None else [["g"]])]
    return Rule(inputs, [["b", "g", *space]], product=True, groups={"g": groups}, local=on_shards)


def _in_steps(*args: Any, **kwargs: Any) -> Tensor:
    given = _named(*args, **kwargs)
    convolve = partial(dispatch.call, _convolve, (), given)
    if (weight := find_weight(given["weight"])) is None:
        return convolve()
    bias = given.pop("bias", None) if 1 in layout_of(weight).dims else None  # added after the sum
    if bias is not None:
        bias = shared_input(bias, weight._meta.pg).view(-1, *[1] * (weight.ndim - 2))
    return finish(weight._meta, convolve, bias)


@rule_for(F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)
def _pooling(op: Any, input: Tensor, *_: Any, **kwargs: Any) -> Rule | None:
    if input.ndim != 4 or kwargs.get("return_indices"):
        return None
    return Rule([["b", "c", None, None]], [["b", "c", None, None]])
