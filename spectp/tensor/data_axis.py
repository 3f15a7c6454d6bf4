"""Ops on tensors that are split along the data axis.

Plain tensors differ from one data rank to the next, and so may sizes and scalars taken from them.
So whenever the model uses such a tensor, or it meets a plain one, it is *borrowed*: replaced by a
lazy view that gathers on each read. Autograd saves the view, not the gathered data, which is what
frees a weight between forward and backward. Optimizers and their like work on the shards.
"""

import threading
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.spec.mesh import DP
from spectp.tensor.lazy_view import Source, lazy
from spectp.tensor.redistribute import gathered, relaid
from spectp.tensor.wrapper import Sharded, layout_of


class _Forward(threading.local):
    depth = 0


forward = _Forward()  # how many forward passes of ZeRO-3 models this thread is in


def is_data_split(tensor: torch.Tensor) -> bool:
    return layout_of(tensor).on(DP) is not None


def in_model() -> bool:
    """In a forward pass, or in the replay of one that activation checkpointing runs."""
    return forward.depth > 0 or (_torch.graph_task() != -1 and torch.is_grad_enabled())


def must_borrow(op: _torch.Op, tensors: list[Any], written: list[Any]) -> bool:
    if any(map(is_data_split, written)):
        return False
    if _torch.op_name(op).startswith("_foreach") and not in_model():
        return False  # their lists mix rows that never meet
    if in_model() or not all(map(is_data_split, tensors)):
        return True
    keeps_shards = op is torch.ops.aten.detach.default or _torch.op_name(op).endswith("_like")
    tracked = torch.is_grad_enabled() and any(isinstance(t, nn.Parameter) for t in tensors)
    return tracked and not keeps_shards


class Borrowed(Source):
    def __init__(self, tensor: Sharded, dtype: torch.dtype) -> None:
        super().__init__(tensor)
        self._gatherer, self.dtype = getattr(tensor, "_gatherer", None), dtype
        self._own_copy: torch.Tensor | None = None  # a cast that was written to

    def read(self) -> torch.Tensor:
        if self._own_copy is not None:
            return self._own_copy
        if self._gatherer is not None:
            return self._gatherer(self.dtype)
        meta = self.tensor._meta
        return relaid(self.tensor, meta.layout.without(DP), meta.pg).to(self.dtype)

    def write(self, value: torch.Tensor) -> None:
        if self.dtype == self.tensor._meta.dtype:
            super().write(value)
        else:
            self._own_copy = gathered(value)


def borrow(tensor: Sharded, dtype: torch.dtype | None = None) -> torch.Tensor:
    meta = tensor._meta
    meta = meta.replace(dtype=dtype or meta.dtype, layout=meta.layout.without(DP))
    return lazy(Borrowed(tensor, meta.dtype), (), meta)


class _Cast(torch.autograd.Function):
    """A ZeRO-3 parameter in its compute dtype, still not gathered. Autograd casts the gradient."""

    @staticmethod
    def forward(ctx: Any, parameter: Sharded) -> torch.Tensor:
        return borrow(parameter, parameter.dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return grad


def in_compute_dtype(tensor: torch.Tensor) -> torch.Tensor:
    lowered = isinstance(tensor, Sharded) and tensor.dtype != tensor._meta.dtype
    return _Cast.apply(tensor) if lowered else tensor
