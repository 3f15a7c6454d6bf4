"""Results go to standard output, and progress to standard error if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from spectp import progress


class Result(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str


def status(message: str) -> None:
    if progress.is_shown():
        print(f"{message}...", file=sys.stderr, flush=True)


@contextmanager
def reporting(work: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a `progress=` argument that moves a bar."""
    with progress.bar(work) as bar:

        def report(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield report
