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
    """A context that records each collective, those of backward included.

    An all-reduce over n ranks counts as 2(n-1)/n of its payload. The few bytes that ranks exchange
    to check on each other are not recorded.

    Yields:
        A list that grows by one record for each collective. A record has its `kind`, the `nbytes`
        that this rank received, and the mesh `axis`.

    Example:
        >>> with spectp.record_collectives() as collectives:
        ...     model(batch).loss.backward()
    """
    with logging_to(open_logs, list[CollectiveRecord]()) as log:
        yield log
