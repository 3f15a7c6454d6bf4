"""Keeps weights' shards on huge pages.

Decoding reads every weight once a token. On 4 KiB pages that waits for address translation, in a
virtual machine most of all. Few shards fill whole huge pages, so they lie side by side in larger
blocks. Each has a storage of its own, and gives its pages back when it goes.
"""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor

from spectp import _torch
from spectp.tensor.backends.cpu_memory import huge_block

_LEAST_BYTES, _BLOCK_BYTES = 1 << 16, 1 << 28
_open: list[tuple[mmap.mmap, int]] = []  # the block that is being filled, and how far


def _give_back(block: mmap.mmap, start: int, length: int) -> None:
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_DONTNEED, start, length)


def on_huge_pages(shard: Tensor) -> Tensor:
    """A copy of `shard`; or `shard`, if that would gain nothing."""
    is_dense = shard.is_cpu and type(shard) is Tensor and _torch.is_dense(shard)
    if not is_dense or shard.nbytes < _LEAST_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return shard
    length = -(-shard.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    if not _open or _open[0][1] + length > len(_open[0][0]):
        try:
            _open[:] = [(huge_block(max(length, _BLOCK_BYTES)), 0)]
        except OSError:  # a limit on address space
            return shard
    ((block, start),) = _open
    _open[0] = block, start + length
    memory = memoryview(block)[start : start + shard.nbytes]  # lives as long as the storage does
    weakref.finalize(memory, _give_back, block, start, length).atexit = False
    flat = torch.frombuffer(memory, dtype=shard.dtype)
    return flat.as_strided_(shard.shape, shard.stride()).copy_(shard)
