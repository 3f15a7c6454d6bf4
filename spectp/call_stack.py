"""Every look at Python's call stack. `tests/test_call_stack.py` has a test for each.

spectp reads the stack for two reasons, and only where no hook or argument would do:

* To know whether a call is still running. Ctrl-C and signal handlers arrive between any two
  bytecodes, where no `finally` block or forward hook is sure to run. A counter would stay set, but
  the call's frame is gone from the stack.
* To know who is calling, where torch, Python or a trainer calls a tensor's method or a hook in the
  same way for different purposes. These functions depend on names inside those libraries.
"""

import inspect
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Any

import torch

Call = FrameType  # stands for one call of a function, for as long as it runs

_NEARBY = 16  # frames; a caller that is further away has not called us directly
_LIBRARIES = (
    *(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__)),
    contextmanager.__code__.co_filename,
)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _callers() -> Iterator[FrameType]:
    """The frames outside this file, beginning with the innermost."""
    return _outwards(sys._getframe(2))


# Calls that are still running.


def current_call(levels_up: int = 0) -> Call:
    """The call of the function that asks, or of one of its callers."""
    return sys._getframe(levels_up + 1)


def module_call() -> Call:
    """In a module's forward hook or pre-hook: the call of that module."""
    calls = (frame for frame in _callers() if frame.f_code.co_name == "_call_impl")
    return next(calls, sys._getframe(2))


def is_running(call: Call, top: Call | None) -> bool:
    """Whether `call` is `top`, or has called it."""
    while top is not None and top is not call:
        top = top.f_back
    return top is call


def is_running_in_any_thread(call: Call) -> bool:
    return any(is_running(call, top) for top in sys._current_frames().values())


class OpenCalls(threading.local):
    """The calls of some kind that this thread is inside. It is true if there are any."""

    def __init__(self) -> None:
        self.frames: list[Call] = []

    def __bool__(self) -> bool:
        frames = self.frames
        while frames and not is_running(frames[-1], sys._getframe(1)):
            frames.pop()
        return bool(frames)

    def enter(self, call: Call) -> bool:
        """Adds `call`, and returns whether it is the outermost."""
        is_outermost = not self
        self.frames.append(call)
        return is_outermost

    def leave(self, call: Call) -> None:
        """Releases the call's variables early. Correctness does not depend on this."""
        if call in self.frames:
            del self.frames[self.frames.index(call) :]


# Who is calling.


def signal_being_handled() -> int | None:
    """The signal whose handler is running, if any.

    Python passes a handler the signal number and the interrupted frame, which is also its caller.
    """
    for frame in _callers() if threading.current_thread() is threading.main_thread() else ():
        if frame.f_code.co_argcount > 1 or frame.f_code.co_flags & inspect.CO_VARARGS:
            names, rest, _, values = inspect.getargvalues(frame)
            more = values.get(rest or "")
            given = [*map(values.get, names), *(more if type(more) is tuple else ())]
            for number, interrupted in zip(given, given[1:], strict=False):  # noqa: RUF007
                if interrupted is frame.f_back and isinstance(number, int) and frame.f_back:
                    return number
    return None


def users_line() -> str:
    """The file and line of the nearest caller outside torch and spectp, for messages."""
    caller = next((f for f in _callers() if not f.f_code.co_filename.startswith(_LIBRARIES)), None)
    return f"{caller.f_code.co_filename}:{caller.f_lineno}" if caller else "backward"


def is_called_by(*functions: Callable[..., object], within: int = _NEARBY) -> bool:
    """Whether one of `functions` is at most `within` calls above the function that asks."""
    codes = [getattr(function, "__code__", None) for function in functions]
    return any(frame.f_code in codes for frame in islice(_callers(), 1, within + 1))


def callers_among(places: Container[tuple[str, str]]) -> Iterator[tuple[tuple[str, str], object]]:
    """The running functions whose (module, name) is in `places`, each with its `self`, if any."""
    for frame in _callers():
        if (place := (frame.f_globals.get("__name__", ""), frame.f_code.co_name)) in places:
            yield place, frame.f_locals.get("self")


# What the compiler is doing.


def any_thread_compiles() -> bool:
    """Whether a thread is compiling. torch's own flag misses a backward that compiles late."""
    files = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
    frames = (frame for top in sys._current_frames().values() for frame in _outwards(top))
    return any(frame.f_code.co_filename.endswith(files) for frame in frames)


def inputs_checked_for_aliases() -> list[tuple[object, bool]]:
    """A graph's inputs, each with whether the graph writes to it.

    The list is empty unless AOTAutograd's search for aliases has called the function that asks.
    """
    frame = sys._getframe(2)
    if frame.f_code.co_name != "merge_view_inputs":
        return []
    pairs = zip(frame.f_locals["fwd_inputs"], frame.f_locals["mutated_input_info"], strict=True)
    return [(value, info.mutates_data) for value, info in pairs]


def node_being_traced() -> torch.fx.Node | None:
    """The node of dynamo's graph that AOTAutograd is running."""
    code = torch.fx.Interpreter.run_node.__code__
    return next((frame.f_locals["n"] for frame in _callers() if frame.f_code is code), None)


def context_of_function() -> Any:
    """The `ctx` of the autograd Function whose forward is running, such as a compiled graph's."""
    frames = (frame for frame in _callers() if frame.f_code.co_name == "forward")
    return next((frame.f_locals.get("ctx") for frame in frames), None)
