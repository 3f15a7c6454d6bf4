"""A tensor's bytes, and the C library's calls on memory and files."""

import ctypes
import zlib
from functools import cache

import torch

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


def checksum(tensor: torch.Tensor, start: int = 0) -> int:
    return zlib.crc32(memory_of(packed(tensor.detach().cpu())), start)
