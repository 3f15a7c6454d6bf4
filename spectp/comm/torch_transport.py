"""Collectives over torch.distributed: gloo for CPU tensors, NCCL or its like for a device's.

Data that is only moved travels as bytes, so every dtype works. Pieces of unequal size go through
`all_to_all_single` on gloo. NCCL would make that a message between every pair of ranks, so there
they are padded to fit its own all-gather and reduce-scatter. As NCCL asks, every buffer is
contiguous and on the payload's device. Each stays alive until its work has been waited for, which
on a device only makes the present stream wait for NCCL's.

On mismatched collectives gloo aborts the process and NCCL hangs. So the ranks first compare what
they are about to do, or where that would make the hosts wait, they log it (`call_log.py`).
"""

import enum
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spectp import devices
from spectp.comm.call_log import CallLog
from spectp.comm.host_messages import HostMessages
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
from spectp.interruption import release_overdue_signals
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
    BACKGROUND = enum.auto()  # messages of a second thread
    INTERRUPT = enum.auto()  # messages of a signal handler


class Line(NamedTuple):
    """One group of ranks on the connections that carry the hosts' messages."""

    ranks: tuple[int, ...]
    places: tuple[int, ...]  # of the ranks, in the group behind `messages`
    messages: HostMessages
    tag: int

    @property
    def name(self) -> str:
        return f"connection {self.tag} of rank {self.ranks[0]}"


def backend_adds(tensor: Tensor) -> bool:
    return tensor.dtype in (_GLOO_DTYPES if tensor.is_cpu else _DEVICE_DTYPES)


def _then(wait: Wait, afterwards: Wait) -> Wait:
    return lambda: (wait(), afterwards())


