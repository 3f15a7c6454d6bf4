"""Convolutions, split by batch, by channels or by whole groups."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spectp.ops.weighted import find_weight, finish
from spectp.tensor.boundaries import enter
from spectp.tensor.functions import run_whole
from spectp.tensor.redistribute import layout_of
from spectp.tensor.registry import function_handler, function_rule
from spectp.tensor.rules import Dims, Rule

_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_CONVOLUTIONS = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}


@function_rule(*_CONVOLUTIONS.values())
def _rule(*args: Any, **kwargs: Any) -> Rule | None:
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    x, weight, bias = given["input"], given["weight"], given.get("bias")
    groups = given.get("groups", 1)
    if (
        x.ndim != weight.ndim
        or x.ndim not in _CONVOLUTIONS
        or x.shape[1] != weight.shape[1] * groups
    ):
        return None
    if [name for name in given if name in _ARGUMENTS[:2]] != [*_ARGUMENTS[:2]]:
        return None
    space = [None] * (x.ndim - 2)
    inputs: list[Dims]
    if groups == 1:
        inputs = [["b", "in", *space], ["out", "in", *space], *([] if bias is None else [["out"]])]
        return Rule(
            inputs, [["b", "out", *space]], addend=None if bias is None else 2, product=True
        )

    def on_shards(*args: Any, **kwargs: Any) -> Tensor:
        local = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        local["groups"] = local["input"].shape[1] // local["weight"].shape[1]
        return _CONVOLUTIONS[local["input"].ndim](**local)

    inputs = [["b", "g", *space], ["g", None, *space], *([] if bias is None else [["g"]])]
    return Rule(inputs, [["b", "g", *space]], product=True, groups={"g": groups}, local=on_shards)


@function_handler(*_CONVOLUTIONS.values())
def _convolution(function: Any, *args: Any, **kwargs: Any) -> Any:
    weight = find_weight(*args[1:2], kwargs.get("weight"))
    if weight is None:
        return NotImplemented
    given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    bias = given.pop("bias", None) if 1 in layout_of(weight).dims else None  # added after the sum
    bias = None if bias is None else enter(bias, weight._meta.pg).view(-1, *[1] * (weight.ndim - 2))
    return finish(weight._meta, lambda: run_whole(function, (), given), bias)


@function_rule(F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d)
def _pooling(x: Tensor, *_: Any, **kwargs: Any) -> Rule | None:
    if x.ndim != 4 or kwargs.get("return_indices"):
        return None
    return Rule([["b", "c", None, None]], [["b", "c", None, None]])
