"""The two products of 1D parallelism, as one call on the shards and one node in the graph.

A weight split by *columns* takes a plain input and gives a split result; one split by *rows* takes
an input that is split to match and gives a sum. `products` handles these and all other cases
through the ATen level, where one layer costs a dozen trips through the dispatcher.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from spectp import _torch
from spectp.ops import kernels
from spectp.ops.weighted import find_weight
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import TP
from spectp.spec.specs import ComputePattern, ComputeSpec
from spectp.tensor import large_results
from spectp.tensor.aliases import note_use_with_gradients
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.boundaries import enter, full_tensor, local_tensor
from spectp.tensor.classes import ShardedTensor, wrap
from spectp.tensor.meta import Meta, dense_strides, describe
from spectp.tensor.redistribute import layout_of, shard_of
from spectp.tensor.shortcuts import PLANNERS, Shortcut

_PLAIN_1D = ComputeSpec(ComputePattern.TP1D)


class _Product:
    """`x @ weight.T + bias`, or without the `.T`, for operands like those it was made from."""

    def __init__(
        self, x: Tensor, weight: Any, bias: Tensor | None, transposed: bool, result: Layout
    ) -> None:
        meta = weight._meta

        def dense(shape: tuple[int, ...], layout: Layout) -> Meta:
            return describe(
                meta.pg, shape, dense_strides(shape), meta.dtype, meta.device, layout, None
            )

        self._transposed, self._is_summed = transposed, not result
        self._result = dense((*x.shape[:-1], weight.shape[not transposed]), result)
        self._x_grad = dense(x.shape, layout_of(x) or Layout(partial=frozenset({TP})))
        self._weight_grad = dense(weight.shape, meta.layout)
        self._bias_grad = dense(self._result.shape[-1:], WHOLE if bias is None else layout_of(bias))

        axis = meta.pg.axis(TP)
        self._adds_bias = not self._is_summed or axis.rank == meta.layout.splits[0].cut.fullest
        added = local_tensor(bias) if bias is not None and self._adds_bias else None
        matrix = weight._local if transposed else weight._local.t()
        is_large = not self._is_summed and large_results.is_large(self._result.local_shape, matrix)
        self._default: kernels.Linear = kernels.large_linear if is_large else F.linear
        self._kernel = kernels.faster_linear(local_tensor(x), matrix, added) or self._default
        self._sum = axis.summer(self._result.shape, matrix)

    def __call__(self, shards: list[Any], named: Kwargs, args: Args) -> Tensor:
        if not self._transposed:  # addmm's bias comes first
            shards, args = [shards[1], shards[2].t(), shards[0]], (*args[1:], args[0])
        if not is_grad_enabled():
            return self.forward(shards, without_gradients=True)
        operands: Any = (*args, None)
        x, weight, bias = operands[:3]
        with _torch.no_torch_function():
            for tensor in (x, weight):
                if type(tensor) is ShardedTensor and not _torch.raw_requires_grad(tensor):
                    note_use_with_gradients(tensor)
            x = x if self._is_summed else enter(x, self._result.pg)
            return _Node.apply(self, shards, x, weight, bias)

    def forward(self, shards: list[Any], without_gradients: bool) -> Tensor:
        kernel = self._kernel if _torch.onednn_enabled() else self._default
        local = kernel(*shards) if self._adds_bias else kernel(shards[0], shards[1])
        if self._is_summed:
            # The kernel may return a view, and a Function's views cannot be written to.
            return self._sum(local if without_gradients else local.detach())
        result = wrap(local, self._result)
        result._made_without_gradients = without_gradients
        return result

    def backward(self, grad: Tensor, x: Any, weight: Any, wanted: Sequence[bool]) -> list[Any]:
        pg = self._result.pg
        if is_grad_enabled() or _torch.is_batched(grad):  # these must see the whole tensors
            with _torch.no_torch_function():
                *others, of_bias = self._gradients(torch.mm, grad, x, weight, wanted)
            is_plain = of_bias is not None and self._is_summed
            return [*others, full_tensor(of_bias) if is_plain else of_bias]
        # A hook on saved tensors may have changed their layouts.
        x = None if x is None else shard_of(x, self._x_grad.layout.summed, pg)
        weight = None if weight is None else shard_of(weight, self._weight_grad.layout, pg)
        grad = shard_of(grad, self._result.layout, pg)
        shards = self._gradients(kernels.gradient_mm, grad, x, weight, wanted)
        metas = (self._x_grad, self._weight_grad, self._bias_grad)
        return [
            wrap(shard, meta) if shard is not None and meta.layout else shard
            for shard, meta in zip(shards, metas, strict=True)
        ]

    def _gradients(
        self, mm: Any, grad: Tensor, x: Any, weight: Any, wanted: Sequence[bool]
    ) -> tuple[Any, Any, Any]:
        rows = grad.reshape(-1, grad.shape[-1])
        of_x = of_weight = None
        if wanted[0]:
            of_x = mm(rows, weight if self._transposed else weight.t()).view(*grad.shape[:-1], -1)
        if wanted[1]:
            x = x.reshape(-1, x.shape[-1])
            of_weight = mm(rows.t(), x) if self._transposed else mm(x.t(), rows)
        return of_x, of_weight, rows.sum(0) if wanted[2] else None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: _Product, shards: list[Any], x: Tensor, weight: Tensor, bias: Any
    ) -> Tensor:
        ctx.product, wanted = product, ctx.needs_input_grad
        ctx.save_for_backward(x if wanted[3] else None, weight if wanted[2] else None)
        return product.forward(shards, without_gradients=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return None, None, *ctx.product.backward(grad, x, weight, ctx.needs_input_grad[2:])


def _plan(x: Any, weight: Any, bias: Any, transposed: bool) -> Shortcut | None:
    if find_weight(weight) is None or weight._meta.compute != _PLAIN_1D or weight.ndim != 2:
        return None
    meta, inner = weight._meta, int(transposed)
    split = meta.layout.on(TP)
    operands = [tensor for tensor in (x, bias) if tensor is not None]
    if (
        split is None
        or 0 in split.cut.sizes
        or not meta.dtype.is_floating_point
        or any(t.dtype != meta.dtype or t.layout != torch.strided for t in operands)
        or any(t._meta.pg.mesh != meta.pg.mesh for t in operands if layout_of(t))
        or not (x.ndim >= 2 and x.numel() and x.shape[-1] == weight.shape[inner])
        or (bias is not None and bias.shape != (weight.shape[1 - inner],))
    ):
        return None
    features, vector = (Layout.of([split._replace(dim=dim)]) for dim in (x.ndim - 1, 0))
    taken, added, given = (
        (features, WHOLE, WHOLE) if split.dim == inner else (WHOLE, vector, features)
    )
    if layout_of(x) != taken or (bias is not None and layout_of(bias) != added):
        return None
    return _Product(x, weight, bias, transposed, given)


def _plan_linear(x: Any, weight: Any, bias: Any = None) -> Shortcut | None:
    return _plan(x, weight, bias, transposed=True)


def _plan_addmm(*args: Any) -> Shortcut | None:
    if len(args) != 3 or args[1].ndim != 2:
        return None
    return _plan(args[1], args[2], args[0], transposed=False)


PLANNERS.update({F.linear: _plan_linear, torch.addmm: _plan_addmm})
