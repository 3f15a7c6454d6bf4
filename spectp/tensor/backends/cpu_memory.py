"""Memory for large shards on the CPU.

The C library maps each large block afresh, so writing to it faults once for every 4 KiB, which can
take longer than the op itself. These blocks ask for huge pages, and the last few are used again.
Their storage cannot be resized, so they are not for the plain results of a forward pass.
"""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from spectp import _torch

_LEAST_BYTES = 16 << 20  # the C library mostly reuses smaller blocks by itself
_MOST_KEPT_BYTES = 128 << 20
_idle: deque[mmap.mmap] = deque(maxlen=3)  # two operands and their result


def is_large(shape: Sequence[int], like: Tensor) -> bool:
    """Whether a result of this shape, with `like`'s dtype and device, would gain from `empty`."""
    if not like.is_cpu or _torch.is_traced(like):  # a compiled graph plans its own memory
        return False
    return math.prod(shape) * like.itemsize >= _LEAST_BYTES


def huge_block(nbytes: int) -> mmap.mmap:
    block = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _block(nbytes: int) -> mmap.mmap:
    with suppress(IndexError):
        while True:  # idle blocks that do not fit go back to the system
            if nbytes <= len(block := _idle.pop()) <= 2 * nbytes:
                return block
    # glibc keeps up to twice the largest block (under 32 MiB) that it has seen freed. Had it seen
    # none of ours, it would hand smaller ones back at once, and they would fault instead.
    torch.empty(min(nbytes, 31 << 20), dtype=torch.uint8, device="cpu")
    return huge_block(nbytes)


def empty(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] = ()) -> Tensor:
    """An uninitialised tensor. The strides must leave no gaps."""
    nbytes = math.prod(shape) * dtype.itemsize
    strides = strides or [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    try:
        block = _block(nbytes)
    except OSError:  # torch raises its own out-of-memory error.
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    memory = memoryview(block)[:nbytes]  # lives as long as the storage does
    if len(block) <= _MOST_KEPT_BYTES:
        weakref.finalize(memory, _idle.append, block).atexit = False
    return torch.frombuffer(memory, dtype=dtype).as_strided_(shape, strides)


def out_for(shape: Sequence[int], like: Tensor) -> Tensor | None:
    """The `out=` argument for a result, or None to leave its memory to torch."""
    # Neither autograd nor autocast handles that argument.
    if not is_large(shape, like) or torch.is_grad_enabled() or _torch.any_autocast():
        return None
    return empty(shape, like.dtype)


def pointwise_kernel(op: _torch.Op) -> Callable[..., Tensor] | None:
    """`op`, writing to large-result memory. The first call shows the result's shape and dtype."""
    variant = _torch.out_overload(op) if torch.Tag.pointwise in op.tags else None
    if variant is None:
        return None
    description: list[Any] = []

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        if description:
            return variant(*args, **kwargs, out=empty(*description))
        result: Tensor = op(*args, **kwargs)
        dtypes = {one.dtype for one in args if isinstance(one, Tensor)}
        if result.is_floating_point() and result.dtype in dtypes:  # and so not the default dtype
            description[:] = result.shape, result.dtype, result.stride()
        return result

    return kernel
