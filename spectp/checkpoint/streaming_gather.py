"""Gathers whole tensors for a job on the first rank, one at a time and in any order.

The job runs in its own thread. The first rank's main thread tells the other ranks which tensor the
job needs, or that it is still busy, so a slow disk is never taken for a stalled rank.
"""

import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from spectp import progress
from spectp.comm.axis import Axis
from spectp.deferred.tensors import deferred
from spectp.quantized.finding import stored_tensors
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import ShardedTensor

_BEAT_SECONDS = 0.2
_DONE, _BUSY = -1, -2


class StreamingGather:
    """The first rank calls `serve`, and then every rank calls `follow`."""

    def __init__(self, models: list[nn.Module], everyone: Axis) -> None:
        found = stored_tensors(t for one in models for t in (*one.parameters(), *one.buffers()))
        self._tensors = list({id(t): t for t in found if isinstance(t, ShardedTensor)}.values())
        self._everyone, self._is_open = everyone, True
        self._requests: queue.SimpleQueue[tuple[int, Future[Tensor]]] = queue.SimpleQueue()
        self._fetch = lru_cache(maxsize=1)(self._ask)
        self._shown = {
            id(tensor): deferred(
                partial(self._fetch, number),
                torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"),
                torch.device("cpu"),
            )
            for number, tensor in enumerate(self._tensors)
        }

    def shown(self, tensor: Tensor) -> Tensor:
        """The deferred tensor that the writing job gets in place of one of the models' tensors."""
        return self._shown[id(tensor)] if id(tensor) in self._shown else tensor.detach().cpu()

    def _ask(self, number: int) -> Tensor:
        self._requests.put((number, answer := Future[Tensor]()))
        while self._is_open:
            if wait([answer], _BEAT_SECONDS).done:
                return answer.result()
        raise InterruptedError("the other ranks have stopped gathering")

    def _agree(self, number: int) -> int:
        message = number.to_bytes(4, "big", signed=True)
        return int.from_bytes(self._everyone.exchange("export", message)[0], "big", signed=True)

    def serve(self, job: Callable[[], None]) -> None:
        """Runs the writing job on the first rank, which announces each gather to the others."""
        unsent = {number: tensor.nbytes for number, tensor in enumerate(self._tensors)}
        bar = progress.bytes_bar("exporting", sum(unsent.values()))
        with bar, ThreadPoolExecutor(1, "spectp-export") as pool:
            try:
                running = pool.submit(job)
                running.add_done_callback(lambda _: self._requests.put((_BUSY, Future())))
                while not running.done():
                    number = _BUSY
                    with suppress(queue.Empty):
                        number, answer = self._requests.get(timeout=_BEAT_SECONDS)
                    if self._agree(number) >= 0:
                        bar.update(unsent.pop(number, 0))
                        whole = full_tensor(self._tensors[number]).detach().cpu().contiguous()
                        answer.set_result(whole)
                        del whole, answer
            finally:
                self._is_open = False
        self._agree(_BUSY)  # before anything is committed, this compares the ranks' last gathers
        self._fetch.cache_clear()
        running.result()

    def follow(self) -> None:
        """Joins the gathers until the job is over. On the first rank, it announces that end."""
        while (number := self._agree(_DONE)) != _DONE:
            if number != _BUSY:
                full_tensor(self._tensors[number])