class TorchTransport:
    """A `Transport` over one torch group. Its collectives run beside the computation."""

    name = "torch"
    asynchronous = True

    def __init__(
        self,
        line: Line,
        watchdog: Watchdog,
        timeout: float,
        channel: Channel,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """Without a `group`, it carries messages and no tensors."""
        self.group, self._watchdog, self._timeout, self._channel = group, watchdog, timeout, channel
        self._line, self._ranks, self._name = line, line.ranks, line.name
        self.order = CollectiveOrder(watchdog)
        self.log: CallLog | None = None
        # Off by default, because comparing calls makes the hosts wait for each other.
        self.compares_on_devices = False
        self._used_on_devices: set[object] = set()
        watchdog.entered.setdefault(self._name, 0)

    def _enter(self, call: Call) -> int:
        """Returns the collective's number."""
        # After an alarm the ranks are out of step for good, and gloo would abort the process.
        if self._watchdog.has_failure(()):
            self._watchdog.raise_failure(call)
        self._watchdog.entered[self._name] = number = self._watchdog.entered[self._name] + 1
        return number

    def _start(self, call: Call, collective: Any, *buffers: Any, **options: Any) -> Wait:
        """Starts one of torch.distributed's collectives, and returns the way to wait for it."""
        assert self.group is not None
        if not buffers[0].is_cpu:
            self._before_device_call(call, collective)
        number = self._enter(call)
        work = collective(*buffers, group=self.group, async_op=True, **options)

        def poll() -> bool:
            with suppress(RuntimeError):
                work.wait(_POLL)
            return work.is_completed()

        def wait() -> None:
            if buffers[0].is_cpu:
                return self._wait(poll, work.wait, call, number, patient=False)
            self._watchdog.awaited[self._name] = number
            work.wait()
            if not devices.is_capturing():
                self._watchdog.expect(self._name, self._ranks, self._timeout, call)

        return wait

    def _before_device_call(self, call: Call, collective: object) -> None:
        # NCCL allocates buffers on the first use of each algorithm, and cannot ask torch for room.
        if collective not in self._used_on_devices and not devices.is_capturing():
            self._used_on_devices.add(collective)
            devices.release_cached_memory()
        if self.log is not None:
            self.log.add(call, encoded(call))

    def connect_devices(self) -> None:
        """A collective. Makes NCCL's communicator now, rather than when memory may be full."""
        if not self._used_on_devices:
            tensor = torch.zeros(1, dtype=torch.float32, device=devices.own())
            self.all_reduce(Call("connecting the devices", (1,), tensor.dtype), tensor, "sum")()

    def _wait(
        self, poll: Callable[[], bool], result: Wait, call: Call, number: int, patient: bool
    ) -> Any:
        """Waits in short intervals, so that Ctrl-C and the watchdog's reports get through.

        Only a message is `patient` with a compiling rank: a tensor meets gloo's own timeout.
        """
        watchdog, deadline, failed_since = self._watchdog, time.monotonic() + self._timeout, None
        while not poll():
            release_overdue_signals()
            now = time.monotonic()
            if self._channel in (Channel.MAIN, Channel.AGREED):
                watchdog.note_wait(self._name, number, call)
            if watchdog.has_failure(self._ranks):
                failed_since = failed_since or now  # what a rank sent before it left may yet arrive
                if now - failed_since > _GRACE_SECONDS:
                    watchdog.raise_failure(call)
            elif now > deadline:
                watchdog.check_stall(self._name, self._ranks, self._timeout, call, patient)
                deadline = time.monotonic() + self._timeout
            elif self._channel is Channel.AGREED:
                watchdog.check_deadlock()
            elif self._channel is Channel.INTERRUPT:
                watchdog.check_can_interrupt(self._name, call)
        try:
            return result()
        except RuntimeError:
            time.sleep(POLL_SECONDS)  # gloo may see a connection close before the watchdog does.
            if watchdog.has_failure(self._ranks):
                watchdog.raise_failure(call)
            raise

    def _compare(self, call: Call, tensor: Tensor) -> None:
        is_wanted = tensor.is_cpu or self.compares_on_devices or debugging()
        if is_wanted and self._channel is not Channel.AGREED:
            self.exchange(call, b"")

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        mine = encoded(call) + message.ljust(MESSAGE_BYTES)
        found = self.exchange_long(call, mine, [len(mine)] * len(self._ranks))
        if len(set(calls := [one[:CALL_BYTES] for one in found])) > 1:
            raise mismatch(self._ranks, calls)
        return [one[CALL_BYTES : CALL_BYTES + len(message)] for one in found]

    def exchange_long(self, call: Call, data: bytes, lengths: Sequence[int]) -> list[bytes]:
        line, number = self._line, self._enter(call)
        work = line.messages.start_all_gather(line.places, line.tag, data, lengths)

        def poll() -> bool:
            with suppress(futures.TimeoutError):
                work.exception(POLL_SECONDS)
            return work.done()

        return self._wait(poll, work.result, call, number, patient=True)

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
        """Uses a reduce for a single receiver, NCCL's reduce-scatter, or else an all-to-all."""
        receivers = [rank for rank, piece in enumerate(pieces) if piece.numel()]
        if len(receivers) == 1 and backend_adds(out):
            self._compare(call, out)  # SUMMA's step: no rank should have to hold everyone's block
            total = pieces[receivers[0]].clone()
            wait = self._start(call, dist.reduce, total, group_dst=receivers[0])
            return _then(wait, lambda: out.numel() and out.copy_(total))
        # gloo's own reduce-scatter is an all-reduce, which sends twice as much.
        if receivers and backend_adds(out) and not out.is_cpu:
            self._compare(call, out)
            if _are_alike(pieces):
                return self._start(call, _reduce_scatter, out.view(-1), _joined(pieces))
            total = out.new_empty(longest := max(piece.numel() for piece in pieces))
            wait = self._start(call, _reduce_scatter, total, _padded(pieces, longest))
            return _then(wait, lambda: out.view(-1).copy_(total[: out.numel()]))
        arrived = in_one_buffer(out, [out.shape] * len(self._ranks))
        return _then(self.all_to_all(call, pieces, arrived), lambda: fold(arrived, "sum", out))

    def all_gather(self, call: Call, tensor: Tensor, outs: Sequence[Tensor]) -> Wait:
        whole, longest = as_one(outs), max(out.nbytes for out in outs)
        if whole is not None and _are_alike(outs):
            self._compare(call, tensor)
            return self._start(call, _all_gather, as_bytes(whole), as_bytes(tensor))
        if tensor.is_cpu or whole is None or not longest:
            return self.all_to_all(call, [tensor] * len(outs), outs)
        self._compare(call, tensor)
        sent = _padded([as_bytes(tensor)], longest)
        wait = self._start(call, _all_gather, arrived := sent.new_empty(len(outs) * longest), sent)
        pieces = [row[: out.nbytes] for row, out in zip(arrived.split(longest), outs, strict=True)]
        return _then(wait, lambda: torch.cat(pieces, out=as_bytes(whole)))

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


def _padded(pieces: Sequence[Tensor], length: int) -> Tensor:
    """The pieces one after another, each filled up to `length` elements with zeros."""
    zeros = pieces[0].new_zeros(length - min(piece.numel() for piece in pieces))
    return torch.cat([part for p in pieces for part in (p.view(-1), zeros[: length - p.numel()])])


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    whole = as_one(pieces)
    if whole is None:
        whole = torch.cat([as_bytes(piece) for piece in pieces])
    return whole.view(pieces[0].dtype) if whole.numel() else whole
