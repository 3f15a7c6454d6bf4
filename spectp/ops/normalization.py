"""Layer norm, weight norm and softmax. Over a split dim, only their statistics travel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.ops.patterns import all_but, broadcast_dims
from spectp.ops.reductions import reduces_a_split, widened
from spectp.spec.mesh import CP
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.dispatch import holds_its_value
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.shared_input import shared_input
from spectp.tensor.wrapper import Sharded, layout_of

aten = torch.ops.aten


@rule_for(aten._softmax, aten._log_softmax, aten._safe_softmax)
def _softmax(op: Any, x: Tensor, dim: int, *_: object) -> Any:
    if reduces_a_split(x, dim):
        return _torch.decomposition(op)
    return Rule([all_but(dim, x.ndim)], [all_but(dim, x.ndim)])


@rule_for(aten._softmax_backward_data, aten._log_softmax_backward_data)
def _softmax_backward(op: Any, grad: Tensor, output: Tensor, dim: int, _: Any) -> Any:
    dims = all_but(dim, grad.ndim)
    return _torch.decomposition(op) if reduces_a_split(output, dim) else Rule([dims] * 2, [dims])


@rule_for(_torch.weight_norm)
def _weight_norm(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """The normalised weight keeps the ComputeSpec of `v`."""

    def spelled_out(v: Any, g: Tensor, dim: int) -> Tensor:
        others = [other for other in range(v.ndim) if other != dim]
        g = shared_input(g, v._meta.pg)
        weight: Any = (widened(v) * (g / widened(v).norm(2, others, keepdim=True))).to(v.dtype)
        if isinstance(weight, Sharded):
            weight._meta = weight._meta.replace(compute=v._meta.compute)
        return weight

    if kwargs or len(args) != 3 or args[0].ndim < 2 or args[2] < -1:
        return None
    v, g, _ = args
    if isinstance(v, Sharded) or isinstance(g, Sharded):
        return spelled_out if layout_of(v).is_model_parallel else None
    # Only the planner gets here, with plain tensors.
    return Rule([range(v.ndim), broadcast_dims(g.shape, v.shape)], [range(v.ndim)])


def normalized_dims(x: Tensor, shape: Sequence[int]) -> list[int]:
    return list(range(x.ndim - len(shape), x.ndim))


@rule_for(F.layer_norm, F.rms_norm)
def _by_token(op: OpLike, input: Tensor, normalized_shape: Sequence[int], **kwargs: Any) -> Any:
    """Along the sequence, the fused kernels run on the shards in backward too."""
    dims, affine = normalized_dims(input, normalized_shape), tensor_arguments((), kwargs)
    is_usual = all(map(holds_its_value, affine)) and len(dims) <= input.ndim
    if not (layout_of(input).on(CP) and is_usual) or reduces_a_split(input, dims):
        return None
    rows = all_but(dims, input.ndim)
    return Rule([rows, *[[None] * tensor.ndim for tensor in affine]], [rows])


@rule_for(aten.native_layer_norm)
def _layer_norm(op: OpLike, x: Tensor, shape: Sequence[int], *rest: Any) -> Any:
    """Runs torch's kernel on the shards, unless the normalised dims are split."""

    def over_split(
        x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Any:
        dims, wide = normalized_dims(x, shape), widened(x)
        mean = wide.mean(dims, keepdim=True)
        centered = wide - mean
        rstd = (centered.square().mean(dims, keepdim=True) + eps).rsqrt()
        result = centered * rstd
        result = result if weight is None else result * weight
        result = result if bias is None else result + bias
        given = [tensor.dtype for tensor in (weight, bias, x) if tensor is not None]
        kept = given[0] if x.is_cpu else wide.dtype  # as each device's kernel keeps them
        return result.to(x.dtype).contiguous(), mean.to(kept), rstd.to(kept)

    affine = [list(tensor.shape) for tensor in rest if isinstance(tensor, Tensor)]
    fits = all(found == list(shape) for found in (list(x.shape[-len(shape) :]), *affine))
    if fits and reduces_a_split(x, normalized_dims(x, shape)):
        return over_split
    dims = all_but(normalized_dims(x, shape), x.ndim)
    return Rule([dims, *[[None] * len(shape)] * len(affine)], [dims] * 3)


def _layer_norm_gradients(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The gradients of the input, the weight and the bias, in ops that have rules."""
    dims, grad = normalized_dims(x, shape), widened(grad)
    unit = (widened(x) - mean) * rstd

    def over_batch(values: Tensor, like: Tensor | None, is_wanted: bool) -> Tensor | None:
        if like is None or not is_wanted:
            return None
        return (values.sum(list(range(dims[0]))) if dims[0] else values).to(like.dtype)

    grad_x = None
    if wanted[0]:
        scaled = grad if weight is None else grad * weight
        means = torch.stack([scaled, scaled * unit]).mean([d + 1 for d in dims], keepdim=True)
        grad_x = ((scaled - means[0] - unit * means[1]) * rstd).to(x.dtype)
    return grad_x, over_batch(grad * unit, weight, wanted[1]), over_batch(grad, bias, wanted[2])


@rule_for(aten.native_layer_norm_backward)
def _layer_norm_backward(op: OpLike, grad: Tensor, x: Tensor, *_: object) -> Any:
    # The fused kernel is decomposed, because its weight gradients are partial sums and its input
    # gradient is not.
    return _layer_norm_gradients if isinstance(x, Sharded) else None
