"""Runs a function on local ranks, and returns every rank's result."""

import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
from typing_extensions import Self

from spectp.errors import ShardError, listed_ranks
from spectp.launcher.processes import LocalRanks, can_fork

T = TypeVar("T")
_GRACE_SECONDS = 2.0  # after one rank fails, how long the others get to report


def _is_importable(function: Any) -> bool:
    home = sys.modules.get(getattr(function, "__module__", ""))
    is_typed_in = getattr(home, "__name__", "") == "__main__" and not hasattr(home, "__file__")
    return not (is_typed_in or "<" in getattr(function, "__qualname__", ""))


def _pickled(function: Any, args: tuple[Any, ...]) -> bytes:
    """A script's function goes by name, so that it finds the script's variables on the rank."""
    return bytes((pickle if _is_importable(function) else cloudpickle).dumps((function, args)))


def _results(ranks: LocalRanks, pickled_job: bytes, timeout: float | None) -> list[Any]:
    try:
        ranks.send(pickled_job)
        ranks.collect(timeout, _GRACE_SECONDS)
        if (error := ranks.first_error()) is not None:
            raise error
        if ranks.late:
            raise TimeoutError(f"{listed_ranks(ranks.late)} did not finish within {timeout} s")
    except BaseException:
        ranks.close()
        raise
    return [ranks.outcomes.pop(rank).result for rank in range(ranks.count)]


class RankPool:
    """Local ranks that stay up between calls, so that a test suite starts them only once.

    After a call that fails, the next one gets new processes.

    Args:
        ranks: How many.
        threads: For each. By default they share this machine's cores.
    """

    def __init__(self, ranks: int, *, threads: int | None = None) -> None:
        self.ranks, self._local = ranks, LocalRanks(ranks, threads)

    def run(self, function: Callable[..., T], *args: Any, timeout: float | None = 120) -> list[T]:
        """Calls `function(*args)` on every rank. A rank's exception is raised here.

        Args:
            function: Any function that cloudpickle can pickle.
            args: Its arguments.
            timeout: The seconds after which the ranks are ended, and TimeoutError is raised.

        Returns:
            The results, in rank order.
        """
        job = _pickled(function, args)
        if not self._local.is_running:
            self._local.start(can_fork())
        return _results(self._local, job, timeout)

    def close(self) -> None:
        """Ends the ranks."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def spawn(
    function: Callable[..., T],
    ranks: int,
    *args: Any,
    timeout: float | None = None,
    threads: int | None = None,
) -> list[T]:
    """Calls `function(*args)` on new local ranks.

    A rank's exception is raised here, with its traceback.

    Args:
        function: Any function, also a closure or one from a notebook's cell. Once CUDA is awake the
            ranks cannot be forked, and then it and `args` must be picklable by cloudpickle.
        ranks: How many.
        args: Its arguments.
        timeout: The seconds after which the ranks are ended, and TimeoutError is raised.
        threads: For each rank. By default they share this machine's cores.

    Returns:
        The results, in rank order.

    Example:
        >>> spectp.spawn(lambda: spectp.ProcessGroup().rank(), 2)
        [0, 1]
    """
    if not callable(function):
        raise ShardError(f"spawn takes a function and then the number of ranks, not {function!r}")
    local, forks = LocalRanks(ranks, threads), can_fork()
    job = b"" if forks else _pickled(function, args)
    try:
        local.start(forks, (function, args) if forks else None, _is_importable(function))
        return _results(local, job, timeout)
    finally:
        local.close()
