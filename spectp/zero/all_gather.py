"""Gathers a model's sharded parameters when an op reads them, in the dtype that the op uses.

Stage 3 keeps only the last few buckets. Stages 1 and 2 shard parameters only under a compute dtype
or when they offload them, and then keep the gathered copies of all buckets until the next step.
"""

import enum
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spectp import _torch, devices
from spectp.comm.axis import Axis
from spectp.comm.buckets import buckets
from spectp.comm.pieces import take
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import has_changed, is_host_readable
from spectp.comm.torch_transport import Channel
from spectp.tensor import unshard
from spectp.tensor.offload import kept_on_device, shard_on_device
from spectp.tensor.wrapper import Sharded, assemble
from spectp.zero.bucket_collectives import Finish, start_all_gather
from spectp.zero.coordinator import Request, RequestKind
from spectp.zero.engine import Engine
from spectp.zero.param_state import ZeroSettings
from spectp.zero.partition import Share, share_of
from spectp.zero.prefetch import CommOp

SMALL_ELEMENTS = 2**18  # smaller parameters travel together, up to this many elements
_KEPT_SMALL_BUCKETS = 2  # of each kind
# A request names the dtype in which a bucket travels by its position here. None is its own.
_DTYPES = None, torch.bfloat16, torch.float16, torch.float32


def identity(value: object) -> tuple[int, object]:
    """Equal only for the same object, even if a later one gets its id. It keeps nothing alive."""
    return id(value), weakref.ref(value)


def _version(parameter: Sharded) -> tuple[object, int]:
    return identity(parameter._local), _torch.version(parameter._local)


class _Kind(enum.Enum):
    """Kinds get separate buckets, since autocast casts matrices but not the other two."""

    VECTORS = enum.auto()
    MATRICES = enum.auto()
    TABLES = enum.auto()


class _Bucket(NamedTuple):
    parameters: list[Sharded]
    shares: list[Share]
    kind: _Kind
    is_small: bool
    axis: str


class GatheredBucket:
    """A bucket that is being gathered, or has been. `versions` are its shards' at the start."""

    def __init__(
        self,
        versions: Sequence[object],
        shards: Sequence[Tensor],
        shares: Sequence[Share],
        axis: Axis,
        detail: str,
    ) -> None:
        self.versions, self._wholes = versions, list[Tensor]()
        self._finish: Finish | None = start_all_gather(shards, shares, axis, detail)
        self.is_under_way = axis.transport(shards[0]).asynchronous

    def wait(self) -> list[Tensor]:
        if self._finish is not None:  # it holds the buffers, which can be freed afterwards
            self._wholes, self._finish = self._finish(), None
            self._stream = devices.stream_of(self._wholes[0])
        devices.take_over(self._wholes, self._stream)
        return self._wholes


@dataclass(frozen=True, eq=False)
class BucketSlot:
    """A parameter's place in a bucket, and its `ParamSource`."""

    owner: "ParamAllGather"
    bucket: int
    position: int

    def read(self, dtype: torch.dtype) -> Tensor | None:
        return self.owner.read(self.bucket, self.position, dtype)


