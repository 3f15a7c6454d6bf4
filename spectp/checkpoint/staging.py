"""The memory that holds a copy of the state while a background save writes it.

Faulting fresh pages in takes longer than the copy itself. So one block is kept between saves, but
marked as free: the system takes it back if it needs to, and otherwise the next save finds it ready.
"""

import mmap
from contextlib import suppress

import torch

from spectp.tensor.backends.cpu_memory import huge_block

_ALIGNMENT = 64
_idle: list[mmap.mmap] = []  # at most one. A save takes it out, so no other can write to it


def copy_in(tensors: dict[str, torch.Tensor]) -> mmap.mmap:
    """Replaces every tensor by a copy, which is good until the result is released."""
    sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
    block = _idle.pop() if _idle else None
    if block is None or len(block) < sum(sizes):
        block = huge_block(sum(sizes) or 1)
    places = torch.frombuffer(block, dtype=torch.uint8)[: sum(sizes)].split(sizes)
    for (key, tensor), place in zip(tensors.items(), places, strict=False):
        tensors[key] = place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return block


def release(block: mmap.mmap) -> None:
    with suppress(OSError, AttributeError):  # only some systems can
        block.madvise(mmap.MADV_FREE)
    _idle[:] = [block]
