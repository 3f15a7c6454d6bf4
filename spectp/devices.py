"""This rank's GPU, or whichever accelerator torch was built for: its choice, streams and events."""

import os
import socket
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from spectp import _torch


def kind() -> str | None:
    """The accelerator's type, such as "cuda". Its driver is not started, so forks still work."""
    device = torch.accelerator.current_accelerator()
    has_several = device is not None and hasattr(torch.get_device_module(device), "set_device")
    return device.type if device and has_several else None


def _runtime() -> Any:
    return torch.get_device_module(kind())


def count() -> int:
    return _runtime().device_count() if kind() else 0


def is_started() -> bool:
    return kind() is not None and _runtime().is_initialized()


def survives_fork() -> bool:
    """Whether a forked child could use the device.

    Even `torch.cuda.is_available()` initialises the driver, and only a child can detect that.
    """
    if is_started() or not count():
        return not is_started()
    runtime = _runtime()
    if not (child := os.fork()):
        os._exit(_torch.is_in_bad_fork(runtime))
    return os.waitpid(child, 0)[1] == 0


def own() -> torch.device:
    return torch.device(kind() or "", _runtime().current_device())


def set_for_thread(device: torch.device) -> None:
    """Selects `device` in a new thread, whose first call would take some 500 MB on device 0."""
    _runtime().set_device(device.index)


def release_cached_memory() -> None:
    """Hands torch's unused blocks back to the driver, from which NCCL allocates."""
    getattr(_runtime(), "empty_cache", bool)()


def is_accelerated(tensor: Tensor) -> bool:
    """Whether `tensor` holds data on another device than the CPU."""
    return not (tensor.is_cpu or tensor.is_meta or _torch.is_traced(tensor))


_was_chosen = False


def choose(local_rank: int) -> None:
    """Gives this rank its own device, unless the script has picked one."""
    global _was_chosen
    if count() and not (is_started() and own().index):
        _runtime().set_device(local_rank % count())
        _was_chosen = True


def match_module(module: nn.Module) -> None:
    """Puts the model and the rank on the same device.

    Until a rank has chosen its device, `.cuda()` means device 0 on every rank, so such a model
    moves to the rank's. A model on any other device was put there on purpose, and the rank follows
    it.
    """
    found = {p.device for p in module.parameters() if p.device.type == kind()}
    if len(found) == 1 and (device := found.pop()) != own():
        if _was_chosen and device.index == 0:
            module.to(own())
        else:
            _runtime().set_device(device.index)


def identity() -> str | None:
    """A unique name for this rank's device, even where each rank sees its own as number 0."""
    if not count():
        return None
    uuid = getattr(_runtime().get_device_properties(own().index), "uuid", own().index)
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
    return f"{host} {uuid}"


def default_generator(device: torch.device) -> Any:
    if device.type != kind():
        return torch.default_generator
    _runtime().init()
    return _runtime().default_generators[own().index if device.index is None else device.index]


def keeping_random_state(module: nn.Module) -> AbstractContextManager[None]:
    indices = {p.device.index for p in module.parameters() if p.device.type == kind()}
    return torch.random.fork_rng(indices, device_type=kind() or "cuda")


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded. Nothing that the host does now will be replayed."""
    return is_started() and getattr(_runtime(), "is_current_stream_capturing", bool)()


def event() -> Any:
    """Records an event, whose `query()` tells whether the work queued so far is done."""
    (marker := _runtime().Event()).record()
    return marker


def stream_of(tensor: Tensor) -> Any:
    """The stream on which an op on `tensor` would run now; None if there are no streams."""
    is_streamed = is_accelerated(tensor) and tensor.device.type == kind()
    return _runtime().current_stream(tensor.device) if is_streamed else None


def new_stream() -> Any:
    return _runtime().Stream()


def on_stream(stream: Any) -> AbstractContextManager[None]:
    return _runtime().stream(stream)


def pinned_like(tensor: Tensor) -> Tensor:
    """Uninitialised host memory, which the device can copy to while the host goes on."""
    like = torch.empty_like(tensor, device="meta")  # its strides have no gaps
    options: Any = {"dtype": like.dtype, "device": "cpu", "pin_memory": True}
    return torch.empty_strided(like.shape, like.stride(), **options)


def take_over(tensors: Iterable[Tensor], made_on: Any) -> None:
    """Makes the current stream wait for the stream `made_on`, and keeps `tensors` alive for it."""
    for tensor in tensors if made_on is not None else ():
        if (stream := stream_of(tensor)) is not None and stream != made_on:
            stream.wait_stream(made_on)
            tensor.record_stream(stream)
