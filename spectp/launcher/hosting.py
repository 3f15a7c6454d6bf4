"""The ranks' side of `remote`: they hold the model, and run the caller's requests on it."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from spectp import _torch, devices
from spectp.checkpoint.library_format import parts_of
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.launcher import worker
from spectp.launcher.parcels import RawTensor, pack, unpack
from spectp.runtime.guards import finish_checks
from spectp.runtime.init_module import init_module
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import Composite, Sharded
from spectp.zero.root_hook import RootHook

STOP_SIGNAL = signal.SIGUSR2
_STAYS_HERE = (nn.Module, Optimizer, LRScheduler, Iterator)


class Request(NamedTuple):
    call: bytes  # a parcel of a function and its arguments
    tensors: list[RawTensor]
    released: list[int]  # objects whose handles are gone
    next_number: int  # for the objects that the result leaves here
    folder: str
    import_path: list[str]
    random_state: RawTensor


class Reply(NamedTuple):
    """Only the first rank fills in the result."""

    split: list[tuple[int, ...]]  # the shapes of the tensors that are yet to be gathered
    kept: int  # how many objects stay on the rank
    result: bytes = b""
    tensors: list[RawTensor] = []  # noqa: RUF012
    random_state: RawTensor | None = None


@dataclass
class Kept:
    """A result that the caller gets a handle for, whatever its class."""

    value: Any


class _Hosted:
    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.ungathered: list[Tensor] = []
        self.groups: list[ProcessGroup] = []
        self.stop_file = ""  # which the caller creates after Ctrl-C
        self.is_in_call = False


_hosted = _Hosted()


def _is_first() -> bool:
    return os.environ["RANK"] == "0"


def _device() -> torch.device:
    has_own = devices.count() >= int(os.environ["WORLD_SIZE"])
    return devices.own() if has_own else torch.device("cpu")


class _Streamer:
    """Takes the place of the caller's streamer, and forwards the tokens to it."""

    def __init__(self, number: int) -> None:
        self.put, self.end = (partial(self._forward, number, name) for name in ("put", "end"))

    @staticmethod
    def _forward(number: int, method: str, *args: Any) -> None:
        data, tensors = pack(args, lambda _: None)
        wholes = list(map(full_tensor, tensors))
        if _is_first():
            worker.notify(pickle.dumps((number, method, data, list(map(RawTensor.of, wholes)))))


class _StopsTogether(RootHook):
    """After Ctrl-C, all ranks leave the call before the same pass, and so stay in step."""

    def __init__(self, model: nn.Module, pg: ProcessGroup) -> None:
        super().__init__(model)
        self._pg = pg

    def begin(self, inputs: object, has_gradients: bool, *, is_compiled: bool) -> None:
        mine = bytes([os.path.exists(_hosted.stop_file)])
        if b"\1" in self._pg.replica.exchange("a check for Ctrl-C", mine):
            raise KeyboardInterrupt


def _stop_here(*_: object) -> None:
    if _hosted.is_in_call:
        raise KeyboardInterrupt


def run(request: Request) -> Reply:
    """Runs one call. Sharded tensors in its result wait for `gather`, and modules stay here."""
    objects, kept = _hosted.objects, list[Any]()
    for number in request.released:
        objects.pop(number, None)
    os.chdir(request.folder)
    sys.path[:] = request.import_path
    given = [
        raw.tensor().to(_device()) if raw.was_on_device else raw.tensor() for raw in request.tensors
    ]
    function, *args = unpack(request.call, given, lambda n: objects[n] if n >= 0 else _Streamer(n))
    torch.set_rng_state(request.random_state.tensor())
    if devices.is_started() and function is not attribute:  # so the caller's seed reaches the GPU
        devices.default_generator(devices.own()).manual_seed(int(torch.randint(2**62, ())))
    try:
        _hosted.is_in_call = True
        result = function(*args)
    finally:
        _hosted.is_in_call = False

    def number_of(value: Any) -> int | None:
        if 0 in objects and value is objects[0]:
            return 0
        if not isinstance(value, (Kept, *_STAYS_HERE)):
            return None
        kept.append(value.value if isinstance(value, Kept) else value)
        return request.next_number + len(kept) - 1

    data, tensors = pack(result, number_of)
    objects.update(enumerate(kept, request.next_number))
    split = [tuple(t.shape) for t in tensors if isinstance(t, Sharded | Composite)]
    _hosted.ungathered = tensors if split else []
    if not _is_first():
        return Reply(split, len(kept))
    raw = [] if split else list(map(RawTensor.of, tensors))
    return Reply(split, len(kept), data, raw, RawTensor.of(torch.get_rng_state()))


@torch.no_grad()
def gather() -> list[RawTensor]:
    """The last result's tensors, once the caller has seen that all ranks have the same ones."""
    tensors, _hosted.ungathered = _hosted.ungathered, []
    return [RawTensor.of(whole) for whole in map(full_tensor, tensors) if _is_first()]


def check_in_step() -> None:
    """Raises or hangs if a signal has stopped the ranks in or between different collectives."""
    for pg in _hosted.groups:
        for axis in (pg.replica, pg.everyone):
            axis.exchange("a check after Ctrl-C", b"")
        finish_checks(pg, pg.everyone)


def load(build: Callable[..., Any], args: tuple[Any, ...], stop_file: str) -> Kept:
    """Builds the model, splits it unless it is split already, and moves it to the rank's GPU."""
    _hosted.stop_file = stop_file
    signal.signal(STOP_SIGNAL, _stop_here)
    parts = parts_of(model := build(*args))
    if not all(isinstance(part, nn.Module) for part in parts):
        raise ShardError(f"build must return a model or a pipeline, not {type(model).__name__}")
    for part in parts:
        if group_of_tensors(part.parameters()) is None:
            init_module(part)
        if _device().type != "cpu":
            part.to(_device())
        _hosted.groups.append(pg := group_of_tensors(part.parameters()) or ProcessGroup())
        if pg.mesh.dp == 1:  # data ranks may make different numbers of passes
            _StopsTogether(part, pg).install(part)
    return Kept(model)


def attribute(target: Any, name: str) -> Any:
    value = getattr(target, name)
    return Kept(value) if callable(value) and not isinstance(value, type) else value


@torch.no_grad()
def call(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if _device().type != "cpu":
        args, kwargs = _torch.tree_map_only(Tensor, lambda t: t.to(_device()), (args, kwargs))
    return target(*args, **kwargs)


def update(target: Any, name: str, changed: Any) -> None:
    copy_into(getattr(target, name), changed)


def copy_into(ours: Any, theirs: Any) -> None:
    """Makes one record equal to another. It changes in place, since other objects may share it."""
    for key in vars(ours).keys() - vars(theirs).keys():
        del vars(ours)[key]
    for key, value in vars(theirs).items():
        if is_record(own := vars(ours).get(key)) and type(own) is type(value):
            copy_into(own, value)
        else:
            vars(ours)[key] = value


def is_record(value: Any) -> bool:
    """Whether `value` is like a config: an object whose attributes people assign to."""
    is_other = callable(value) or isinstance(value, (Tensor, Enum, ModuleType, dict, list))
    return hasattr(value, "__dict__") and not is_other
