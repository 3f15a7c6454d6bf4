"""Collectives over torch.distributed: gloo for CPU tensors, NCCL or its like for a device's.

Data that is only moved travels as bytes, so every dtype works; pieces of unequal size go through
`all_to_all_single`, the one collective that takes them on both backends. As NCCL asks, every buffer
is contiguous and on the payload's device. Each stays alive until its work has been waited for,
which on a device only makes the present stream wait for NCCL's.

On mismatched collectives gloo aborts the process and NCCL hangs, so the ranks first compare what
they are about to do, in a message of fixed size.
"""

import enum
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from spectp import devices
from spectp.comm.ordering import CollectiveOrder
from spectp.comm.pieces import as_one, in_one_buffer
from spectp.comm.transport import (
    CALL_BYTES,
    MESSAGE_BYTES,
    Call,
    Wait,
    as_bytes,
    encoded,
    fold,
    mismatch,
)
from spectp.comm.watchdog import POLL_SECONDS, Watchdog
from spectp.interruption import stop_holding_up
from spectp.settings import debugging

_NATIVE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_GLOO_DTYPES = {torch.float32, torch.float64, torch.int32, torch.int64}
_DEVICE_DTYPES = _GLOO_DTYPES | {torch.float16, torch.bfloat16}
_POLL = timedelta(seconds=POLL_SECONDS)
_GRACE_SECONDS = 1.0
# torch 2.13 has renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Channel(enum.Enum):
    """An independent set of connections, with its own order of collectives."""

    MAIN = enum.auto()
    AGREED = enum.auto()  # the ranks have agreed on the calls, and do not compare them
    BACKGROUND = enum.auto()  # for a second thread, or a signal handler


def backend_adds(tensor: Tensor) -> bool:
    return tensor.dtype in (_GLOO_DTYPES if tensor.is_cpu else _DEVICE_DTYPES)


def _then(wait: Wait, afterwards: Wait) -> Wait:
    return lambda: (wait(), afterwards())


