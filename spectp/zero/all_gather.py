"""Gathers ZeRO-3's parameters when an op reads them, and keeps only the last few."""

import weakref
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp import _torch, devices
from spectp.comm.axis import Axis
from spectp.comm.buckets import buckets
from spectp.comm.pieces import take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import has_changed, may_look_at
from spectp.spec.mesh import DP
from spectp.tensor import unshard
from spectp.tensor.wrapper import assemble
from spectp.zero.coordinator import Need, Vote, negotiator_for, weights_name
from spectp.zero.partition import Share, share_of, start_gather
from spectp.zero.prefetch import Errand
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


class _Copy:
    """A bundle that is being gathered, or has been."""

    def __init__(self, number: int, state: list[Any], pieces: Any, shares: Any, axis: Axis) -> None:
        self.bundle, self.state, self._wholes = number, state, list[Tensor]()
        self._finish: Any = start_gather(pieces, shares, axis, f"weights {number}")
        self.is_under_way = axis.size > 1 and axis.transport(pieces[0]).asynchronous

    def wholes(self) -> list[Tensor]:
        if self._finish is not None:  # it holds the buffers, which can go then
            self._wholes, self._finish = self._finish(), None
            self._stream = devices.stream_of(self._wholes[0])
        devices.take_over(self._wholes, self._stream)
        return self._wholes


def _start_gathering(
    owner: "weakref.ref[Gatherer]", number: int, forms: list[Any], shares: Any, axis: Axis
) -> _Copy:
    """A routine keeps no model alive. For one that is gone, it sends what no rank could use."""
    if (gatherer := owner()) is None or number not in gatherer.bundles:
        filled = (torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in forms)
        pieces = [t.fill_(torch.nan if t.is_floating_point() else 0) for t in filled]
        return _Copy(number, [], pieces, shares, axis)
    parameters, shares, dtype = bundle = gatherer.bundles[number]
    pieces = [p._local.to(dtype or p._meta.dtype) for p in parameters]
    return _Copy(number, bundle.state(), pieces, shares, axis)


class Gatherer:
    def __init__(self, pg: ProcessGroup, dtype: torch.dtype | None, serial: int) -> None:
        self._pg, self._axis, self.dtype, self.serial = pg, pg.axis(DP), dtype, serial
        self._negotiator = negotiator_for(pg)
        self._negotiator.lenders[serial] = self
        self.bundles: dict[int, _Bundle] = {}
        # Large parameters apart from small ones, which serve many layers and must stay longer.
        self._kept: list[OrderedDict[int, _Copy]] = [OrderedDict(), OrderedDict()]
        self._task = -1

    def serve(self, parameters: Sequence[Any]) -> None:
        """From now on these, and no others. Views that were borrowed earlier still work."""
        self.forget()
        self._negotiator.routine.forget()
        number = max(self.bundles, default=-1) + 1
        self.bundles = {}
        for bucket in buckets(parameters, lambda parameter: parameter, BUNDLE_ELEMENTS):
            shares: Any = [share_of(parameter, self._pg) for parameter in bucket]
            dtype = self.dtype if bucket[0].is_floating_point() else None
            self.bundles[number] = _Bundle(bucket, shares, dtype)
            self.bundles[number + 1] = _Bundle(bucket, shares, None)
            for position, parameter in enumerate(bucket):
                parameter._gatherer = partial(self._read, number, position)
                parameter._compute_dtype = dtype
            number += 2

    def _read(self, number: int, position: int, dtype: torch.dtype) -> Tensor | None:
        """None for a view from before `serve`, and outside a pass, where nothing may be kept."""
        if number not in self.bundles or not (unshard.forward or _torch.in_backward()):
            return None
        number += self.bundles[number].dtype not in (None, dtype)  # that one would be rounded
        meta = self.bundles[number].parameters[position]._meta
        local = self._fetch(number, position)[position].to(dtype)
        return assemble(local, meta.layout.unsharded, self._pg, meta.order, meta.compute)

    def _is_fresh(self, copy: _Copy, position: int) -> bool:
        bundle = self.bundles[copy.bundle]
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
        is_small = len(self.bundles[number].parameters) > 1
        kept = self._kept[is_small]
        if number not in kept or not self._is_fresh(kept[number], position):
            was_written = kept.pop(number, None) is not None
            while len(kept) >= (_KEPT_BUNDLES if is_small else 1):
                kept.popitem(last=False)
            need = Vote(Need.WEIGHTS, backward, self.serial, number, was_written)
            copy = self._negotiator.obtain(need)
            if copy.is_under_way and not self._is_fresh(copy, position):  # it set off too early
                copy = self._negotiator.obtain(need._replace(was_written=True))
            kept[number] = copy
        kept.move_to_end(number)
        return kept[number].wholes()

    def errand(self, bundle: int, in_backward: bool) -> Errand:
        parameters, shares, dtype = self.bundles[bundle]
        forms = [(p._local.shape, dtype or p._meta.dtype, p._meta.device) for p in parameters]
        start = partial(_start_gathering, weakref.ref(self), bundle, forms, shares)
        elements = sum(p._meta.shape.numel() for p in parameters) // self._pg.mesh.tp
        return Errand(weights_name(self.serial, bundle, in_backward), start, elements)

    def forget(self) -> None:
        for kept in self._kept:
            kept.clear()
        self._task = -1

    def end_forward(self, kind_of_pass: int) -> None:
        self._negotiator.obtain(Vote(Need.END_OF_FORWARD, False, kind_of_pass=kind_of_pass))
        self.forget()
