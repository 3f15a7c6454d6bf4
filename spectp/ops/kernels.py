"""Picks the kernel for a product of shards, among those that torch ships.

On AMD processors, torch's default for float32 (MKL) takes a slow path. There, oneDNN multiplies
matrices about twice as fast, and the kernels behind `embedding_bag` multiply a single row, as in
decoding, at the speed of memory. `torch.backends.mkldnn.enabled = False` turns all this off.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.tensor import large_results

Linear = Callable[..., Tensor]  # takes what F.linear takes

_LEAST_ELEMENTS = 1 << 16  # in a smaller matrix, the set-up costs more than the kernel saves


@cache
def _default_is_slow() -> bool:
    description = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and description.exists()
        and "AuthenticAMD" in description.read_text()
    )


@lru_cache(maxsize=64)
def _one_bag(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """A bag that holds every row of a table: its indices, its offset, and each row's bag."""
    with torch.inference_mode(False):
        zeros = torch.zeros(rows, dtype=torch.int64, device="cpu")
        return torch.arange(rows, device="cpu"), zeros[:1], zeros


def _dot_with_rows(shape: tuple[int, ...]) -> Linear:
    indices, offset, bags = _one_bag(shape[-1])

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = _torch.dot_with_rows(x.view(1, -1), weight, indices, offset, bags, 0)
        return (result if bias is None else result.add_(bias)).resize_(shape)

    return linear


def _sum_of_rows(shape: tuple[int, ...], rows: int) -> Linear:
    indices, offset, _ = _one_bag(rows)

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        result = torch.embedding_bag(weight.t(), indices, offset, False, 0, False, x.view(-1))[0]
        return (result if bias is None else result.add_(bias)).resize_(shape)

    return linear


def faster_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Linear | None:
    """A kernel that beats `F.linear` on operands with these shapes and strides, if there is one."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not (
        weight.numel() >= _LEAST_ELEMENTS
        and _default_is_slow()
        and all(t.is_cpu and t.dtype == torch.float32 and t.numel() for t in operands)
        and x.shape[-1:] == weight.shape[1:]
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    ):
        return None
    if x.numel() != x.shape[-1] or not x.is_contiguous():
        return _torch.onednn_linear
    shape = (*x.shape[:-1], len(weight))
    return _dot_with_rows(shape) if weight.is_contiguous() else _sum_of_rows(shape, x.numel())


def large_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's default kernel, writing to the memory for large results."""
    width = len(weight)
    result = large_results.empty((*x.shape[:-1], width), x.dtype)
    rows, table = x.flatten(0, -2), result.flatten(0, -2)
    # MKL loses a quarter of its speed on wide results of odd widths, as uneven shards have.
    step = 1024 if width % 16 else width
    for start in range(0, width, step):
        part = slice(start, start + step)
        if bias is None:
            torch.mm(rows, weight[part].t(), out=table[:, part])
        else:
            torch.addmm(bias[part], rows, weight[part].t(), out=table[:, part])
    return result


def _for_matrices(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Linear | None:
    applies = a.ndim == b.ndim == 2 and _torch.onednn_enabled()
    return faster_linear(a, b.t(), bias) if applies else None


def mm(a: Tensor, b: Tensor) -> Tensor:
    linear = _for_matrices(a, b)
    return torch.mm(a, b) if linear is None else linear(a, b.t())


def gradient_mm(a: Tensor, b: Tensor) -> Tensor:
    linear = _for_matrices(a, b)
    if linear is None:
        return torch.mm(a, b, out=large_results.out_for((len(a), b.shape[1]), a))
    return linear(a, b.t())


def addmm(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    linear = None if scales else _for_matrices(a, b, bias)
    return torch.addmm(bias, a, b, **scales) if linear is None else linear(a, b.t(), bias)
