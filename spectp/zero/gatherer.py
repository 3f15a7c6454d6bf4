"""Gathers ZeRO-3's parameters when an op reads them, and keeps only the last few."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.pieces import take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import has_changed, may_look_at
from spectp.errors import RankError
from spectp.spec.mesh import DP
from spectp.tensor import data_axis
from spectp.tensor.wrapper import assemble
from spectp.zero.negotiation import Need, Vote, negotiator_for
from spectp.zero.partition import Share, buckets, share_of, start_gather
from spectp.zero.reducer import reducer_for

BUNDLE_ELEMENTS = 2**18  # smaller parameters travel together, up to this many elements
_KEPT_BUNDLES = 2


def identity(value: object) -> tuple[int, object]:
    """Equal only for the same object, even if a later one gets its id. It keeps nothing alive."""
    return id(value), weakref.ref(value)


class _Bundle(NamedTuple):
    """Parameters that travel together, and the dtype in which they do; None for their own."""

    parameters: list[Any]
    shares: list[Share]
    dtype: torch.dtype | None

    def state(self) -> list[Any]:
        return [(identity(p._local), _torch.version(p._local)) for p in self.parameters]


class _Copy(NamedTuple):
    bundle: int
    state: list[Any]
    wholes: Callable[[], list[Tensor]]  # waits for them


class Gatherer:
    def __init__(self, pg: ProcessGroup, dtype: torch.dtype | None, serial: int) -> None:
        self._pg, self._axis, self.dtype, self.serial = pg, pg.axis(DP), dtype, serial
        self._negotiator = negotiator_for(pg)
        self._negotiator.lenders[serial] = self
        self._bundles: dict[int, _Bundle] = {}
        # Large parameters apart from small ones, which serve many layers and must stay longer.
        self._kept: list[OrderedDict[int, _Copy]] = [OrderedDict(), OrderedDict()]
        self._ahead: _Copy | None = None
        self._successors: dict[tuple[int, bool], int] = {}
        self._last, self._task = -1, -1

    def serve(self, parameters: Sequence[Any]) -> None:
        """From now on these, and no others. Views that were borrowed earlier still work."""
        self.forget()
        self._successors.clear()
        number = max(self._bundles, default=-1) + 1
        self._bundles = {}
        for bucket in buckets(parameters, lambda parameter: parameter, BUNDLE_ELEMENTS):
            shares: Any = [share_of(parameter, self._pg) for parameter in bucket]
            dtype = self.dtype if bucket[0].is_floating_point() else None
            self._bundles[number] = _Bundle(bucket, shares, dtype)
            self._bundles[number + 1] = _Bundle(bucket, shares, None)
            for position, parameter in enumerate(bucket):
                parameter._gatherer = partial(self._read, number, position)
                parameter._compute_dtype = dtype
            number += 2

    def _read(self, number: int, position: int, dtype: torch.dtype) -> Tensor | None:
        """None for a view from before `serve`, and outside a pass, where nothing may be kept."""
        if number not in self._bundles or not (data_axis.forward or _torch.in_backward()):
            return None
        number += self._bundles[number].dtype not in (None, dtype)  # that one would be rounded
        meta = self._bundles[number].parameters[position]._meta
        local = self._fetch(number, position)[position].to(dtype)
        return assemble(local, meta.layout.without(DP), self._pg, meta.order, meta.compute)

    def _is_fresh(self, copy: _Copy, position: int) -> bool:
        bundle = self._bundles[copy.bundle]
        shard, (_, dim, cut) = bundle.parameters[position]._local, bundle.shares[position]
        if copy.state != bundle.state() or not may_look_at(shard):
            return copy.state == bundle.state()
        return not has_changed(shard, take(copy.wholes()[position], dim, cut, self._axis.rank))

    def _fetch(self, number: int, position: int) -> list[Tensor]:
        backward = _torch.in_backward()
        if backward and self._task != _torch.graph_task():
            self._task = _torch.graph_task()
            _torch.after_backward(self.forget)
            reducer_for(self._pg).meet_at_end_of_backward()
        is_small = len(self._bundles[number].parameters) > 1
        kept = self._kept[is_small]
        if number not in kept or not self._is_fresh(kept[number], position):
            was_written = kept.pop(number, None) is not None
            while len(kept) >= (_KEPT_BUNDLES if is_small else 1):
                kept.popitem(last=False)
            self._successors[self._last, backward], self._last = number, number
            ahead, following = self._ahead, self._successors.get((number, backward), -1)
            is_ahead = bool(ahead and ahead.bundle == number and self._is_fresh(ahead, position))
            wish = self.serial, number, following, is_ahead, was_written
            kept[number] = self._negotiator.obtain(Vote(Need.WEIGHTS, backward, *wish))
        kept.move_to_end(number)
        return kept[number].wholes()

    def _start(self, number: int) -> _Copy:
        parameters, shares, dtype = bundle = self._bundles[number]
        pieces = [p._local.to(dtype or p._meta.dtype) for p in parameters]
        pending: list[Any] = [start_gather(pieces, shares, self._axis, f"weights {number}")]

        def wholes() -> list[Tensor]:
            if callable(pending[0]):  # it holds the buffers, which can go then
                pending[0] = pending[0]()
            return pending[0]

        return _Copy(number, bundle.state(), wholes)

    def bring(self, bundle: int, votes: list[Vote]) -> _Copy:
        """A collective, for whichever ranks have asked."""
        wishes = {(vote.need, vote.model, vote.bundle) for vote in votes}
        if len(wishes) > 1 and any(vote.was_written for vote in votes):
            raise RankError(
                "a ZeRO-3 parameter was written to in the middle of a pass, and only some data "
                "ranks have noticed. Write to it on all of them, or between passes"
            )
        ahead = self._finish_prefetch()
        is_ahead = len(wishes) == 1 and all(vote.is_prefetched for vote in votes)
        copy = ahead if ahead and is_ahead else self._start(bundle)
        whole, following = copy.wholes()[0], {vote.following for vote in votes}
        # NCCL may deadlock if the tensor axis communicates while this gather is under way.
        may_overlap = self._axis.size > 1 and (whole.is_cpu or self._pg.mesh.tp == 1)
        is_agreed = len(wishes) == len(following) == 1 and min(following) >= 0
        if is_agreed and may_overlap and self._axis.transport(whole).asynchronous:
            self._ahead = self._start(min(following))
        return copy

    def _finish_prefetch(self) -> _Copy | None:
        ahead, self._ahead = self._ahead, None
        if ahead:
            ahead.wholes()
        return ahead

    def forget(self) -> None:
        for kept in self._kept:
            kept.clear()
        self._last, self._task = -1, -1
        self._finish_prefetch()

    def end_forward(self) -> None:
        self._negotiator.obtain(Vote(Need.END_OF_FORWARD, False))
        self.forget()
