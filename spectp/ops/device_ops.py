"""Ops that only reach a GPU: streams, cuDNN's recurrent layers and the fused RMS norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.ops.normalization import normalized_dims
from spectp.ops.patterns import all_but
from spectp.ops.reductions import reduces_a_split, widened
from spectp.tensor.arguments import OpLike, map_tensors, tensor_arguments
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.wrapper import Sharded, stored

aten = torch.ops.aten


@rule_for(Tensor.record_stream, aten.record_stream.default)
def _record_stream(op: OpLike, tensor: Tensor, *_: object) -> Any:
    return lambda tensor, stream: stored(tensor).record_stream(stream)


@rule_for(_torch.flatten_rnn_weights)
def _flatten_weights(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    """Shards cannot be moved into one block. cuDNN then copies the weights on each call."""
    is_split = any(isinstance(tensor, Sharded) for tensor in tensor_arguments(args, kwargs))
    return (lambda *_, **__: None) if is_split else None


@rule_for(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
def _recurrent(op: OpLike, input: Tensor, *_: object, **__: object) -> Any:
    """cuDNN's wrapper looks at the weights' memory before any op is dispatched."""

    def on_whole_tensors(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(full_tensor, args, kwargs)
        return op(*args, **kwargs)

    return None if input.is_cpu else on_whole_tensors


@rule_for(aten._fused_rms_norm.default)
def _rms_norm(op: OpLike, x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: Any) -> Any:
    dims = normalized_dims(x, shape)

    def over_split(
        x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None
    ) -> Any:
        wide = widened(x)
        eps = torch.finfo(wide.dtype).eps if eps is None else eps
        rstd = (wide.square().mean(dims, keepdim=True) + eps).rsqrt()
        result = wide * rstd if weight is None else wide * rstd * weight
        return result.to(x.dtype).contiguous(), rstd

    if reduces_a_split(x, dims):
        return over_split
    rows = all_but(dims, x.ndim)
    return Rule([rows, *[[None] * len(shape)] * (weight is not None)], [rows] * 2)


def _rms_norm_gradients(
    grad: Tensor, x: Tensor, shape: Sequence[int], rstd: Tensor, weight: Tensor | None, wanted: Any
) -> tuple[Tensor | None, Tensor | None]:
    dims, grad, unit = normalized_dims(x, shape), widened(grad), widened(x) * rstd
    of_x = of_weight = None
    if wanted[0]:
        scaled = grad if weight is None else grad * weight
        of_x = ((scaled - unit * (scaled * unit).mean(dims, keepdim=True)) * rstd).to(x.dtype)
    if wanted[1] and weight is not None:
        of_weight = (grad * unit).sum([*range(dims[0])]) if dims[0] else grad * unit
        of_weight = of_weight.to(weight.dtype)
    return of_x, of_weight


@rule_for(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(op: OpLike, grad: Tensor, x: Tensor, *_: object) -> Any:
    return _rms_norm_gradients if isinstance(x, Sharded) else None
