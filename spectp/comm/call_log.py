"""Notices ranks that make different calls over NCCL, without making any host wait.

NCCL pairs collectives by their order alone. Different ones hang or, if their sizes happen to fit,
give wrong numbers. So each connection keeps a running checksum of its calls, which is compared:

* whenever its ranks exchange a message anyway: before a forward pass, an optimizer's step, a
  checkpoint or an export. This guarantees that nothing wrong is ever saved;
* by the watchdogs, once a rank has made no call for a second. This ends a hang.
"""

import hashlib
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spectp.errors import different_calls

CHECKSUM_BYTES = 8
_KEPT_CALLS = 4096  # more than a host can queue on a device that is stuck
_REPORTED_CALLS = 256

Entry = tuple[int, int, str]  # a call's number, the checksum up to it, and what it was


class Summary(NamedTuple):
    calls: int
    checksum: int
    is_partial: bool


class CallLog:
    """The calls that this rank has made to the other `ranks` on one connection."""

    def __init__(self, name: str, ranks: Sequence[int], rank: int) -> None:
        self.name, self.rank, self._place, self._size = name, rank, ranks.index(rank), len(ranks)
        self.neighbours = {ranks[self._place - 1], ranks[(self._place + 1) % len(ranks)]}
        self._entries = deque[tuple[int, int, object]]([(0, 0, "connecting")], _KEPT_CALLS)
        # A compiled graph may hold torch's own collectives, which are not logged. If only some
        # ranks run that graph, their logs have different lengths although nothing is wrong.
        self.is_partial = False

    @property
    def summary(self) -> Summary:
        return Summary(*self._entries[-1][:2], self.is_partial)

    def add(self, doing: object, code: bytes) -> None:
        calls, checksum, _ = self._entries[-1]
        self._entries.append((calls + 1, zlib.crc32(code, checksum), doing))

    def start_over(self, calls: int) -> None:
        self._entries = deque([(calls, 0, "connecting")], _KEPT_CALLS)

    def latest(self, count: int = _REPORTED_CALLS) -> list[Entry]:
        return [(n, checksum, str(doing)) for n, checksum, doing in list(self._entries)[-count:]]

    def residue(self) -> int:
        """A number whose sum over the connection's ranks is 0 if, and only if, their logs agree.

        With it, one message of fixed size checks any number of connections.
        """

        def hashed(place: int) -> int:
            text = f"{self.name} {self._entries[-1][:2]} {place % self._size}".encode()
            return int.from_bytes(hashlib.blake2b(text, digest_size=CHECKSUM_BYTES).digest(), "big")

        return hashed(self._place) - hashed(self._place + 1)

    def difference_from(self, rank: int, theirs: Sequence[Entry]) -> str | None:
        return first_difference({self.rank: self.latest(_KEPT_CALLS), rank: theirs})


def packed_residue(logs: Sequence[CallLog]) -> bytes:
    return (sum(log.residue() for log in logs) % 256**CHECKSUM_BYTES).to_bytes(
        CHECKSUM_BYTES, "big"
    )


def logs_agree(residues: Sequence[bytes]) -> bool:
    return not sum(int.from_bytes(one, "big") for one in residues) % 256**CHECKSUM_BYTES


def first_difference(entries: Mapping[int, Sequence[Entry]]) -> str | None:
    """The error for two ranks' entries, or None if those that both have are equal."""
    (first, ours), (second, theirs) = sorted(entries.items())
    by_number = {number: (checksum, doing) for number, checksum, doing in theirs}
    for number, checksum, doing in ours:
        other_checksum, other = by_number.get(number, (checksum, doing))
        if other_checksum != checksum:
            note = " (they parted ways at an earlier call)" * (other == doing)
            return different_calls({first: doing, second: other + note})
    return None
