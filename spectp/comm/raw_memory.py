"""A tensor's bytes, and the C library's calls on memory and files."""

import ctypes
import zlib
from functools import cache

import torch

from spectp import _torch
from spectp.comm.pieces import packed


@cache
def libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, not copied. The view keeps the tensor alive."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["tensor"] = tensor
    return memoryview(array).cast("B")


def is_host_readable(tensor: torch.Tensor) -> bool:
    """Whether the host can read `tensor` without waiting for a device, and it is not fake."""
    return tensor.is_cpu and not _torch.is_traced(tensor)


def has_changed(tensor: torch.Tensor, seen: torch.Tensor | None) -> bool:
    """Finds the writes that bump no version: through `.data`, numpy or a fused kernel."""
    if seen is None or not is_host_readable(tensor) or not tensor.numel():
        return False
    with _torch.no_dispatch_modes():
        now, then = packed(tensor.to(seen.dtype)), packed(seen)
    addresses = (ctypes.c_void_p(one.data_ptr()) for one in (now, then))
    return now.shape != then.shape or libc().memcmp(*addresses, ctypes.c_size_t(now.nbytes)) != 0


def checksum(tensor: torch.Tensor, start: int = 0) -> int:
    return zlib.crc32(memory_of(packed(tensor.detach().cpu())), start)
