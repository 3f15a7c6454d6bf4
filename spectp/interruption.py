"""Holds signals back during a call that they must not interrupt, such as an optimizer's step."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from spectp.call_stack import Call, current_call, is_running, is_running_in_any_thread

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.1


_holds: list["Hold"] = []


class Hold:
    """Puts Python's signal handlers off until `release`, or until `call` has ended.

    A signal that comes twice is handled at once, except the `ignored` one, which never is.
    """

    def __init__(self, call: Call, ignored: int | None = None) -> None:
        self._call, self._ignored = call, ignored
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._held: dict[int, float] = {}  # when each arrived
        if threading.current_thread() is not threading.main_thread():
            return  # handlers do not run here
        for hold in _holds[::-1]:
            if not is_running(hold._call, call):
                hold.release()
        _holds.append(self)
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._arrive)

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        is_first = number not in self._held
        if not is_running(self._call, frame) or self not in _holds or not is_first:
            self._held[number] = 0
            self.release()
        elif number != self._ignored:
            self._held[number] = time.monotonic()
            _thread.start_new_thread(self._remind, (number,))

    def _remind(self, number: int) -> None:
        """Delivers the held signal if an exception ends the call without a `release`."""
        while is_running_in_any_thread(self._call) and number in self._held:
            time.sleep(_POLL_SECONDS)
        if number in self._held and signal.getsignal(number) == self._arrive:
            _thread.interrupt_main(signal.Signals(number))

    def release(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._arrive:
                signal.signal(number, handler)
        if self in _holds:
            _holds.remove(self)
        held, self._held = self._held, {}
        for number in held:
            self._handlers[number](number, current_call())


def release_overdue_signals() -> None:
    """Releases held signals during a long wait, since another rank's handler may be waiting too."""
    if threading.current_thread() is threading.main_thread():
        for hold in _holds[::-1]:
            since = min(hold._held.values(), default=float("inf"))
            if hold._ignored is None and time.monotonic() > since + _PATIENCE_SECONDS:
                hold.release()


@contextmanager
def signals_held(ignored: int | None = None) -> Iterator[None]:
    hold = Hold(current_call(levels_up=2), ignored)
    try:
        yield
    finally:
        hold.release()
