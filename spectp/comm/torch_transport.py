"""Collectives over torch.distributed: gloo for CPU tensors, NCCL for CUDA ones.

Data that is only moved travels as bytes, so every dtype works; pieces of unequal size go through
`all_to_all_single`, the one collective that takes them on both backends. As NCCL asks, every buffer
is contiguous and on the payload's device, and every work is waited for, which orders the streams
and lets torch release the buffers.

On mismatched collectives gloo aborts the process and NCCL hangs, so the ranks first compare what
they are about to do, in a message of fixed size.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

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
from spectp.comm.turns import Turn
from spectp.comm.watch import POLL_SECONDS, Watch
from spectp.interruption import stop_holding_up
from spectp.settings import debugging

_NATIVE_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_NATIVE_DTYPES = {torch.float32, torch.float64, torch.int32, torch.int64}
_CUDA_DTYPES = _NATIVE_DTYPES | {torch.float16, torch.bfloat16}
_POLL = timedelta(seconds=POLL_SECONDS)
_GRACE_SECONDS = 1.0


class TorchTransport:
    name = "torch"
    asynchronous = True

    def __init__(self, group: dist.ProcessGroup, watch: Watch, timeout: float) -> None:
        self.group, self._watch, self._timeout = group, watch, timeout
        self._ranks = dist.get_process_group_ranks(group)
        self._channel, self.turn = f"{self.name} {group.group_name}", Turn(watch)
        self.compares_for_nccl = False  # it would make the hosts wait for each other
        self._has_nccl = "nccl" in dist.get_backend_config(group)
        watch.entered[self._channel] = 0

    def _start(
        self, call: Call, collective: Any, tensor: torch.Tensor, *args: Any, **kw: Any
    ) -> Wait:
        if self._watch.has_news(()):  # the ranks are out of step for good, which gloo aborts on
            self._watch.raise_news(call)
        self._watch.entered[self._channel] += 1
        work = collective(tensor, *args, group=self.group, async_op=True, **kw)
        if tensor.is_cuda and self._has_nccl:
            return work.wait  # it orders the streams and returns; NCCL keeps its own timeout
        return lambda: self._wait(work, call)

    def _wait(self, work: dist.Work, call: Call) -> None:
        """Waits in short spells, between which Ctrl-C and news of other ranks get through."""
        deadline, news_since = time.monotonic() + self._timeout, None
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(_POLL)
                return
            stop_holding_up()
            now = time.monotonic()
            if self._watch.has_news(self._ranks):
                news_since = news_since or now  # what a rank sent before it left may yet arrive
                if now - news_since > _GRACE_SECONDS:
                    self._watch.raise_news(call)
            elif now > deadline:  # no patience: the backend's own timeout follows shortly
                self._watch.check_stall(self._channel, self._ranks, self._timeout, str(call), False)
        try:
            work.wait()
        except RuntimeError:
            time.sleep(POLL_SECONDS)  # gloo may see a connection close before the watch does
            if self._watch.has_news(self._ranks):
                self._watch.raise_news(call)
            raise

    def _compare(self, call: Call, tensor: torch.Tensor) -> None:
        if not (tensor.is_cuda and self._has_nccl) or self.compares_for_nccl or debugging():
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

    def all_reduce(self, call: Call, tensor: torch.Tensor, op: str) -> None:
        native = _CUDA_DTYPES if tensor.is_cuda else _NATIVE_DTYPES
        # The backends' own max and min may drop a NaN.
        if tensor.dtype in native and (op == "sum" or not tensor.is_floating_point()):
            self._compare(call, tensor)
            self._start(call, dist.all_reduce, tensor, _NATIVE_OPS[op])()
        else:
            pieces = [torch.empty_like(tensor) for _ in self._ranks]
            self.all_gather(call, tensor, pieces)()
            fold(pieces, op, tensor)

    def prepare_sum(self, call: Call) -> None:
        return None

    def reduce_scatter(self, call: Call, pieces: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        receivers = [rank for rank, piece in enumerate(pieces) if piece.numel()]
        if len(receivers) == 1 and out.dtype in (_CUDA_DTYPES if out.is_cuda else _NATIVE_DTYPES):
            self._compare(call, out)  # SUMMA's step: no rank should have to hold everyone's block
            total = pieces[receivers[0]].clone()
            self._start(call, dist.reduce, total, group_dst=receivers[0])()
            if out.numel():
                out.copy_(total)
            return
        arrived = [torch.empty_like(out) for _ in self._ranks]
        self.all_to_all(call, pieces, arrived)
        fold(arrived, "sum", out)

    def all_gather(self, call: Call, tensor: torch.Tensor, outs: Sequence[torch.Tensor]) -> Wait:
        if any(out.numel() != tensor.numel() for out in outs) or not tensor.numel():
            return self._start_all_to_all(call, [tensor] * len(outs), outs)
        self._compare(call, tensor)
        targets = [as_bytes(out) for out in outs]
        return self._start(
            call, lambda t, **kw: dist.all_gather(targets, t, **kw), as_bytes(tensor)
        )

    def all_to_all(
        self, call: Call, pieces: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]
    ) -> None:
        self._start_all_to_all(call, pieces, outs)()

    def _start_all_to_all(
        self, call: Call, pieces: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]
    ) -> Wait:
        self._compare(call, pieces[0])
        sending, receiving = [p.nbytes for p in pieces], [out.nbytes for out in outs]
        packed = torch.cat([as_bytes(piece) for piece in pieces])
        if not self._has_nccl:
            packed = packed.cpu()  # gloo's all-to-all is only sure to take CPU tensors
        arrived = packed.new_empty(sum(receiving))
        wait = self._start(call, dist.all_to_all_single, arrived, packed, receiving, sending)

        def finish() -> None:
            wait()
            for out, piece in zip(outs, arrived.split(receiving), strict=True):
                as_bytes(out).copy_(piece)

        return finish

    def broadcast(self, call: Call, tensor: torch.Tensor, source: int) -> None:
        self._compare(call, tensor)
        self._start(call, dist.broadcast, as_bytes(tensor), group_src=source)()
