"""Collectives for CPU ranks on one host.

A collective is a series of *rounds*. In each, a rank fills its own slot, signals every peer, waits
for their signals and reads their slots. Each rank has two slots and uses them in turn: it refills
one only after the next round, by which time every peer has finished reading it. The signals are
POSIX semaphores, which also order the memory accesses.
"""

import ctypes
import mmap
import os
import time
from collections.abc import Sequence
from functools import lru_cache

import torch

from spectp.comm import segment
from spectp.comm.axis import Axis
from spectp.comm.ordering import CollectiveOrder
from spectp.comm.raw_memory import libc, memory_of
from spectp.comm.transport import (
    CALL_BYTES,
    MESSAGE_BYTES,
    Call,
    PreparedSum,
    Wait,
    as_bytes,
    done,
    encoded,
    fold,
    mismatch,
)
from spectp.comm.watchdog import POLL_SECONDS, Watchdog
from spectp.interruption import release_overdue_signals

SLOT_BYTES = 1 << 20  # larger payloads go in pieces, which stay in the cache
_HEADER_BYTES = CALL_BYTES + MESSAGE_BYTES
_SPINS = 400  # about 0.1 ms, after which other processes are offered the core
# A virtual machine that sleeps may get its core back late, and then its peers fall asleep too.
_AWAKE_SECONDS = 0.5
_TWO_PHASE_BYTES = 1 << 16


