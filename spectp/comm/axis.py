"""The collectives along one mesh axis, on plain tensors and outside autograd."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy
import torch
import torch.distributed as dist

from spectp import _torch
from spectp.comm import call_log
from spectp.comm.call_log import CHECKSUM_BYTES, CallLog
from spectp.comm.pieces import (
    in_one_buffer,
    join,
    landing_places,
    packed,
    resized,
    split_into,
    take,
)
from spectp.comm.records import CollectiveRecord, open_logs
from spectp.comm.transport import MESSAGE_BYTES, Call, PreparedSum, Transport, Wait, done
from spectp.errors import RankError, ShardError, different_calls
from spectp.spec.cut import Cut

_SHORT_BYTES = MESSAGE_BYTES - CHECKSUM_BYTES


def _check_length(tensor: torch.Tensor, dim: int, length: int) -> None:
    """Transports move bytes, and would drop those that a wrong cut leaves over."""
    if tensor.shape[dim] != length:
        raise ShardError(
            f"a collective's cut gives dim {dim} a length of {length} on this rank, but the "
            f"tensor's shape is {tuple(tensor.shape)}"
        )


def _run_ordered(transport: Transport, method: str, call: Call, *args: Any) -> Any:
    return transport.order.run(call, getattr(transport, method), call, *args)


def _run_and_wait(transport: Transport, method: str, call: Call, *args: Any) -> Wait:
    transport.order.run(call, lambda: getattr(transport, method)(call, *args)())
    return done


class Axis:
    """The ranks that differ from this one along one axis. All results are equal on all of them."""

    def __init__(
        self,
        name: str,
        ranks: tuple[int, ...],
        rank: int,
        cpu: Transport | None = None,
        device: Transport | None = None,
        group: dist.ProcessGroup | None = None,
        logs: Sequence[CallLog] = (),
    ) -> None:
        """`logs` are those of the devices' connections among `ranks`, which `exchange` compares."""
        self.name, self.ranks, self.group = name, ranks, group
        self.rank, self.size = ranks.index(rank), len(ranks)
        self._cpu, self._device, self.logs = cpu, device, logs
        self._exchange_code = f"an exchange of {self.size} from {ranks[0]}".encode()
        self._prepared_sum = lru_cache(maxsize=64)(self._prepare_sum)

    def transport(self, tensor: torch.Tensor | None = None) -> Transport:
        transport = self._cpu if tensor is None or tensor.is_cpu else self._device
        if transport is None:
            raise ShardError("a simulated group counts traffic on meta tensors; it moves no data")
        return transport

    def _run(
        self, call: Call, tensor: torch.Tensor, received: float, *args: Any, waits: bool = True
    ) -> Wait:
        """Hands a collective that brings this rank `received` elements to the transport."""
        for log in open_logs:
            log.append(CollectiveRecord(call.kind, round(received * tensor.itemsize), self.name))
        if tensor.is_meta:
            return done
        run = _run_and_wait if waits else _run_ordered
        if not _torch.profiler_enabled():
            return run(self.transport(tensor), call.kind, call, *args)
        with torch.profiler.record_function(f"spectp::{call.kind}"):
            return run(self.transport(tensor), call.kind, call, *args)

    def all_reduce(
        self, tensor: torch.Tensor, op: str = "sum", overwrite: bool = False
    ) -> torch.Tensor:
        """Reduces with "sum", "max" or "min". With `overwrite`, the result may be `tensor`."""
        is_usual = op == "sum" and tensor.is_cpu and not (open_logs or _torch.profiler_enabled())
        if is_usual and (prepared := self._prepared_sum(tensor.shape, tensor.dtype)):
            return prepared(tensor, overwrite)
        if not overwrite:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        if self.size > 1:
            tensor = packed(tensor)
            self.start_all_reduce(tensor, op, waits=True)
        return tensor

    def start_all_reduce(self, tensor: torch.Tensor, op: str = "sum", waits: bool = False) -> Wait:
        """Starts to reduce a contiguous tensor in place."""
        received = tensor.numel() * 2 * (self.size - 1) / self.size
        call = Call("all_reduce", tensor.shape, tensor.dtype, op)
        return self._run(call, tensor, received, tensor, op, waits=waits)

    def _prepare_sum(self, shape: torch.Size, dtype: torch.dtype) -> PreparedSum | None:
        call = Call("all_reduce", shape, dtype, "sum")
        prepared = self.transport().prepare_sum(call) if self.size > 1 else None
        return prepared and partial(self.transport().order.run, call, prepared)

    def gather_into(self, piece: torch.Tensor, outs: Sequence[torch.Tensor], call: Call) -> Wait:
        """Starts to fill the contiguous `outs`, one for each rank's piece."""
        received = sum(out.numel() for out in outs) - piece.numel()
        return self._run(call, piece, received, packed(piece), outs, waits=False)

    def start_all_gather(
        self, piece: torch.Tensor, dim: int, cut: Cut, detail: str = ""
    ) -> Callable[[], torch.Tensor]:
        """`all_gather` in two steps: call the result to get the tensor."""
        _check_length(piece, dim, cut.sizes[self.rank])
        if self.size == 1:
            return piece.clone
        shape = resized(piece.shape, dim, cut.size)
        whole = piece.new_empty(shape)
        direct = landing_places(whole, dim, cut)
        outs = direct or split_into(whole.view(-1), [resized(shape, dim, n) for n in cut.sizes])
        wait = self.gather_into(piece, outs, Call("all_gather", shape, piece.dtype, detail))

        def finish() -> torch.Tensor:
            wait()
            return whole if direct else join(outs, dim, cut)

        return finish

    def all_gather(self, piece: torch.Tensor, dim: int, cut: Cut) -> torch.Tensor:
        return self.start_all_gather(piece, dim, cut, f"dim {dim}")()

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's `tensor`, along a new first dim."""
        return self.all_gather(tensor.unsqueeze(0), 0, Cut.even(self.size, self.size))

    def reduce_pieces(self, pieces: Sequence[torch.Tensor], call: Call) -> torch.Tensor:
        """The sum of the pieces that the ranks hold for this one."""
        return self.start_reduce_pieces(pieces, call, waits=True)[0]

    def start_reduce_pieces(
        self, pieces: Sequence[torch.Tensor], call: Call, waits: bool = False
    ) -> tuple[torch.Tensor, Wait]:
        out = pieces[0].new_empty(pieces[self.rank].shape)
        received, sent = out.numel() * (self.size - 1), [packed(piece) for piece in pieces]
        return out, self._run(call, out, received, sent, out, waits=waits)

    def reduce_scatter(self, tensor: torch.Tensor, dim: int, cut: Cut) -> torch.Tensor:
        _check_length(tensor, dim, cut.size)
        if self.size == 1:
            return tensor.clone()
        pieces = [take(tensor, dim, cut, rank) for rank in range(self.size)]
        call = Call("reduce_scatter", tensor.shape, tensor.dtype, f"dim {dim}")
        return self.reduce_pieces(pieces, call)

    def all_to_all(
        self, piece: torch.Tensor, old_dim: int, old: Cut, new_dim: int, new: Cut
    ) -> torch.Tensor:
        """Turns this rank's piece under the `old` cut into its piece under the `new` one."""
        _check_length(piece, old_dim, old.sizes[self.rank])
        if self.size == 1:
            return piece.clone()
        whole = resized(piece.shape, old_dim, old.size)
        shape = resized(whole, new_dim, new.sizes[self.rank])
        if old_dim == new_dim:
            old, new = old.restricted(new.ranges(self.rank)), new.restricted(old.ranges(self.rank))
        pieces = [packed(take(piece, new_dim, new, rank)) for rank in range(self.size)]
        outs = in_one_buffer(piece, [resized(shape, old_dim, size) for size in old.sizes])
        received = sum(out.numel() for out in outs) - outs[self.rank].numel()
        call = Call("all_to_all", whole, piece.dtype, f"dim {old_dim} to {new_dim}")
        self._run(call, piece, received, pieces, outs)
        return join(outs, old_dim, old)

    def exchange_rows(
        self, rows: torch.Tensor, sent: Sequence[int], received: Sequence[int], detail: str
    ) -> torch.Tensor:
        """Sends each rank in turn its number of `rows`. Returns what arrives, in rank order."""
        _check_length(rows, 0, sum(sent))
        arrived = rows.new_empty(resized(rows.shape, 0, sum(received)))
        incoming = (len(arrived) - received[self.rank]) * rows.shape[1:].numel()
        call = Call("all_to_all", rows.shape[1:], rows.dtype, detail)
        self._run(call, rows, incoming, packed(rows).split(sent), arrived.split(received))
        return arrived

    def broadcast_(self, tensor: torch.Tensor, source: int = 0) -> torch.Tensor:
        """Overwrites `tensor` with that of the rank at position `source`."""
        if self.size > 1:
            buffer = packed(tensor)
            call = Call("broadcast", tensor.shape, tensor.dtype, f"from {self.ranks[source]}")
            self._run(call, tensor, tensor.numel() * (self.rank != source), buffer, source)
            if buffer is not tensor and self.rank != source:
                tensor.copy_(buffer)
        return tensor

    def exchange(self, purpose: str, message: bytes) -> list[bytes]:
        """Every rank's `message`: at most 120 bytes, and the same length on all."""
        if self.size == 1:
            return [message]
        if not self.logs:
            return self._exchange(purpose, message)
        for log in self.logs:  # the transport compares the purposes itself
            log.add(purpose, self._exchange_code)
        found = self._exchange(purpose, message + call_log.packed_residue(self.logs))
        if not call_log.logs_agree([one[len(message) :] for one in found]):
            self._refuse_different_calls()
        return [one[: len(message)] for one in found]

    def _exchange(self, purpose: str, message: bytes) -> list[bytes]:
        call = Call(purpose, (len(message),), torch.uint8)
        return _run_ordered(self.transport(), "exchange", call, message)

    def _refuse_different_calls(self) -> None:
        """Raises on all ranks, unless only the lengths of partial logs differ."""
        unlogged, own = Axis(self.name, self.ranks, self.ranks[self.rank], self._cpu), self.logs
        found = unlogged.exchange_json("differing calls", {log.name: log.summary for log in own})
        by_name = defaultdict[str, dict[int, call_log.Summary]](dict)
        for place, summaries in enumerate(found):
            for name, summary in summaries.items():
                by_name[name][place] = call_log.Summary(*summary)
        for name, line in by_name.items():
            log, first = next((log for log in own if log.name == name), None), min(line)
            other = next((place for place in line if line[place][:2] != line[first][:2]), None)
            counts = {summary.calls for summary in line.values()}
            if len(counts) > 1 and any(summary.is_partial for summary in line.values()):
                if log is not None:
                    log.start_over(max(counts))
            elif other is not None:
                mine = log and log.latest()
                entries = {
                    self.ranks[place]: unlogged.broadcast_json("differing calls", mine, place)
                    for place in (first, other)
                }
                last = {rank: f"call number {calls[-1][0]}" for rank, calls in entries.items()}
                raise RankError(call_log.first_difference(entries) or different_calls(last))

    def union(self, purpose: str, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has set it."""
        found = set(self.union_of(purpose, [i for i, flag in enumerate(flags) if flag], len(flags)))
        return [index in found for index in range(len(flags))]

    def union_of(self, purpose: str, indices: Sequence[int], count: int) -> list[int]:
        """The indices below `count` that any rank has named, in ascending order."""
        flags = numpy.zeros(count, dtype=bool)
        flags[list(indices)] = True
        bits = numpy.packbits(flags).tobytes()
        exchange = self.exchange if len(bits) <= _SHORT_BYTES else self.exchange_bytes
        found = exchange(f"{purpose} [{count}]", bits)
        merged = numpy.bitwise_or.reduce([numpy.frombuffer(one, numpy.uint8) for one in found])
        return numpy.flatnonzero(numpy.unpackbits(merged, count=count)).tolist()

    def exchange_bytes(self, purpose: str, data: bytes) -> list[bytes]:
        """Every rank's `data`, of any length."""
        if self.size == 1:
            return [data]
        found = self.exchange(purpose, len(data).to_bytes(8, "big"))
        if not any(lengths := [int.from_bytes(length, "big") for length in found]):
            return [b""] * self.size
        call = Call(purpose, (), torch.uint8)
        return _run_ordered(self.transport(), "exchange_long", call, data, lengths)

    def broadcast_bytes(self, purpose: str, data: bytes, source: int = 0) -> bytes:
        """The `data` of the rank at position `source`."""
        return self.exchange_bytes(purpose, data if self.rank == source else b"")[source]

    def broadcast_json(self, purpose: str, value: Any, source: int = 0) -> Any:
        text = json.dumps(value if self.rank == source else None)
        return json.loads(self.broadcast_bytes(purpose, text.encode(), source))

    def exchange_json(self, purpose: str, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        return list(map(json.loads, self.exchange_bytes(purpose, json.dumps(value).encode())))