class TorchTransport:
    name = "torch"
    asynchronous = True

    def __init__(
        self, group: dist.ProcessGroup, watchdog: Watchdog, timeout: float, channel: Channel
    ) -> None:
        self.group, self._watchdog, self._timeout, self._channel = group, watchdog, timeout, channel
        self._ranks = dist.get_process_group_ranks(group)
        self._name, self.order = f"{self.name} {group.group_name}", CollectiveOrder(watchdog)
        # Off by default, because comparing calls makes the hosts wait for each other.
        self.compares_on_devices = False
        watchdog.entered[self._name] = 0

    def _start(self, call: Call, collective: Any, *buffers: Any, **options: Any) -> Wait:
        # After an alarm the ranks are out of step for good, and gloo would abort the process.
        if self._watchdog.has_news(()):
            self._watchdog.raise_news(call)
        self._watchdog.entered[self._name] = number = self._watchdog.entered[self._name] + 1
        work = collective(*buffers, group=self.group, async_op=True, **options)

        def wait() -> None:
            if buffers[0].is_cpu:
                return self._wait(work, call, number)
            work.wait()
            if not devices.is_capturing():
                self._watchdog.expect(self._name, self._ranks, self._timeout, call, devices.event())

        return wait

    def _wait(self, work: dist.Work, call: Call, number: int) -> None:
        """Waits in short intervals, so that Ctrl-C and the watchdog's reports get through."""
        deadline, news_since = time.monotonic() + self._timeout, None
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(_POLL)
                return
            stop_holding_up()
            now = time.monotonic()
            if self._channel is not Channel.BACKGROUND:
                self._watchdog.waiting = self._name, number, str(call)
            if self._watchdog.has_news(self._ranks):
                news_since = news_since or now  # what a rank sent before it left may yet arrive
                if now - news_since > _GRACE_SECONDS:
                    self._watchdog.raise_news(call)
            # A compiling rank gets no extra time here, because the backend's own timeout follows
            # shortly.
            elif now > deadline:
                self._watchdog.check_stall(self._name, self._ranks, self._timeout, str(call), False)
            elif self._channel is Channel.AGREED:
                self._watchdog.check_deadlock(self._ranks)
        try:
            work.wait()
        except RuntimeError:
            time.sleep(POLL_SECONDS)  # gloo may see a connection close before the watchdog does.
            if self._watchdog.has_news(self._ranks):
                self._watchdog.raise_news(call)
            raise

    def _compare(self, call: Call, tensor: Tensor) -> None:
        is_wanted = tensor.is_cpu or self.compares_on_devices or debugging()
        if is_wanted and self._channel is not Channel.AGREED:
            self.exchange(call, b"")

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        mine = bytearray(encoded(call) + message.ljust(MESSAGE_BYTES))
        arrived = bytearray(len(mine) * len(self._ranks))
        sent = torch.frombuffer(mine * len(self._ranks), dtype=torch.uint8)
        # Unlike gloo's all-gather, which goes round a ring, this takes one hop.
        self._start(
            call, dist.all_to_all_single, torch.frombuffer(arrived, dtype=torch.uint8), sent
        )()
        found = [bytes(arrived[at : at + len(mine)]) for at in range(0, len(arrived), len(mine))]
        if len(set(calls := [one[:CALL_BYTES] for one in found])) > 1:
            raise mismatch(self._ranks, calls)
        return [one[CALL_BYTES : CALL_BYTES + len(message)] for one in found]

    def all_reduce(self, call: Call, tensor: Tensor, op: str) -> Wait:
        # The backends' own max and min may drop a NaN.
        if backend_adds(tensor) and (op == "sum" or not tensor.is_floating_point()):
            self._compare(call, tensor)
            return self._start(call, dist.all_reduce, tensor, _NATIVE_OPS[op])
        pieces = in_one_buffer(tensor, [tensor.shape] * len(self._ranks))
        return _then(self.all_gather(call, tensor, pieces), lambda: fold(pieces, op, tensor))

    def prepare_sum(self, call: Call) -> None:
        return None

    def reduce_scatter(self, call: Call, pieces: Sequence[Tensor], out: Tensor) -> Wait:
        receivers = [rank for rank, piece in enumerate(pieces) if piece.numel()]
        if len(receivers) == 1 and backend_adds(out):
            self._compare(call, out)  # SUMMA's step: no rank should have to hold everyone's block
            total = pieces[receivers[0]].clone()
            wait = self._start(call, dist.reduce, total, group_dst=receivers[0])
            return _then(wait, lambda: out.numel() and out.copy_(total))
        # gloo's own reduce-scatter is an all-reduce, which sends twice as much.
        if _are_alike(pieces) and backend_adds(out) and not out.is_cpu:
            self._compare(call, out)
            return self._start(call, _reduce_scatter, out.view(-1), _joined(pieces))
        arrived = in_one_buffer(out, [out.shape] * len(self._ranks))
        return _then(self.all_to_all(call, pieces, arrived), lambda: fold(arrived, "sum", out))

    def all_gather(self, call: Call, tensor: Tensor, outs: Sequence[Tensor]) -> Wait:
        if not _are_alike(outs) or (whole := as_one(outs)) is None:
            return self.all_to_all(call, [tensor] * len(outs), outs)
        self._compare(call, tensor)
        return self._start(call, _all_gather, as_bytes(whole), as_bytes(tensor))

    def all_to_all(self, call: Call, pieces: Sequence[Tensor], outs: Sequence[Tensor]) -> Wait:
        self._compare(call, pieces[0])
        sending, receiving = [p.nbytes for p in pieces], [out.nbytes for out in outs]
        sent, whole = as_bytes(_joined(pieces)), as_one(outs)
        arrived = sent.new_empty(sum(receiving)) if whole is None else as_bytes(whole)
        wait = self._start(call, dist.all_to_all_single, arrived, sent, receiving, sending)

        def copy_out() -> None:
            for out, piece in zip(outs, arrived.split(receiving), strict=True):
                as_bytes(out).copy_(piece)

        return _then(wait, copy_out) if whole is None else wait

    def broadcast(self, call: Call, tensor: Tensor, source: int) -> Wait:
        self._compare(call, tensor)
        return self._start(call, dist.broadcast, as_bytes(tensor), group_src=source)


def _are_alike(pieces: Sequence[Tensor]) -> bool:
    return all(piece.numel() == pieces[0].numel() > 0 for piece in pieces)


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    whole = as_one(pieces)
    if whole is None:
        whole = torch.cat([as_bytes(piece) for piece in pieces])
    return whole.view(pieces[0].dtype) if whole.numel() else whole
