"""Picks the kernel for a product of shards.

On AMD processors, torch's default for float32 (MKL) takes a slow path, and its other built-in
library (oneDNN) is about twice as fast. `torch.backends.mkldnn.enabled = False` turns this off.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from spectp import _torch

_LEAST_ELEMENTS = 1 << 16  # in a smaller matrix, oneDNN's set-up costs more than it saves


@cache
def _onednn_is_faster() -> bool:
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return available and "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(weight: Tensor) -> bool:
    return (
        weight.numel() >= _LEAST_ELEMENTS
        and weight.dtype == torch.float32
        and weight.is_cpu
        and _onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
    )


def _multiply(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not _suits_onednn(b):
        return None
    fits = a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0] and a.dtype == b.dtype and a.is_cpu
    if not (fits and (b.is_contiguous() or b.t().is_contiguous()) and len(a)):
        return None
    return _torch.onednn_linear(a, b.t(), bias)


def mm(a: Tensor, b: Tensor) -> Tensor:
    result = _multiply(a, b)
    return torch.mm(a, b) if result is None else result


def addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    is_bias = not scales and bias.shape == b.shape[1:] and bias.dtype == b.dtype
    result = _multiply(a, b, bias.contiguous()) if is_bias else None
    return torch.addmm(bias, a, b, **scales) if result is None else result


def for_weight(function: Any, weight: Tensor) -> Callable[..., Tensor]:
    """`F.linear` or `torch.addmm`, with the kernel that `mm` picks for this weight's shard."""
    if not _suits_onednn(weight) or not weight.is_contiguous():
        return function
    return addmm if function is torch.addmm else _torch.onednn_linear
