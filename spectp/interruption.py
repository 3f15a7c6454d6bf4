"""State that must not outlive a call, and signals that must not land inside one.

Ctrl-C and signal handlers arrive between any two bytecodes, where no `finally` or hook is sure to
run. So "we are inside that call" is never a counter: it is the call's frame being on the stack.
"""

import _thread
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.1


def is_running(call: FrameType, top: FrameType | None) -> bool:
    """Is `call` on the stack that ends in `top`?"""
    while top is not None and top is not call:
        top = top.f_back
    return top is call


class OpenCalls(threading.local):
    """The calls of some kind that this thread is inside. True if there are any."""

    def __init__(self) -> None:
        self.frames: list[FrameType] = []

    def __bool__(self) -> bool:
        frames = self.frames
        while frames and not is_running(frames[-1], sys._getframe(1)):
            frames.pop()
        return bool(frames)

    def enter(self, call: FrameType) -> bool:
        """Returns whether it is the outermost."""
        is_outermost = not self
        self.frames.append(call)
        return is_outermost

    def leave(self, call: FrameType) -> None:
        """Releases the frame's variables early. Correctness does not depend on this call."""
        if call in self.frames:
            del self.frames[self.frames.index(call) :]


def signal_being_handled() -> int | None:
    """The signal whose handler is running, if any.

    Python passes a handler the signal number and the interrupted frame, which is also its caller.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and threading.current_thread() is threading.main_thread():
        if frame.f_code.co_argcount > 1 or frame.f_code.co_flags & inspect.CO_VARARGS:
            names, rest, _, values = inspect.getargvalues(frame)
            more = values.get(rest or "")
            given = [*map(values.get, names), *(more if type(more) is tuple else ())]
            for number, interrupted in zip(given, given[1:], strict=False):  # noqa: RUF007
                if interrupted is frame.f_back and isinstance(number, int) and frame.f_back:
                    return number
        frame = frame.f_back
    return None


_holds: list["Hold"] = []


class Hold:
    """Puts Python's signal handlers off until `release`, or until `call` has ended.

    A signal that comes twice is handled at once, except the `ignored` one, which never is.
    """

    def __init__(self, call: FrameType, ignored: int | None = None) -> None:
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
        main = threading.main_thread().ident or 0
        while is_running(self._call, sys._current_frames().get(main)) and number in self._held:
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
            self._handlers[number](number, sys._getframe())


def stop_holding_up() -> None:
    """Releases held signals during a long wait, since another rank's handler may be waiting too."""
    if threading.current_thread() is threading.main_thread():
        for hold in _holds[::-1]:
            since = min(hold._held.values(), default=float("inf"))
            if hold._ignored is None and time.monotonic() > since + _PATIENCE_SECONDS:
                hold.release()


@contextmanager
def signals_held(ignored: int | None = None) -> Iterator[None]:
    hold = Hold(sys._getframe(2), ignored)
    try:
        yield
    finally:
        hold.release()
