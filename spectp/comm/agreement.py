"""Keeps ranks in step: one rank's error becomes everyone's, and those that differ are named."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from spectp.comm.axis import Axis
from spectp.errors import RankError, listed_ranks

_serials = count()


@contextmanager
def propagate_errors(axis: Axis, purpose: str, kind: type[Exception]) -> Iterator[None]:
    """If the body, which must not communicate, raises on one rank, the others raise `kind`."""
    try:
        yield
    except RankError:
        raise
    except Exception as error:
        axis.exchange_bytes(purpose, (str(error) or repr(error)).encode(errors="backslashreplace"))
        raise
    for rank, message in zip(axis.ranks, axis.exchange_bytes(purpose, b""), strict=True):
        if message:
            raise kind(f"{message.decode()} (on rank {rank})")


def new_serial(axis: Axis) -> int:
    """A number that is the same on all ranks, and tells one model's collectives from another's."""
    return int.from_bytes(axis.exchange("a new model", next(_serials).to_bytes(4, "big"))[0], "big")


def serial_of_copy(serial: int, number: int) -> int:
    """The serial of a model's `number`-th deep copy. All ranks find it without communication."""
    return zlib.crc32(number.to_bytes(4, "big"), serial)


def mismatched_ranks(axis: Axis, values: Sequence[object]) -> str:
    """The ranks whose value is not the first rank's, in words; empty if all agree."""
    pairs = zip(axis.ranks, values, strict=True)
    return listed_ranks([rank for rank, value in pairs if value != values[0]])
