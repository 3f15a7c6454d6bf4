"""The memory that holds a copy of the state while a background save writes it.

Faulting fresh pages in takes longer than the copy itself. So one block is kept between saves, but
marked as free: the system takes it back if it needs to, and otherwise the next save finds it ready.
"""

import mmap
from contextlib import suppress

import torch

_ALIGNMENT = 64
_blocks: list[mmap.mmap] = []  # at most one


def _advise(advice: str) -> None:
    with suppress(OSError, AttributeError):  # only some systems take each
        _blocks[0].madvise(getattr(mmap, advice))


def copy_in(shards: list[dict[str, torch.Tensor]]) -> None:
    """Replaces every tensor by a copy, which is good until `release`."""
    sizes = [-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for shard in shards for t in shard.values()]
    if not _blocks or len(_blocks[0]) < sum(sizes):
        _blocks[:] = [mmap.mmap(-1, sum(sizes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)]
        _advise("MADV_HUGEPAGE")
    places = iter(torch.frombuffer(_blocks[0], dtype=torch.uint8, count=sum(sizes)).split(sizes))
    for shard in shards:
        for key, tensor in shard.items():
            place = next(places)[: tensor.nbytes].view(tensor.dtype)
            shard[key] = place.view(tensor.shape).copy_(tensor)


def release() -> None:
    _advise("MADV_FREE")
