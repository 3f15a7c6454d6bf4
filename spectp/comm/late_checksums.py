"""Checksums of tensors that are on a GPU. Reading one at once would make the host wait."""

import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spectp import devices
from spectp.comm.pieces import packed
from spectp.comm.raw_memory import memory_of
from spectp.comm.transport import as_bytes

_ODD = 0x1E35A7BD  # any odd factor keeps a difference in one word from vanishing


def device_checksum(tensors: Sequence[Tensor]) -> Tensor:
    pieces = [as_bytes(packed(tensor.detach())) for tensor in tensors]
    padding = pieces[0].new_zeros(-sum(map(len, pieces)) % 4)
    words = torch.cat([*pieces, padding]).view(torch.int32)
    factors = torch.arange(1, 2 * len(words) + 1, 2, dtype=torch.int64, device=words.device)
    # The shift keeps pairs of sign changes from cancelling.
    words = words.mul_(_ODD).bitwise_xor_(words >> 15)
    return words.mul_(factors.int()).sum(dtype=torch.int32)


class LateValues:
    """Small tensors on their way from the device to the host."""

    def __init__(self) -> None:
        self._travelling: deque[tuple[Tensor, Any]] = deque()

    def add(self, value: Tensor) -> None:
        self._travelling.append((value.to("cpu", non_blocking=True), devices.event()))

    def arrived(self) -> Iterator[Tensor]:
        """Yields each one once, in order, without waiting for the rest."""
        while self._travelling and self._travelling[0][1].query():
            yield self._travelling.popleft()[0]

    def wait(self) -> None:
        for _, event in self._travelling:
            event.synchronize()


class LateChecksums:
    """Running totals of the checksums that have reached the host."""

    def __init__(self) -> None:
        self._values, self._totals = LateValues(), {0: 0}  # by the number of checksums in them

    def add(self, tensors: Sequence[Tensor]) -> None:
        self._values.add(device_checksum(tensors))

    def count(self, waits: bool = False) -> int:
        """How many have arrived. That depends on the moment, and so may differ between ranks."""
        if waits:
            self._values.wait()
        count = max(self._totals)
        for value in self._values.arrived():
            self._totals[count + 1] = zlib.crc32(memory_of(value), self._totals[count])
            count += 1
        return count

    def total(self, count: int | None = None) -> int:
        """The total of the first `count` checksums, by default as many as `settle` was given."""
        return self._totals[min(self._totals) if count is None else count]

    def settle(self, count: int) -> None:
        """Notes that all ranks have `count` checksums, and drops the earlier totals."""
        self._totals = {number: one for number, one in self._totals.items() if number >= count}
