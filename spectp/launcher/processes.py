"""Starts ranks on this machine, and talks to them through pipes."""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

import torch.distributed as dist

from spectp import devices
from spectp.comm.cores import usable_cores
from spectp.errors import RankError, ShardError
from spectp.launcher.worker import Job, Outcome, serve

_MOST_RANKS = 1024


class RankTraceback(Exception):
    """The cause attached to a rank's exception: its traceback there, as text."""


def can_fork() -> bool:
    return sys.platform == "linux" and not dist.is_initialized() and devices.survives_fork()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _release_threads() -> bool:
    """OpenMP's threads do not survive a fork, and a child that inherits their pool hangs."""
    with suppress(OSError, AttributeError):
        return bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(2) == 0)
    return False


@contextmanager
def _hiding_the_script() -> Iterator[None]:
    """multiprocessing would run the caller's script again in each process that it does not fork."""
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _death(rank: int, code: int | None) -> RankError:
    cause = f" ({signal.strsignal(-code)})" if code and code < 0 else ""
    if code == -signal.SIGKILL:
        cause = " (killed, as the system does when it runs out of memory)"
    return RankError(f"rank {rank} died with exit code {code}{cause}")


class LocalRanks:
    """`send` gives all ranks a job, and `collect` waits for their `outcomes`."""

    def __init__(self, count: int, threads: int | None) -> None:
        if type(count) is not int or not 1 <= count <= _MOST_RANKS:
            raise ShardError(f"the number of ranks must be from 1 to {_MOST_RANKS}, not {count!r}")
        self.count, self._threads = count, threads or max(1, len(usable_cores()) // count)
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []
        self._owner = os.getpid()
        self.outcomes: dict[int, Outcome] = {}
        self.is_mid_message = False  # if an exception leaves this set, the pipes are of no use

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    @property
    def late(self) -> list[int]:
        return [rank for rank in range(self.count) if rank not in self.outcomes]

    def start(self, forks: bool, job: Job | None = None, imports_script: bool = True) -> None:
        """Starts the processes. Forked ones inherit `job`, so it need not be picklable."""
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        threads = self._threads if not forks or _release_threads() else 1
        self._folder, self._owner = tempfile.TemporaryDirectory(prefix="spectp-"), os.getpid()
        self.folder = self._folder.name
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.count))
        shared |= {"OMP_NUM_THREADS": str(threads)}
        if sys.platform == "linux":
            shared["GLOO_SOCKET_IFNAME"] = "lo"
        atexit.register(self.close)
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            arguments = theirs, environment, self.folder, threads, job
            process = context.Process(target=serve, args=arguments)
            with nullcontext() if forks or imports_script else _hiding_the_script():
                process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def send(self, pickled_job: bytes) -> None:
        self.outcomes, self.is_mid_message = {}, True
        for pipe in self._pipes:
            with suppress(OSError):  # `collect` reports a dead rank
                pipe.send_bytes(pickled_job)
        self.is_mid_message = False

    def collect(
        self, timeout: float | None, grace: float, listener: Callable[[bytes], object] = len
    ) -> bool:
        """Whether all have answered. After one has failed, the others get `grace` seconds."""
        deadline = time.monotonic() + (timeout or 1e6)
        while waiting := {self._pipes[rank]: rank for rank in self.late}:
            if any(outcome.error is not None for outcome in self.outcomes.values()):
                deadline = min(deadline, time.monotonic() + grace)
            ready = wait(list(waiting), max(0, deadline - time.monotonic()))
            for rank in (rank for pipe, rank in waiting.items() if pipe in ready):
                if (message := self._receive(rank)) is not None:
                    listener(message)
            if self.late and time.monotonic() > deadline:
                return False
        return True

    def _receive(self, rank: int) -> bytes | None:
        """Notes the rank's outcome, or returns what it has sent to the listener."""
        self.is_mid_message = True
        try:
            message = pickle.loads(self._pipes[rank].recv_bytes())
        except (EOFError, OSError):
            self._processes[rank].join(1)
            message = Outcome(None, _death(rank, self._processes[rank].exitcode))
        if isinstance(message, Outcome):
            self.outcomes[rank], message = message, None
        self.is_mid_message = False
        return message

    def first_error(self) -> BaseException | None:
        """A rank's own RankError comes last, since it is most often the echo of another failure."""
        failed = [(rank, one) for rank, one in self.outcomes.items() if one.error is not None]
        failed.sort(
            key=lambda pair: isinstance(pair[1].error, RankError) and bool(pair[1].traceback)
        )
        for rank, (_, error, text) in failed:
            assert error is not None
            error.__cause__ = RankTraceback(f"on rank {rank}:\n{text}") if text else None
            return error
        return None

    def signal_late(self, number: int) -> None:
        for rank in self.late:
            with suppress(ProcessLookupError):
                os.kill(self._processes[rank].pid, number)

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked process has only inherited this object
            return
        atexit.unregister(self.close)
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []
