"""A log of the collectives that this rank takes part in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class CollectiveRecord(NamedTuple):
    kind: str
    nbytes: int  # what this rank receives
    axis: str


open_logs: list[list[CollectiveRecord]] = []


@contextmanager
def logging_to(logs: list[Any], log: T) -> Iterator[T]:
    logs.append(log)
    try:
        yield log
    finally:
        logs[:] = [other for other in logs if other is not log]


@contextmanager
def record_collectives() -> Iterator[list[CollectiveRecord]]:
    """Yields a list that gains one record for each collective, backward included.

    An all-reduce over n ranks counts as 2(n-1)/n of its payload. The few bytes that ranks exchange
    to check on each other are not recorded.
    """
    with logging_to(open_logs, list[CollectiveRecord]()) as log:
        yield log
