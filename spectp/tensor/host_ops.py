"""Runs an op on offloaded tensors where their shards are: on the host. See `offload.py`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.tensor import special_ops
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    tensor_arguments,
    tensors_in,
    with_tensors,
    written_tensors,
)
from spectp.tensor.offload import DOWNLOADS, is_offloaded
from spectp.tensor.redistribute import gathered
from spectp.tensor.wrapper import Sharded, is_lazy, layout_of, stored, wrap

_HOST = torch.device("cpu")


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    """An offloaded tensor's shard is on the host already, and is not copied."""
    if not isinstance(tensor, Sharded):
        return tensor.to(device)
    return wrap(tensor._local.to(device), tensor._meta.replace(device=device))


def _stays_on_host(result: Tensor) -> bool:
    return layout_of(result).is_data_parallel and not is_lazy(result)


def run_on_host(
    run: Callable[[_torch.Op, Args, Kwargs], Any], op: _torch.Op, args: Args, kwargs: Kwargs
) -> Any:
    """Results with a data-parallel split are offloaded too, and the others go to the device."""
    tensors = tensor_arguments(args, kwargs)
    device = next(filter(is_offloaded, tensors))._meta.device
    wanted = kwargs.get("device") or device
    is_for_device = wanted.type == device.type and wanted.index in (None, device.index)
    DOWNLOADS.wait()
    hosts = {id(tensor): _moved(tensor, _HOST) for tensor in tensors}
    host_args, host_kwargs = with_tensors(args, kwargs, (hosts[id(tensor)] for tensor in tensors))
    if is_for_device and "device" in kwargs:
        host_kwargs = host_kwargs | {"device": _HOST}
    results = run(op, host_args, host_kwargs)
    if special_ops.is_view(op) and not all(map(_stays_on_host, tensors_in([results]))):
        return special_ops.defer_view(op, *args, **kwargs)  # a copy would lose writes
    for tensor in written_tensors(op, args, kwargs):
        if not stored(tensor).is_cpu:
            host = hosts[id(tensor)]
            if layout_of(host) != layout_of(tensor):  # the op has split its plain argument
                host = gathered(host)
            with _torch.tracking_versions():
                stored(tensor).copy_(stored(host))
    originals = {id(hosts[id(tensor)]): tensor for tensor in tensors}

    def returned(result: Any) -> Tensor:
        if id(result) in originals or not is_for_device:
            return originals.get(id(result), result)
        if _stays_on_host(result):
            return wrap(result._local, result._meta.replace(device=device))
        return _moved(result, device)

    return _torch.tree_map_only(Tensor, returned, results)
