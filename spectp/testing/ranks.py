"""Starts ranks on this machine, for tests, notebooks and scripts that do without torchrun."""

import atexit
import ctypes
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from typing_extensions import Self

from spectp import devices
from spectp.checkpoint.saving import finish_running
from spectp.comm.cores import usable_cores
from spectp.comm.launch import start_distributed
from spectp.errors import RankError, ShardError

T = TypeVar("T")
_GRACE_SECONDS = 2.0  # after one rank fails, how long the others get to report


class RankTraceback(Exception):
    """The cause attached to a rank's exception: its traceback there, as text."""


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _release_threads() -> bool:
    """OpenMP's threads do not survive a fork, and a child that inherits their pool hangs."""
    with suppress(OSError, AttributeError):
        return bool(ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(2) == 0)
    return False


def _refuse_unless_importable(function: Any) -> None:
    home = sys.modules.get(getattr(function, "__module__", ""))
    is_typed_in = getattr(home, "__name__", "") == "__main__" and not hasattr(home, "__file__")
    if is_typed_in or "<" in getattr(function, "__qualname__", ""):
        raise ShardError(
            "ranks cannot be forked here, as CUDA or torch.distributed is in use or this is not "
            f"Linux. So they must import {function!r}: define it at the top level of a file. If "
            "CUDA was only asked whether it is available, PYTORCH_NVML_BASED_CUDA_CHECK=1 helps too"
        )


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _outcome(job: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps((job(), None, None))
    except BaseException as error:
        text = traceback.format_exc()
        try:
            return pickle.dumps((None, pickle.loads(pickle.dumps(error)), text))
        except Exception:
            return pickle.dumps((None, RuntimeError(repr(error)), text))


def _serve(
    pipe: Connection, environment: dict[str, str], store: str, threads: int, job: Any
) -> None:
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends us
    os.environ.update(environment)
    torch.set_num_threads(threads)
    start_distributed(store)

    def run(message: bytes) -> Any:
        function, args = pickle.loads(message) if message else job
        try:
            result = function(*args)
        except BaseException:
            with suppress(Exception):  # it has warned, and the first error matters more
                finish_running()
            raise
        finish_running()  # or a background save would be killed with this process
        return result

    with suppress(EOFError):
        while True:
            message = pipe.recv_bytes()
            outcome = _outcome(lambda: run(message))  # noqa: B023
            sys.stdout.flush()
            sys.stderr.flush()
            pipe.send_bytes(outcome)


class RankPool:
    """`ranks` processes that stay up between calls, so that a suite starts them only once.

    Functions reach them by pickle: define them at the top level of a module. After a call that
    fails, the next one gets new processes.
    """

    def __init__(self, ranks: int, *, threads: int | None = None) -> None:
        if type(ranks) is not int or not 1 <= ranks <= 1024:
            raise ShardError(f"the number of ranks must be from 1 to 1024, not {ranks!r}")
        self.ranks, self._threads = ranks, threads or max(1, len(usable_cores()) // ranks)
        self._processes: list[Any] = []
        self._pipes: list[Connection] = []

    def _start(self, job: Any = None) -> None:
        can_fork = sys.platform == "linux" and not dist.is_initialized() and devices.survives_fork()
        if job and not can_fork:
            _refuse_unless_importable(job[0])
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        threads = self._threads if not can_fork or _release_threads() else 1
        self._folder = tempfile.TemporaryDirectory(prefix="spectp-")
        store = Path(self._folder.name, "store").as_uri()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(self.ranks))
        shared |= {"OMP_NUM_THREADS": str(threads)}
        if sys.platform == "linux":
            shared["GLOO_SOCKET_IFNAME"] = "lo"
        atexit.register(self.close)
        for rank in range(self.ranks):
            ours, theirs = context.Pipe()
            environment = shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
            process = context.Process(
                target=_serve, args=(theirs, environment, store, threads, job)
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def run(self, function: Callable[..., T], *args: Any, timeout: float | None = 120) -> list[T]:
        """Calls `function(*args)` on every rank, and returns the results in rank order."""
        message = pickle.dumps((function, args))
        if not self._processes:
            self._start()
        return self._collect(message, timeout)

    def _collect(self, message: bytes, timeout: float | None) -> list[Any]:
        try:
            for pipe in self._pipes:
                with suppress(OSError):  # a dead rank is reported below
                    pipe.send_bytes(message)
            return self._results(timeout)
        except BaseException:
            self.close()
            raise

    def _results(self, timeout: float | None) -> list[Any]:
        deadline = time.monotonic() + (timeout or 1e6)
        results: dict[int, Any] = {}
        errors: list[BaseException] = []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe, rank in [(one, waiting.pop(one)) for one in list(waiting) if one in ready]:
                try:
                    results[rank], error, text = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    self._processes[rank].join(1)
                    code = self._processes[rank].exitcode
                    error, text = RankError(f"rank {rank} died with exit code {code}"), None
                if error is not None:
                    error.__cause__ = text and RankTraceback(f"on rank {rank}:\n{text}")
                    errors.append(error)
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        if errors:  # a RankError is most often the echo of another rank's failure
            raise min(
                errors, key=lambda one: isinstance(one, RankError) and one.__cause__ is not None
            )
        if waiting:
            late = ", ".join(f"rank {rank}" for rank in waiting.values())
            raise TimeoutError(f"{late} did not finish within {timeout} s")
        return [results[rank] for rank in range(self.ranks)]

    def close(self) -> None:
        atexit.unregister(self.close)
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()


def spawn(
    function: Callable[..., T],
    ranks: int,
    *args: Any,
    timeout: float | None = None,
    threads: int | None = None,
) -> list[T]:
    """Calls `function(*args)` on `ranks` new local ranks, and returns the results in rank order.

    A rank's exception is raised here, with its traceback. On Linux the ranks are forked, so
    `function` may be a closure or come from a notebook cell, unless CUDA is awake already.
    """
    if not callable(function):
        raise ShardError(f"spawn takes a function and then the number of ranks, not {function!r}")
    with RankPool(ranks, threads=threads) as pool:
        pool._start((function, args))
        return pool._collect(b"", timeout)
