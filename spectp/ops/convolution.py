"""Convolutions, split by batch, by channels or by whole groups."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.ops.compute_spec import find_weight, with_compute_spec
from spectp.spec.cut import Cut
from spectp.spec.layout import Split
from spectp.spec.mesh import CP
from spectp.tensor import dispatch
from spectp.tensor.arguments import Args, Kwargs, OpLike, tensor_arguments
from spectp.tensor.boundaries import redistribute
from spectp.tensor.recipes import OnShards
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.shared_input import shared_input
from spectp.tensor.wrapper import layout_of

_DEFAULTS = dict(input=None, weight=None, bias=None, stride=1, padding=0, dilation=1, groups=1)


def _in_order(args: Args, kwargs: Kwargs) -> tuple[Any, ...]:
    return tuple((_DEFAULTS | dict(zip(_DEFAULTS, args, strict=False)) | kwargs).values())


def _with_bias_after(op: OpLike, x: Tensor, weight: Any, bias: Tensor, *rest: Any) -> Tensor:
    """Adds the bias to the sum, not to one rank's part, so its gradient needs no collective."""
    result = dispatch.call(op, (x, weight, None, *rest), {})
    bias = shared_input(bias, weight._meta.pg).view(-1, *[1] * (weight.ndim - 2))
    return result + bias.to(result.dtype)


def _some_groups(op: OpLike, *args: Any, **kwargs: Any) -> Tensor:
    x, weight, *rest = _in_order(args, kwargs)
    return op(x, weight, *rest[:-1], x.shape[1] // weight.shape[1])


@rule_for(F.conv1d, F.conv2d, F.conv3d)
def _convolution(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """An ordinary convolution is split like a product, and a grouped one by whole groups."""
    if len(args) < len(_DEFAULTS) and any(map(layout_of, tensor_arguments(args, kwargs))):
        return lambda *args, **kwargs: dispatch.call(op, _in_order(args, kwargs), {})
    x, weight, bias, *_, groups = _in_order(args, kwargs)
    if x.ndim != weight.ndim or x.ndim < 3 or x.shape[1] != weight.shape[1] * groups:
        return None
    if bias is not None and find_weight(weight) is not None and 1 in layout_of(weight).dims:
        return partial(_with_bias_after, op)
    space, count = [None] * (x.ndim - 2), 2 if bias is None else 3
    if groups == 1:
        inputs: Any = [["b", "in", *space], ["out", "in", *space], ["out"]][:count]
        addend = None if bias is None else 2
        rule = Rule(inputs, [["b", "out", *space]], addend=addend, product=True)
    else:
        inputs = [["b", "g", *space], ["g", None, *space], ["g"]][:count]
        local = partial(_some_groups, op)
        rule = Rule(inputs, inputs[:1], product=True, groups={"g": groups}, local=local)
    answer = with_compute_spec(op, rule, args, kwargs)
    split = layout_of(x).on(CP)
    if groups == 1 or x.ndim != 3 or split is None or split.dim == 0:
        return answer
    if isinstance(answer, Rule):
        recipe = OnShards(op, answer, tensor_arguments(args, kwargs), None, False)
        answer = lambda *args: recipe.record(args, {})  # noqa: E731
    return lambda x, *rest: _along_sequence_again(answer(x, *rest), x)


def _along_sequence_again(result: Tensor, x: Any) -> Tensor:
    """Cuts a depthwise convolution's result along the sequence, as its input `x` was.

    Models then divide the channels into queries, keys and values, so a cut by channels would leave
    ranks idle.
    """
    pg, split, length = x._meta.pg, x._meta.layout.on(CP), result.shape[2]
    if not _torch.statically_known_true(length >= pg.mesh.cp):
        return result
    cut = Cut.even(length, pg.mesh.cp)
    if split.dim == 2 and _torch.statically_known_true(length >= x.shape[2]):
        # A causal layer slices its padding off the end, and is then cut as its input was.
        cut = Cut.from_runs(cut.parts, [*split.cut.all_runs, (cut.parts - 1, length - x.shape[2])])
    return redistribute(result, layout_of(result).plus(Split(CP, 2, cut)), pg)


@rule_for(F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)
def _transposed(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 2 or (*args[6:], kwargs.get("groups", 1))[0] != 1:
        return None
    space, count = [None] * (args[1].ndim - 2), len(tensor_arguments(args, kwargs))
    inputs: Any = [["b", "in", *space], ["in", "out", *space], ["out"]][:count]
    rule = Rule(inputs, [["b", "out", *space]], addend=2 if count > 2 else None, product=True)
    fits = rule.fits([tensor.shape for tensor in tensor_arguments(args, kwargs)])
    return with_compute_spec(op, rule, args, kwargs) if fits else None
