"""Collectives pair up by their order alone, so each rank must keep one order.

Two threads would each take their own, and a collective that stops half way leaves the ranks out of
step. Both are refused here, on every rank.
"""

from collections.abc import Callable
from threading import get_ident
from typing import Any, NoReturn, TypeVar

from spectp import _torch
from spectp.call_stack import OpenCalls
from spectp.comm.watchdog import Watchdog
from spectp.errors import MismatchError

T = TypeVar("T")
_THREADS = (
    "two threads used split models at once, and their collectives would pair up differently on "
    "each rank. Run one model at a time, in the same order on all ranks"
)
_INTERRUPTED = (
    "an earlier collective was interrupted, by an exception or a signal handler, and the ranks are "
    "out of step. Restart from a checkpoint"
)


class _Passes(OpenCalls):
    """This thread's forward passes. Only the thread that began the latest may go on with one."""

    has_begun = False
    at_end: Callable[[], None] | None = None  # of the outermost pass

    def begin(self) -> None:
        global _latest
        self.has_begun, self.at_end, _latest = True, None, get_ident()

    def is_overtaken(self) -> bool:
        return _latest != get_ident() and self.has_begun


passes, _latest = _Passes(), get_ident()


class CollectiveOrder:
    """A transport runs one collective at a time, and none after one that did not end."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        # `setdefault` takes this lock and records its thread atomically. An interrupted collective
        # leaves an empty list.
        self._lock: dict[None, list[int]] = {}

    def run(self, doing: object, collective: Callable[..., T], *args: Any) -> T:
        """Calls `collective(*args)`. `doing` describes it, for an error's message."""
        mine = [thread := get_ident()]
        if (holder := self._lock.setdefault(None, mine)) is not mine:
            self._watchdog.give_up(_INTERRUPTED if holder in (mine, []) else _THREADS, doing)
        try:
            # This check runs under the lock, so that no other thread's pass can begin before the
            # collective.
            if thread != _latest and passes.has_begun and (passes or _torch.in_backward()):
                self.refuse_thread(doing)
            result = collective(*args)
        except MismatchError:  # all ranks have found this, at the same point
            self._lock.clear()
            raise
        except BaseException:
            mine.clear()
            raise
        self._lock.clear()
        return result

    def refuse_thread(self, doing: object) -> NoReturn:
        self._watchdog.give_up(_THREADS, doing)
