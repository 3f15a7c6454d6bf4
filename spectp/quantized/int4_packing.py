"""Converts int4 codes that torch has packed for one processor into those for this one.

torch stores each block of rows column by column, two codes to a byte. With AVX2 and AVX-512, a byte
holds one row from each half of a full block. Otherwise it holds two neighbouring rows.
"""

import re
from functools import cache

import torch
from torch import Tensor

from spectp import _torch

_HALVED_BLOCKS = {"AVX512": 64, "AVX2": 32}
_PAIRED_BLOCKS = 16, 32, 64, 128


def _unpacked(packed: Tensor, block: int, is_halved: bool) -> Tensor:
    rows = []
    for part in packed.split(block):
        columns = part.reshape(-1, len(part) // 2)
        dim = 1 if is_halved and len(part) == block else 2
        rows.append(torch.stack([columns & 15, columns >> 4], dim).flatten(1).t())
    return torch.cat(rows).int().contiguous()


@cache
def _native_block() -> int:
    """Found by trying, since the capability's name does not tell ARM's vectors from x86's."""
    with _torch.no_dispatch_modes():
        shape, generator = (max(_PAIRED_BLOCKS), 2), torch.Generator().manual_seed(0)
        codes = torch.randint(16, shape, generator=generator, dtype=torch.int32, device="cpu")
        packed = _torch.pack_int4(codes)
        return next(n for n in _PAIRED_BLOCKS if torch.equal(_unpacked(packed, n, False), codes))


def native() -> str:
    """The name of this processor's packing."""
    name = torch.backends.cpu.get_cpu_capability()
    return name if name in _HALVED_BLOCKS else f"{name} in blocks of {_native_block()} rows"


def repacked(packed: Tensor, packing: str) -> Tensor:
    """`packing` is what `native` returned where the codes were packed."""
    if packing == torch.backends.cpu.get_cpu_capability():
        return packed
    # Checkpoints of format 2 may name only the capability. 32 rows is torch's usual block.
    stated = re.search(r"blocks of (\d+) rows", packing)
    block = int(stated[1]) if stated else _HALVED_BLOCKS.get(packing, 32)
    return _torch.pack_int4(_unpacked(packed, block, packing in _HALVED_BLOCKS))
