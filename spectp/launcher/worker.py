"""The main loop of a local rank: it takes a job from its pipe, runs it, and sends the outcome."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from spectp.checkpoint.saving import finish_running
from spectp.comm.launch import start_distributed

Job = tuple[Callable[..., Any], tuple[Any, ...]]
_pipe: Connection | None = None


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    traceback: str | None = None  # None for the error of a rank that has died


def notify(message: bytes) -> None:
    """During a job: sends `message` to the caller's listener."""
    assert _pipe is not None
    _pipe.send_bytes(pickle.dumps(message))


def _exit_with(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _outcome_of(job: Job | bytes) -> bytes:
    """Runs a job, and returns its pickled Outcome, whatever it raises."""
    try:
        function, args = pickle.loads(job) if isinstance(job, bytes) else job
        result = function(*args)
        finish_running()  # or a background save would be killed with this process
        return pickle.dumps(Outcome(result))
    except BaseException as error:
        text = traceback.format_exc()
        with suppress(Exception):  # it has warned, and the first error matters more
            finish_running()
        # Only pickle can name a class that the rank inherited, and only cloudpickle one sent to it.
        for dumps in (pickle.dumps, cloudpickle.dumps):
            with suppress(Exception):
                pickle.loads(message := dumps(Outcome(None, error, text)))
                return bytes(message)
        return pickle.dumps(Outcome(None, RuntimeError(repr(error)), text))


def serve(
    pipe: Connection, environment: dict[str, str], folder: str, threads: int, inherited: Job | None
) -> None:
    """An empty message stands for the `inherited` job, which a forked rank gets without a copy."""
    global _pipe
    _pipe = pipe
    threading.Thread(target=_exit_with, args=(os.getppid(), folder), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller takes Ctrl-C, and tells us
    os.environ.update(environment)
    torch.set_num_threads(threads)
    start_distributed(Path(folder, "store").as_uri())
    with suppress(EOFError):
        while True:
            outcome = _outcome_of(pipe.recv_bytes() or inherited or b"")
            sys.stdout.flush()
            sys.stderr.flush()
            pipe.send_bytes(outcome)
    shutil.rmtree(folder, ignore_errors=True)  # the caller has died
