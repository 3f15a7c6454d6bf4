"""Around the step of any optimizer that holds our parameters: all ranks take it, whole, or none.

The ranks meet before they write, and signal handlers wait until the step is over. A step that an
exception ends half way leaves its parameters marked, and they are refused until they are loaded.
"""

import enum
import sys
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.interruption import Hold, is_running
from spectp.tensor.classes import ShardedParameter
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.redistribute import owning, shard_of
from spectp.tensor.wrapper import assemble, stored
from spectp.zero.replicas import keep_replicas_equal


class Gradients(enum.IntEnum):
    OWN = 0  # nothing averages them over the data ranks
    AVERAGED = 1
    PENDING = 2  # some are still to be


before_step: list[Callable[[list[Tensor]], Gradients]] = []  # each is shown a step's parameters
_half_updated = WeakIdKeyDictionary()  # parameter: what was interrupted
_steps: list["_Step"] = []  # that have begun and not ended


class _Step:
    def __init__(
        self, optimizer: Optimizer, parameters: list[Tensor], pg: ProcessGroup, call: FrameType
    ) -> None:
        self.optimizer, self.parameters, self.pg, self.call = optimizer, parameters, pg, call
        self.is_averaged = False  # do all ranks have the same gradients, and all of them averaged?
        self.hold, self._versions = Hold(call), self._writes()
        self.inner: FrameType | None = None  # a parent class's step(), which runs the hooks again

    def _writes(self) -> int:
        states = (one for one in self.optimizer.state.values() if isinstance(one, dict))
        tensors = (*self.parameters, *(value for one in states for value in one.values()))
        shards = (stored(tensor) for tensor in tensors if isinstance(tensor, Tensor))
        return sum(_torch.version(shard) for shard in shards if not shard.is_inference())

    def has_written(self) -> bool:
        return self._writes() != self._versions

    def is_running(self) -> bool:
        return any(is_running(self.call, top) for top in sys._current_frames().values())


def _note_aborted_steps() -> None:
    for step in [step for step in _steps if not step.is_running()]:
        if step.has_written():
            mark_half_updated(step.parameters, "an optimizer's step")
        _steps.remove(step)
        step.hold.release()


def mark_half_updated(parameters: Iterable[Tensor], what: str) -> None:
    _half_updated.update((parameter, what) for parameter in parameters)


def mark_loaded(model: nn.Module) -> None:
    _after_load_state_dict(model, None)
    for parameter in model.parameters():
        vars(parameter).pop("_steps_taken", None)


def _after_load_state_dict(model: nn.Module, keys: Any) -> None:
    _note_aborted_steps()
    missing = keys.missing_keys if keys else ()
    for name, parameter in model.named_parameters() if _half_updated else ():
        if not any(key.endswith(name) for key in missing):
            _half_updated.pop(parameter, None)


def _refuse(parameters: Iterable[Tensor]) -> None:
    _note_aborted_steps()
    if _half_updated and (what := next(filter(None, map(_half_updated.get, parameters)), None)):
        raise ShardError(
            f"{what} was interrupted, and has updated only part of this model. Load a checkpoint "
            "with spectp.checkpoint.load, or weights with load_state_dict"
        )


def refuse_half_updated(model: nn.Module | None) -> None:
    if model is not None and (_steps or _half_updated):
        _refuse(model.parameters())


def steps_taken(model: nn.Module) -> int:
    """For a save, which must find all ranks at one point between steps."""
    refuse_half_updated(model)
    own = set(map(id, model.parameters()))
    if any(id(step.parameters[0]) in own and step.has_written() for step in _steps):
        raise ShardError("an optimizer is in the middle of its step: save before or after it")
    return sum(vars(parameter).get("_steps_taken", 0) for parameter in model.parameters())


def _split_like_parameters(optimizer: Optimizer) -> None:
    """State that was made whole: before `init_module`, or by `load_state_dict`."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedParameter) and isinstance(state, dict):
            meta = parameter._meta
            for key, value in state.items():
                if type(value) is Tensor and value.shape == meta.shape and not value.is_sparse:
                    shard = owning(shard_of(value, meta.layout, meta.pg), value)
                    state[key] = assemble(shard, meta.layout, meta.pg, meta.order)


@_torch.hidden_from_compiler
def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    pg = group_of_tensors(parameters) or vars(optimizer).get("pg")
    if not isinstance(pg, ProcessGroup) or not parameters:
        return
    _refuse(parameters)
    _split_like_parameters(optimizer)
    call = sys._getframe(1)
    around = [step for step in _steps if is_running(step.call, call)]
    for step in around:
        if step.optimizer is optimizer and not (step.inner and is_running(step.inner, call)):
            step.inner = call
    if around or _torch.in_backward():  # where each parameter may have an optimizer of its own
        return
    state = max((check(parameters) for check in before_step), default=Gradients.OWN)
    _steps.append(step := _Step(optimizer, parameters, pg, call))
    present = bytes(parameter.grad is None for parameter in parameters if state)
    mine = zlib.crc32(present, state).to_bytes(4, "big")
    found = (pg.everyone if state else pg.replica).exchange(
        "the start of an optimizer's step", mine
    )
    step.is_averaged = state is Gradients.AVERAGED and len(set(found)) == 1


def has_found_averaged(optimizer: Optimizer) -> bool:
    return any(step.optimizer is optimizer and step.is_averaged for step in _steps)


@_torch.hidden_from_compiler
def _end(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for step in [step for step in _steps if step.optimizer is optimizer]:
        if step.inner and is_running(step.inner, sys._getframe()):
            continue
        counts = vars(step.parameters[0])
        counts["_steps_taken"] = counts.get("_steps_taken", 0) + 1
        _steps.remove(step)
        try:
            keep_replicas_equal(step.parameters, step.pg)
        finally:
            step.hold.release()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_begin)
    register_optimizer_step_post_hook(_end)


def watch_model(model: nn.Module) -> None:
    watch_optimizers()
    model.register_load_state_dict_post_hook(_after_load_state_dict)
