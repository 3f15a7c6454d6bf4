"""Ops on tensors that are split along the data axis.

Plain tensors differ from one data rank to the next, and so may sizes and scalars taken from them.
So whenever the model uses such a tensor, or it meets a plain one, it is *borrowed*: replaced by a
lazy view that gathers on each read. Autograd saves the view, not the gathered data, which is what
frees a weight between forward and backward. Optimizers and their like work on the shards.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.collectives import Along, collective
from spectp.interruption import OpenCalls
from spectp.spec.cut import Cut
from spectp.spec.mesh import DP
from spectp.tensor.lazy_view import Source, lazy
from spectp.tensor.redistribute import shard_of, with_layout
from spectp.tensor.wrapper import Sharded, layout_of

forward = OpenCalls()  # the forward passes of ZeRO-3 models
# As under autocast, these compute in the lower dtype, whatever else they are given.
_PRODUCTS = frozenset(
    "linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm baddbmm einsum _grouped_mm "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu "
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell".split()
)


_IN_PRODUCT = ContextVar("in_product", default=False)


def is_zero_sharded(tensor: torch.Tensor) -> bool:
    return layout_of(tensor).zero_split is not None


def in_model() -> bool:
    """In a forward pass, or in the replay of one that activation checkpointing runs."""
    return bool(forward.frames and forward) or (_torch.in_backward() and torch.is_grad_enabled())


@contextmanager
def outside_model() -> Iterator[None]:
    """For what a hook or a signal handler may do in the middle of a pass, such as saving."""
    frames, forward.frames = forward.frames, []
    try:
        with torch.no_grad():
            yield
    finally:
        forward.frames = frames


def must_unshard(op: _torch.Op, tensors: list[Any], written: list[Any]) -> bool:
    if any(map(is_zero_sharded, written)):
        return in_model()
    if _torch.op_name(op).startswith("_foreach") and not in_model():
        return False  # their lists mix rows that never meet
    if in_model() or not all(map(is_zero_sharded, tensors)):
        return True
    keeps_shards = op is torch.ops.aten.detach.default or _torch.op_name(op).endswith("_like")
    tracked = torch.is_grad_enabled() and any(isinstance(t, nn.Parameter) for t in tensors)
    return tracked and not keeps_shards


class Unsharded(Source):
    def __init__(self, tensor: Sharded, dtype: torch.dtype) -> None:
        super().__init__(tensor)
        self.dtype, self.compute_dtype = dtype, getattr(tensor, "_compute_dtype", None)
        self._gatherer = getattr(tensor, "_gatherer", None)

    def read(self) -> torch.Tensor:
        if self._gatherer is not None and (whole := self._gatherer(self.dtype)) is not None:
            return whole
        meta = self.tensor._meta
        return with_layout(self.tensor, meta.layout.unsharded, meta.pg).to(self.dtype)

    def write(self, value: torch.Tensor) -> None:
        """Each data rank has its own `value`. An element takes the first that changes it."""
        meta, shard = self.tensor._meta, self.tensor._local
        pg, others, split = meta.pg, meta.layout.unsharded, meta.layout.zero_split
        assert split is not None
        cuts = Cut.even(pg.mesh.dp, pg.mesh.dp), others.local_cut(split, pg.mesh, pg.rank())
        along = Along(pg, DP, 0, cuts[0], split.dim + 1, cuts[1])
        values = collective("all_to_all", shard_of(value, others, pg).unsqueeze(0), along)
        before, after = shard.to(self.dtype), shard
        for theirs in reversed(values.unbind()):
            after = torch.where(theirs != before, theirs.to(shard.dtype), after)
        with _torch.tracking_versions():
            shard.copy_(after)


def unsharded_view(tensor: Sharded, dtype: torch.dtype | None = None) -> torch.Tensor:
    meta = tensor._meta
    meta = meta.replace(dtype=dtype or meta.dtype, layout=meta.layout.unsharded)
    return lazy(Unsharded(tensor, meta.dtype), (), meta)


def is_product_under_autocast(function: Any) -> bool:
    is_product = getattr(function, "__name__", "") in _PRODUCTS
    return is_product and _torch.any_autocast() and not _IN_PRODUCT.get()


def with_lazy_casts(product: Any, *args: Any) -> Any:
    """Autocast's copy of a weight never leaves the product, so it can be a view that casts."""
    (context := copy_context()).run(_IN_PRODUCT.set, True)
    return context.run(product, *args)


def lazily_cast(view: Any, options: dict[str, Any]) -> Any:
    """What `_to_copy` makes of a borrowed weight inside such a product; elsewhere, None."""
    source, meta, dtype = view._source, view._meta, options.get("dtype", False)
    is_cast = dtype and options.keys() <= {"dtype", "non_blocking"} and not meta.is_traced
    if not (is_cast and _IN_PRODUCT.get() and isinstance(source, Unsharded)):
        return None
    if meta.dtype != source.dtype:  # its chain reinterprets the bytes
        return None
    cast = copy.copy(source)
    cast.dtype = dtype
    return lazy(cast, view._chain, meta.replace(dtype=dtype))


def assign_in_model(tensor: Any, value: Any) -> bool:
    """`tensor.data = value` as a write, if a ZeRO-3 model does it to its own parameter."""
    if not (is_zero_sharded(tensor) and in_model() and getattr(value, "shape", 0) == tensor.shape):
        return False
    with torch.no_grad(), _torch.no_torch_function():
        unsharded_view(tensor, value.dtype).copy_(value)
    return True


class _Cast(torch.autograd.Function):
    """A ZeRO-3 parameter in another dtype, still not gathered. Autograd casts the gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Sharded, dtype: torch.dtype) -> torch.Tensor:
        return unsharded_view(parameter, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


def _compute_dtype(tensor: Any) -> torch.dtype | None:
    source = vars(tensor).get("_source")
    return getattr(source, "compute_dtype", None) or vars(tensor).get("_compute_dtype")


def in_compute_dtype(function: Any, tensors: list[Any]) -> list[Any]:
    """The operands of `function`, in a ZeRO-3 model that has a compute dtype.

    An op that is no product, and has wider state such as a batch norm's, gets weights as wide.
    """
    dtype = next(filter(None, map(_compute_dtype, tensors)), None)
    if dtype is None:
        return tensors
    floating = [t for t in tensors if t.dtype.is_floating_point and t.ndim]
    is_product = getattr(function, "__name__", "") in _PRODUCTS
    for tensor in () if is_product else floating:
        dtype = torch.promote_types(dtype, tensor.dtype)

    def cast(tensor: Any) -> Any:
        if vars(tensor).get("_compute_dtype"):
            return tensor if tensor._meta.dtype == tensor.dtype else _Cast.apply(tensor, dtype)
        return tensor.to(dtype) if is_product and any(tensor is t for t in floating) else tensor

    return list(map(cast, tensors))
