"""Sharded tensors that belong to a device, and keep their shard in host memory.

An *offloaded* tensor reports the device, so models, optimizers and autograd treat it like any
other. It always has a data-parallel split, if only over one rank, so every op on it passes through
spectp:

* An op that reads it whole, as a model's ops do, gets its shard copied to the device.
* An op on the shards, such as an optimizer's or clipping's, runs on the host (`host_ops.py`).
"""

from collections import deque
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch, devices
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.tensor.wrapper import Sharded, wrap

_LEAVING_ELEMENTS = BUCKET_ELEMENTS // 4  # that may wait on the device for their copy to the host
# For each shard on the host: its version, and by dtype its copies on the device.
_KEPT_COPIES = WeakIdKeyDictionary()


class _Downloads:
    """Copies to the host that run on a stream of their own, while the device computes."""

    def __init__(self) -> None:
        self._sources = deque[tuple[Tensor, Any]]()  # each with the event that follows its copy
        self._unfinished: set[int] = set()  # the targets' storages

    def start(self, source: Tensor) -> Tensor:
        target, computing = devices.pinned_like(source), devices.stream_of(source)
        (stream := _download_stream(source.device)).wait_stream(computing)
        with devices.on_stream(stream):
            target.copy_(source, non_blocking=True)
            self._sources.append((source, devices.event()))
        self._unfinished.add(_torch.storage_id(target))
        # A source's memory may be used again once the computing stream has waited for its copy.
        while sum(one.numel() for one, _ in self._sources) - source.numel() > _LEAVING_ELEMENTS:
            computing.wait_event(self._sources[0][1])
            self._sources.popleft()
        return target

    def wait(self, target: Tensor | None = None) -> None:
        """Makes the host wait for all copies, unless `target` is given and is complete."""
        if self._sources and (target is None or _torch.storage_id(target) in self._unfinished):
            self._sources[-1][1].synchronize()
            self._sources.clear()
            self._unfinished.clear()


# One for each device, as torch keeps a pool of memory for each stream that it has seen.
_download_stream = cache(lambda device: devices.new_stream())
DOWNLOADS = _Downloads()


def is_offloaded(tensor: object) -> TypeGuard[Sharded]:
    if not (isinstance(tensor, Sharded) and tensor._meta.is_on_device):
        return False
    return not tensor._meta.is_lazy and tensor._local.is_cpu


def pinned(shard: Tensor) -> Tensor:
    """`shard`, or else a copy of it, in pinned host memory."""
    if shard.is_cpu and (shard.is_pinned() or not shard.numel()):
        return shard
    return devices.pinned_like(shard).copy_(shard)


def offloaded(tensor: Sharded, device: torch.device) -> Sharded:
    """`tensor` as an offloaded tensor of `device`. It may be `tensor` itself."""
    if (shard := pinned(tensor._local)) is tensor._local and tensor._meta.device == device:
        return tensor
    return wrap(shard, tensor._meta.replace(device=device))


def shard_on_device(tensor: Sharded) -> Tensor:
    """`tensor`'s shard, or if that is offloaded, a copy on the device."""
    if not is_offloaded(tensor):
        return tensor._local
    if not tensor._meta.is_traced:
        DOWNLOADS.wait(tensor._local)
    # This copy blocks, since the host may write to the shard as soon as it returns.
    return tensor._local.to(tensor._meta.device)


def kept_on_device(tensor: Sharded, dtype: torch.dtype) -> Tensor:
    """`shard_on_device` in `dtype`. The copy of an offloaded shard lasts until that is written."""
    if not is_offloaded(tensor) or tensor._meta.is_traced:
        return shard_on_device(tensor).to(dtype)
    shard, version = tensor._local, _torch.version_or_zero(tensor._local)
    if _KEPT_COPIES.get(shard, (None,))[0] != version:
        _KEPT_COPIES[shard] = version, {}
    if dtype not in (copies := _KEPT_COPIES[shard][1]):
        with torch.inference_mode(False), torch.no_grad():  # the copy outlives the caller's mode
            copies[dtype] = shard_on_device(tensor).to(dtype)
    return copies[dtype]
