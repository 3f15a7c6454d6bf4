"""Results go to standard output, progress to standard error."""

import sys
from typing import Any, NamedTuple


class Result(NamedTuple):
    data: dict[str, Any]  # for --json
    text: str


def status(message: str) -> None:
    print(f"{message}...", file=sys.stderr, flush=True)


def progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\r{done / total:4.0%}", end="\r" * (done == total), file=sys.stderr, flush=True)
