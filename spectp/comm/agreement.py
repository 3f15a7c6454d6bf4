"""Keeps ranks in step: one rank's error becomes everyone's, and equal bytes can be told cheaply."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from spectp.comm.axis import Axis
from spectp.comm.pieces import packed
from spectp.errors import RankError


@contextmanager
def failing_together(axis: Axis, purpose: str, kind: type[Exception]) -> Iterator[None]:
    """If the body, which must not communicate, raises on one rank, the others raise `kind`."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        axis.exchange_json(purpose, str(error) or repr(error))
        raise
    for rank, message in zip(axis.ranks, axis.exchange_json(purpose, None), strict=True):
        if message is not None:
            raise kind(f"{message} (on rank {rank})")


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, not copied. The view keeps the tensor alive."""
    if not tensor.nbytes:
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    vars(array)["tensor"] = tensor
    return memoryview(array).cast("B")


def checksum(tensor: torch.Tensor, start: int = 0) -> int:
    return zlib.crc32(memory_of(packed(tensor.detach().cpu())), start)


def dissenters(axis: Axis, values: list[object] | list[bytes]) -> str:
    """The ranks whose value is not the first rank's, in words; empty if all agree."""
    pairs = zip(axis.ranks, values, strict=True)
    return ", ".join(f"rank {rank}" for rank, value in pairs if value != values[0])