class SharedMemory:
    """A `Transport`. Each of its collectives has ended by the time that it returns."""

    name = "shared memory"
    asynchronous = False

    @classmethod
    def connect(
        cls, axis: Axis, watchdog: Watchdog, timeout: float, spin: bool
    ) -> "SharedMemory | None":
        """None on every rank of `axis`, unless all can map the same memory."""
        size = _first_header(axis.size) + 2 * axis.size * (_HEADER_BYTES + SLOT_BYTES)
        memory = segment.share(axis, size, semaphores=axis.size**2)
        return None if memory is None else cls(memory, axis, watchdog, timeout, spin)

    def __init__(
        self, memory: mmap.mmap, axis: Axis, watchdog: Watchdog, timeout: float, spin: bool
    ) -> None:
        self._memory, self._watchdog, self._timeout = memory, watchdog, timeout
        self._ranks, me, count = axis.ranks, axis.rank, axis.size
        self._me, self._count, self._name = me, count, f"{self.name} {self._ranks} {timeout}"
        watchdog.entered[self._name] = 0
        self._others = [rank for rank in range(count) if rank != me]
        self._outgoing = [segment.semaphore_at(memory, me * count + to) for to in self._others]
        self._incoming = [segment.semaphore_at(memory, by * count + me) for by in self._others]
        self._post, self._take = libc().sem_post, libc().sem_trywait
        self._spins, self._awake = (range(_SPINS), _AWAKE_SECONDS) if spin else (range(1), 0.0)
        self._rounds, self.order = 0, CollectiveOrder(watchdog)
        first, stride = _first_header(count), _HEADER_BYTES + SLOT_BYTES
        self._headers = [
            [first + (parity * count + rank) * stride for rank in range(count)] for parity in (0, 1)
        ]
        self._slots = lru_cache(maxsize=256)(self._view_slots)

    def _view_slots(
        self, parity: int, dtype: torch.dtype, shape: tuple[int, ...] | None = None
    ) -> list[torch.Tensor]:
        """Every rank's slot, flat and whole or as a tensor of `shape`."""
        count = SLOT_BYTES // dtype.itemsize
        with torch.inference_mode(False):  # the views outlive the caller's mode
            slots = [
                torch.frombuffer(self._memory, dtype=dtype, count=count, offset=at + _HEADER_BYTES)
                for at in self._headers[parity]
            ]
            if shape is None:
                return slots
            return [slot[: torch.Size(shape).numel()].view(shape) for slot in slots]

    def _round(self, call: Call, message: bytes = b"", mine: bytes = b"") -> None:
        """Signals the peers, waits for their signals, and checks that all make the same `call`.

        `message` goes along in the header. `mine` is the encoded call, if the caller has that.
        """
        memory, headers = self._memory, self._headers[self._rounds & 1]
        mine = mine or encoded(call)
        start = headers[self._me]
        memory[start : start + CALL_BYTES + len(message)] = mine + message
        self._watchdog.entered[self._name] = self._rounds = self._rounds + 1
        for semaphore in self._outgoing:
            self._post(semaphore)
        take = self._take
        for other, semaphore in zip(self._others, self._incoming):  # noqa: B905
            for _ in self._spins:
                if not take(semaphore):
                    break
            else:
                self._wait(semaphore, self._ranks[other], call)
        for start in headers:
            if memory[start : start + CALL_BYTES] != mine:
                raise mismatch(self._ranks, [memory[at : at + CALL_BYTES] for at in headers])

    def _wait(self, semaphore: ctypes.c_void_p, rank: int, call: Call) -> None:
        """Waits for a slow `rank`: first by yielding the core, and then asleep."""
        start = time.monotonic()
        while time.monotonic() < start + self._awake:
            if not self._take(semaphore):
                return
            os.sched_yield()
        deadline = start + self._timeout
        self._watchdog.note_wait(self._name, self._rounds, call)
        while True:
            # Checked before waiting, because a rank may signal and then exit.
            has_failed = self._watchdog.has_failure([rank])
            if segment.wait_for(semaphore, POLL_SECONDS):
                return
            if has_failed:
                self._watchdog.raise_failure(call)
            release_overdue_signals()
            if time.monotonic() > deadline:
                self._watchdog.check_stall(self._name, self._ranks, self._timeout, call, True)
                deadline = time.monotonic() + self._timeout

    def _messages(self, length: int) -> list[bytes]:
        starts = [at + CALL_BYTES for at in self._headers[~self._rounds & 1]]
        return [self._memory[start : start + length] for start in starts]

    def exchange(self, call: Call, message: bytes) -> list[bytes]:
        self._round(call, message)
        return self._messages(len(message))

    def exchange_long(self, call: Call, data: bytes, lengths: Sequence[int]) -> list[bytes]:
        outs = torch.empty(sum(lengths), dtype=torch.uint8, device="cpu").split(list(lengths))
        memory_of(outs[self._me])[:] = data
        self.all_gather(call, outs[self._me], outs)
        return [bytes(memory_of(out)) for out in outs]

    def all_reduce(self, call: Call, tensor: torch.Tensor, op: str) -> Wait:
        nbytes = tensor.nbytes
        if self._count > 2 and nbytes > _TWO_PHASE_BYTES and op == "sum":
            pieces = tensor.view(-1).tensor_split(self._count)  # each rank adds one piece only
            total = torch.empty_like(pieces[self._me])
            self.reduce_scatter(call, pieces, total)
            return self.all_gather(call, total, pieces)
        step = SLOT_BYTES // tensor.itemsize
        for piece in (tensor,) if nbytes <= SLOT_BYTES else tensor.view(-1).split(step):
            slots = self._slots(self._rounds & 1, piece.dtype, piece.shape)
            slots[self._me].copy_(piece)
            self._round(call)
            fold(slots, op, piece)
        return done

    def prepare_sum(self, call: Call) -> PreparedSum | None:
        if not 0 < torch.Size(call.shape).numel() * call.dtype.itemsize <= _TWO_PHASE_BYTES:
            return None
        by_parity = [self._slots(parity, call.dtype, call.shape) for parity in (0, 1)]
        is_pair = self._count == 2 and call.dtype.is_floating_point and call.dtype.itemsize > 1
        header = call.encode()

        def total(tensor: torch.Tensor, overwrite: bool) -> torch.Tensor:
            slots = by_parity[self._rounds & 1]
            slots[self._me].copy_(tensor)
            self._round(call, b"", header)
            if not is_pair:
                return fold(slots, "sum")
            # Adding two numbers gives the same bits in either order.
            return tensor.add_(slots[1 - self._me]) if overwrite else torch.add(*slots)

        return total

    def all_gather(self, call: Call, tensor: torch.Tensor, outs: Sequence[torch.Tensor]) -> Wait:
        source, targets = as_bytes(tensor), [as_bytes(out) for out in outs]
        for start in range(0, max(1, *map(len, targets)), SLOT_BYTES):
            slots = self._slots(self._rounds & 1, torch.uint8)
            _fill(slots[self._me], source[start : start + SLOT_BYTES])
            self._round(call)
            for rank, target in enumerate(targets):
                if rank != self._me or target.data_ptr() != source.data_ptr():
                    _drain(slots[rank], target[start : start + SLOT_BYTES])
        return done

    def broadcast(self, call: Call, tensor: torch.Tensor, source: int) -> Wait:
        nothing = tensor.new_empty(0)
        outs = [tensor if rank == source else nothing for rank in range(self._count)]
        return self.all_gather(call, outs[self._me], outs)

    def reduce_scatter(self, call: Call, pieces: Sequence[torch.Tensor], out: torch.Tensor) -> Wait:
        pieces, out = [piece.view(-1) for piece in pieces], out.view(-1)
        step = SLOT_BYTES // out.itemsize // (self._count - 1)
        for start in range(0, max(1, *map(len, pieces)), step):
            arrived = self._scatter(call, [piece[start : start + step] for piece in pieces], step)
            target = out[start : start + step]
            fold([piece[: len(target)] for piece in arrived], "sum", target)
        return done

    def all_to_all(
        self, call: Call, pieces: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]
    ) -> Wait:
        pieces, outs = [as_bytes(piece) for piece in pieces], [as_bytes(out) for out in outs]
        step = SLOT_BYTES // (self._count - 1)
        start, longest = 0, 1
        mine = max(map(len, pieces)).to_bytes(8, "big")  # no rank knows every pair's length
        while start < longest:
            arrived = self._scatter(
                call, [piece[start : start + step] for piece in pieces], step, mine
            )
            for piece, out in zip(arrived, outs, strict=True):
                _drain(piece, out[start : start + step])
            start, longest = start + step, int.from_bytes(max(self._messages(8)), "big")
        return done

    def _scatter(
        self, call: Call, pieces: list[torch.Tensor], step: int, message: bytes = b""
    ) -> list[torch.Tensor]:
        """One round that hands piece i to rank i. What arrives is padded at the end."""
        me, slots = self._me, self._slots(self._rounds & 1, pieces[0].dtype)
        for place, rank in enumerate(self._others):
            _fill(slots[me][place * step :], pieces[rank])
        self._round(call, message)
        return [
            pieces[me] if rank == me else slot[(me - (me > rank)) * step :]
            for rank, slot in enumerate(slots)
        ]


def _first_header(count: int) -> int:
    return segment.TOKEN_BYTES + count * count * segment.SEMAPHORE_BYTES


def _fill(slot: torch.Tensor, data: torch.Tensor) -> None:
    slot[: data.shape[0]].copy_(data)


def _drain(slot: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(slot[: target.shape[0]])
