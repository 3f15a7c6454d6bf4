"""The caller's side of `remote`: sends one call at a time, and keeps the ranks in step."""

import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from spectp.errors import RankError, listed_ranks
from spectp.launcher import hosting
from spectp.launcher.hosting import Reply, Request
from spectp.launcher.parcels import RawTensor, pack, unpack
from spectp.launcher.processes import LocalRanks, can_fork

_GRACE_SECONDS = 10.0  # after one rank fails, how long the others get to end the call
_STOP_SECONDS = 5.0  # after Ctrl-C, how long the ranks get to reach their next forward pass


def _is_streamer(value: Any) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("put", "end"))


class Connection:
    """Owns the ranks behind a handle. They end when it is closed or collected."""

    def __init__(self, count: int) -> None:
        self._ranks, self._lock = LocalRanks(count, None), threading.RLock()
        self._ranks.start(can_fork(), imports_script=False)
        weakref.finalize(self, self._ranks.close)
        self.stop_file = Path(self._ranks.folder, "stop")
        self.released: list[int] = []
        self._next_number, self._is_busy = 0, False
        self._end = "the handle was closed"

    @property
    def is_open(self) -> bool:
        return self._ranks.is_running

    def close(self, cause: str | None = None) -> None:
        if cause and self._ranks.is_running:
            self._end = cause
        self._ranks.close()

    def call(
        self,
        call: tuple[Any, ...],
        number_of: Callable[[Any], int | None],
        handle_of: Callable[[int], Any],
    ) -> Any:
        """Runs `call[0](*call[1:])`. The other two translate between handles and their numbers."""
        streamers: dict[int, Any] = {}

        def number_or_streamer(value: Any) -> int | None:
            if not _is_streamer(value):
                return number_of(value)
            streamers[number := -1 - len(streamers)] = value
            return number

        data, tensors = pack(call, number_or_streamer)
        raw = list(map(RawTensor.of, tensors))
        with self._lock:
            released = [self.released.pop() for _ in range(len(self.released))]
            state = RawTensor.of(torch.get_rng_state())
            request = Request(data, raw, released, self._next_number, os.getcwd(), sys.path, state)
            replies: list[Reply] = self._run(hosting.run, request, streamers=streamers)
            first = replies[0]
            self._next_number += max(reply.kept for reply in replies)
            if odd := [rank for rank, reply in enumerate(replies) if reply[:2] != first[:2]]:
                raise RankError(
                    f"{listed_ranks(odd)} returned other sharded tensors or modules than rank 0: "
                    "return the same ones on every rank"
                )
            raw = self._run(hosting.gather)[0] if first.split else first.tensors
            if first.random_state is not None and first.random_state != state:
                torch.set_rng_state(first.random_state.tensor())
        return unpack(first.result, [one.tensor() for one in raw], handle_of)

    def _run(self, function: Any, *args: Any, streamers: Any = None) -> list[Any]:
        """Calls `function(*args)` on every rank, and returns the results or raises the error."""
        ranks = self._ranks
        if not ranks.is_running:
            raise RankError(f"the model is gone, since {self._end}. Call spectp.remote again")
        if self._is_busy:
            raise RankError("a streamer cannot use the model while that is generating")
        try:
            self._is_busy = True
            ranks.send(pickle.dumps((function, args)))
            have_all_ended = ranks.collect(None, _GRACE_SECONDS, partial(_stream, streamers))
        except BaseException:  # Ctrl-C, or a streamer's error
            self._stop()
            raise
        finally:
            self._is_busy = False
        if (error := ranks.first_error()) is not None:
            self._raise(error, have_all_ended)
        return [ranks.outcomes.pop(rank).result for rank in range(ranks.count)]

    def _raise(self, error: BaseException, have_all_ended: bool) -> NoReturn:
        outcomes = self._ranks.outcomes.values()
        has_death = any(one.error is not None and one.traceback is None for one in outcomes)
        if has_death or not have_all_ended:
            self.close(str(error) if has_death else f"only some of its ranks raised {error!r}")
        elif isinstance(error, RankError) and not self._are_in_step():
            self.close(f"its ranks fell out of step: {error}")
        raise error

    def _stop(self) -> None:
        """Ends the running call. The model stays if the ranks are in step afterwards."""
        ranks, are_in_step = self._ranks, False
        try:
            if not ranks.is_mid_message and ranks.is_running:
                self.stop_file.touch()
                if not ranks.collect(_STOP_SECONDS, _STOP_SECONDS):
                    ranks.signal_late(hosting.STOP_SIGNAL)
                have_all_ended = ranks.collect(_STOP_SECONDS, _STOP_SECONDS)
                self.stop_file.unlink()
                are_in_step = have_all_ended and self._are_in_step()
        finally:
            if not are_in_step:
                self.close("a call was interrupted where its ranks could not stop together")

    def _are_in_step(self) -> bool:
        self._ranks.send(pickle.dumps((hosting.check_in_step, ())))
        return self._ranks.collect(_STOP_SECONDS, 0) and self._ranks.first_error() is None


def _stream(streamers: dict[int, Any], message: bytes) -> None:
    number, method, data, raw = pickle.loads(message)
    getattr(streamers[number], method)(*unpack(data, [one.tensor() for one in raw], int))
