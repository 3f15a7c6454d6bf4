"""Progress bars, which only the first rank shows, and only on a terminal; and the logger."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("spectp")
_DELAY_SECONDS = 1.0  # shorter work shows nothing


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's own thread would make it unsafe to fork ranks
    _lock = threading.RLock()  # and its own lock would start a process that outlives this one


def is_shown() -> bool:
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal and os.environ.get("RANK", "0") == "0"


def bar(work: str, items: Any = None, **options: Any) -> Any:
    """A tqdm bar, over `items` or for `update()`. It leaves no line behind."""
    return _Bar(items, work, leave=False, disable=not is_shown(), delay=_DELAY_SECONDS, **options)


def bytes_bar(work: str, total: int) -> Any:
    return bar(work, total=total, unit="B", unit_scale=True)


@contextmanager
def clock(work: str) -> Iterator[None]:
    """Shows the time taken by work whose length nobody knows."""
    if not is_shown():
        yield
        return
    has_ended = threading.Event()

    def tick() -> None:
        with bar(work, bar_format="{desc}: {elapsed}", miniters=0) as shown:
            while not has_ended.wait(_DELAY_SECONDS / 4):
                shown.update()

    (thread := threading.Thread(target=tick, name="spectp-progress", daemon=True)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