class ParamAllGather:
    """Owns one model's buckets and their gathered copies.

    `serial` names the model in requests, and is the same on all ranks.
    """

    def __init__(self, engine: Engine, settings: ZeroSettings, serial: int) -> None:
        self._engine, self._settings, self._serial = engine, settings, serial
        self._pg, self._keeps_copies = engine.pg, settings.stage < 3
        self.table_dtype: torch.dtype | None = None  # if set, embedding tables travel in it
        self.buckets: dict[int, _Bucket] = {}
        # By bucket and dtype. Small buckets serve many layers, so large ones must not evict them.
        self._recent: dict[_Kind | None, OrderedDict[tuple[int, int], GatheredBucket]] = {}
        self._kept: dict[tuple[int, int], GatheredBucket] = {}  # between passes too
        self._backward_task = -1
        engine.coordinator.add_model(serial, self)

    def serve(self, parameters: Iterable[Sharded], tables: Iterable[Tensor]) -> None:
        """From now on serves these, and no others. Views that were made earlier still work."""
        self.free()
        self._kept.clear()
        number, self.buckets = max(self.buckets, default=-1) + 1, {}
        by_kind, table_ids = defaultdict[tuple[_Kind, str], list[Sharded]](list), {*map(id, tables)}
        for parameter in parameters:
            kind = _Kind.MATRICES if parameter.ndim > 1 else _Kind.VECTORS
            axis = parameter._meta.layout.data_axes(self._pg.mesh).shard
            by_kind[_Kind.TABLES if id(parameter) in table_ids else kind, axis].append(parameter)
        for (kind, axis), alike in by_kind.items():
            for bucket in buckets(alike, lambda parameter: parameter, SMALL_ELEMENTS):
                shares = [s for p in bucket if (s := share_of(p, self._pg, axis))]
                is_small = bucket[0].shape.numel() < SMALL_ELEMENTS
                self.buckets[number] = _Bucket(bucket, shares, kind, is_small, axis)
                for position, parameter in enumerate(bucket):
                    parameter._param_source = BucketSlot(self, number, position)
                number += 1

    def _travelling_dtype(self, bucket: _Bucket, wanted: torch.dtype) -> int:
        own = bucket.parameters[0]._meta.dtype
        if bucket.kind is _Kind.TABLES and wanted == own and not self._settings.compute_dtype:
            wanted = self.table_dtype or own
        # Under autocast only some vectors are cast, and their bucket would travel twice.
        is_cast = bucket.kind is not _Kind.VECTORS or wanted == self._settings.compute_dtype
        is_narrower = own.is_floating_point and wanted.itemsize < own.itemsize
        return _DTYPES.index(wanted) if is_cast and is_narrower and wanted in _DTYPES else 0

    def read(self, number: int, position: int, dtype: torch.dtype) -> Tensor | None:
        """One parameter, gathered and in `dtype`, from the bucket `number`.

        The result is None for a view from before `serve`, and outside a pass, where nothing may be
        kept.
        """
        if number not in self.buckets or not (unshard.forward or _torch.in_backward()):
            return None
        bucket = self.buckets[number]
        meta = bucket.parameters[position]._meta
        if meta.layout is not (cut_as := bucket.shares[position].layout) and meta.layout != cut_as:
            return None
        with self._outliving_inference_mode():
            whole = self._fetch((number, self._travelling_dtype(bucket, dtype)), position)
        return assemble(
            whole.to(dtype), meta.layout.without_zero, self._pg, meta.order, meta.compute
        )

    def _outliving_inference_mode(self) -> AbstractContextManager[object]:
        is_needed = self._keeps_copies and torch.is_inference_mode_enabled()
        return torch.inference_mode(False) if is_needed else nullcontext()

    def _is_fresh(self, gathered: GatheredBucket, bucket: _Bucket, position: int) -> bool:
        parameter, share = bucket.parameters[position], bucket.shares[position]
        if gathered.versions[position] != _version(parameter):
            return False
        if parameter._meta.is_on_device or not is_host_readable(parameter._local):
            return True
        rank = self._pg.coordinate(bucket.axis)
        own = take(gathered.wait()[position], share.dim, share.cut, rank)
        return not has_changed(parameter._local, own)

    def _fetch(self, key: tuple[int, int], position: int) -> Tensor:
        """Takes a parameter from a gathered copy of its bucket, or else requests a new copy."""
        in_backward, bucket = _torch.in_backward(), self.buckets[key[0]]
        if in_backward and self._backward_task != _torch.graph_task():
            self._backward_task = _torch.graph_task()
            _torch.after_backward(self.free)
            self._engine.await_end_of_backward()
        recent = self._recent.setdefault(bucket.kind if bucket.is_small else None, OrderedDict())
        cache = self._kept if self._keeps_copies and (key[1] or self._settings.offload) else recent
        if key not in cache or not self._is_fresh(cache[key], bucket, position):
            was_written = cache.pop(key, None) is not None
            while len(recent) >= (_KEPT_SMALL_BUCKETS if bucket.is_small else 1):
                recent.popitem(last=False)
            request = Request(RequestKind.WEIGHTS, in_backward, self._serial, *key, was_written)
            gathered = self._request(request)
            # A prefetch may have started before a write.
            if gathered.is_under_way and not self._is_fresh(gathered, bucket, position):
                gathered = self._request(request._replace(was_written=True))
            cache[key] = gathered
        if cache is recent:
            recent.move_to_end(key)
        return cache[key].wait()[position]

    def _request(self, request: Request) -> GatheredBucket:
        gathered = self._engine.coordinator.gather(request)
        assert isinstance(gathered, GatheredBucket)
        return gathered

    def start(self, key: tuple[int, int], channel: Channel) -> GatheredBucket:
        bucket, dtype = self.buckets[key[0]], _DTYPES[key[1]]
        if self._keeps_copies:
            shards = [shard_on_device(p).to(dtype or p._meta.dtype) for p in bucket.parameters]
        else:  # an offloaded shard crosses to the device once a step, not for each gather
            shards = [kept_on_device(p, dtype or p._meta.dtype) for p in bucket.parameters]
        versions, axis = [*map(_version, bucket.parameters)], self._pg.axis(bucket.axis, channel)
        return GatheredBucket(versions, shards, bucket.shares, axis, f"weights {key[0]}")

    def gather_op(self, bucket: int, dtype: int, in_backward: bool) -> CommOp:
        parameters, shares, *_ = self.buckets[bucket]
        likes = [
            (p._local.shape, _DTYPES[dtype] or p._meta.dtype, p._meta.device) for p in parameters
        ]
        start = partial(_start, weakref.ref(self), (bucket, dtype), likes, shares, self._pg)
        elements = sum(p._meta.shape.numel() for p in parameters) // self._pg.mesh.tp
        return CommOp((self._serial, bucket, dtype, in_backward), start, elements)

    def refresh(self, numbers: Iterable[int]) -> None:
        """A collective after a step: starts to gather the kept copies of these buckets again.

        The next forward pass waits for each when it first reads it.
        """
        dtype = self._settings.compute_dtype
        if not self._keeps_copies or dtype is None:
            return
        for number in filter(self.buckets.__contains__, numbers):
            key = number, self._travelling_dtype(self.buckets[number], dtype)
            self._kept.pop(key, None)
            # A hook may step each parameter by itself, so the next pass gathers for it instead.
            if key[1] and not _torch.in_backward():
                self._kept[key] = gathered = self.start(key, Channel.AGREED)
                if not gathered.is_under_way:
                    gathered.wait()  # which frees its buffers

    def free(self) -> None:
        self._recent.clear()
        self._backward_task = -1

    def begin_forward(self) -> None:
        self.free()  # an interrupted pass may have left something
        for key, gathered in list(self._kept.items()):
            if gathered.versions != [*map(_version, self.buckets[key[0]].parameters)]:
                del self._kept[key]

    def end_generation(self) -> None:
        self._engine.coordinator.wait_for(Request(RequestKind.END_OF_GENERATION, False))

    def end_forward(self) -> None:
        kind_of_pass = torch.is_grad_enabled() + 2 * self._settings.sync
        request = Request(RequestKind.END_OF_FORWARD, False, kind_of_pass=kind_of_pass)
        self._engine.coordinator.wait_for(request)
        self.free()


def _start(
    owner: "weakref.ref[ParamAllGather]",
    key: tuple[int, int],
    likes: list[tuple[torch.Size, torch.dtype, torch.device]],
    shares: list[Share],
    pg: ProcessGroup,
    channel: Channel,
) -> GatheredBucket:
    """A prefetch trace keeps no model alive. For one that is gone, this rank sends NaNs."""
    if (source := owner()) is not None and key[0] in source.buckets:
        return source.start(key, channel)
    empty = (torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in likes)
    shards = [one.fill_(torch.nan if one.is_floating_point() else 0) for one in empty]
    axis = pg.axis(shares[0].layout.data_axes(pg.mesh).shard, channel)
    return GatheredBucket([None] * len(shards), shards, shares, axis, f"weights {key[0]}")
