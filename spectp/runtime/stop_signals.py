"""Lets all ranks stop at the same step when any of them gets a signal."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from typing_extensions import Self

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, expect
from spectp.runtime.data_ranks import barrier


def any_rank(flag: bool, pg: ProcessGroup) -> bool:
    barrier(pg)
    return pg.everyone.union("a stop signal", [flag])[0]


class StopSignals:
    """Installs signal handlers that only set a flag, for the loop to read between steps.

    A handler that saves by itself cannot run while its rank waits for a GPU. With this, every rank
    finishes its step first, and it is enough that one rank gets the signal.

    Args:
        signals: Those to handle. By default SIGTERM.
        pg: The ranks that stop together. By default all.

    Raises:
        ShardError: This is not the main thread, or a signal cannot be handled.

    Example:
        >>> stop = spectp.StopSignals(signal.SIGTERM, signal.SIGUSR1)
        >>> for step, batch in enumerate(loader):
        ...     train(batch)
        ...     if stop.received():
        ...         spectp.checkpoint.save("run/last", model, optimizer, extra={"step": step})
        ...         break
    """

    def __init__(self, *signals: int, pg: ProcessGroup | None = None) -> None:
        expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
        if threading.current_thread() is not threading.main_thread():
            raise ShardError("Python handles signals in the main thread: make StopSignals there")
        self._pg, self._process, self._has_signal = pg, os.getpid(), False
        self._earlier: dict[int, Any] = {}
        for number in signals or (signal.SIGTERM,):
            try:
                self._earlier.setdefault(number, signal.signal(number, self._handle))
            except (OSError, TypeError, ValueError) as error:
                self.close()
                raise ShardError(
                    f"StopSignals takes signals that a process can handle, such as signal.SIGTERM, "
                    f"not {number!r}"
                ) from error

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._has_signal = True
        if os.getpid() != self._process:  # a forked worker, which its pool must be able to end
            self.close()
            signal.raise_signal(number)

    def received(self) -> bool:
        """Tells whether any rank has had a signal. Every rank must call it, at the same point.

        It costs one small message between the hosts, and does not wait for the GPU.

        Returns:
            The same answer on all ranks. Once it is true, it stays true.
        """
        self._pg = self._pg or ProcessGroup()
        return any_rank(self._has_signal, self._pg)

    def close(self) -> None:
        """Puts the earlier handlers back. Leaving a `with` block does the same."""
        while self._earlier:
            number, handler = self._earlier.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
