"""What happens around the step of any optimizer that holds our parameters.

1. A barrier of all ranks, so that all take the step or none. Signal handlers now wait.
2. The engine reduces whatever backward has not (`Engine.prepare_step`).
3. At stages 1 and 2, the parameters become their shards (`sharded_step.py`).
4. The optimizer's own step. Around a closure, 2 to 5 are repeated.
5. Copies that may have been updated differently are made equal, and shards are gathered.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from spectp import _torch, devices
from spectp.call_stack import Call, current_call, is_running
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.interruption import Hold
from spectp.spec.mesh import DP
from spectp.tensor import whole_matrices
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.classes import SpecParameter
from spectp.tensor.data_operands import optimizer_steps
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import stored
from spectp.zero.all_gather import BucketSlot, ParamAllGather
from spectp.zero.engine import Engine
from spectp.zero.interrupted_steps import STEPS
from spectp.zero.optimizer_state import shard_optimizer_state
from spectp.zero.outside_parameters import adopt_at_step
from spectp.zero.param_state import ParamState
from spectp.zero.replicas import keep_replicas_equal
from spectp.zero.sharded_step import ShardForm, all_gather_updates


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def sync_gradients(parameters: Sequence[Tensor], pg: ProcessGroup) -> list[ParamState]:
    """A collective, after which all gradients are reduced. Returns the engine's records."""
    adopt_at_step(parameters)
    states = list(filter(None, map(Engine.state_of, parameters)))
    for group in dict.fromkeys(state.pg for state in states):
        Engine.of(group).prepare_step([state for state in states if state.pg == group])
    if not states:
        pg.replica.exchange("the start of an optimizer's step", b"")
    return states


def _random_state(parameter: Tensor) -> Tensor:
    """An offloaded parameter's optimizer may draw on the host as well as on the device."""
    places = dict.fromkeys((stored(parameter).device, parameter.device))
    return torch.cat([devices.default_generator(place).get_state() for place in places])


class _Step:
    """One call of an optimizer's `step`. `prepare` runs before it, and `finish` after it."""

    def __init__(self, optimizer: Optimizer, pg: ProcessGroup, call: Call) -> None:
        self.optimizer, self.parameters, self.call = optimizer, parameters_of(optimizer), call
        self.is_in_closure = False
        self._pg, self._states, self._forms = pg, list[ParamState](), list[ShardForm]()
        self._has_written, self._versions = False, self._write_count()
        self._random_state: Tensor | None = None
        self.hold = Hold(call)

    def _write_count(self) -> int:
        states = (one for one in self.optimizer.state.values() if isinstance(one, dict))
        tensors = (*self.parameters, *(value for one in states for value in one.values()))
        return sum(_torch.version_or_zero(stored(t)) for t in tensors if isinstance(t, Tensor))

    def has_written(self) -> bool:
        return self._has_written or self._write_count() != self._versions

    def prepare(self) -> None:
        """Reduces what is left of the gradients, and turns whole parameters into their shards."""
        self._states = sync_gradients(self.parameters, self._pg)
        shard_optimizer_state(self.optimizer)
        with torch.no_grad():
            whole = (state for state in self._states if state.share and not state.is_sharded)
            self._forms = list(map(ShardForm, dict.fromkeys(whole)))
        for form in self._forms:
            form.enter()
        self._versions = self._write_count()
        if any(state.has_copies for state in self._states):
            self._random_state = _random_state(self.parameters[0])
        optimizer_steps.enter(self.call)

    def finish(self, is_last: bool) -> None:
        """Undoes `prepare`, and gathers the updates. `is_last` is false before a closure runs."""
        optimizer_steps.leave(self.call)
        whole_matrices.forget()
        self._has_written = self.has_written()
        # Before a closure, the optimizer has often written nothing yet.
        if is_last or self._has_written:
            before = self._random_state
            has_drawn = before is not None and not before.equal(_random_state(self.parameters[0]))
            keep_replicas_equal(self.parameters, self._pg, across_data_ranks=has_drawn)
        forms = self._forms
        for form in forms:
            form.leave()
        # The barrier has shown that all ranks have gradients for the same parameters.
        agreed = {form: None for form in forms if is_last and form.has_gradient}
        all_gather_updates(list(agreed), Channel.AGREED)
        all_gather_updates([f for f in forms if f not in agreed and f.was_written()], Channel.MAIN)
        self._forms, self._versions = [], self._write_count()
        for state in self._states:
            state.mark_copies_equal()
        if is_last:
            self._refresh_kept_copies()

    def _refresh_kept_copies(self) -> None:
        buckets = defaultdict[ParamAllGather, dict[int, None]](dict)
        for state in self._states:
            slot = getattr(state.parameter, "_param_source", None)
            if isinstance(slot, BucketSlot) and state.settings.stage < 3:
                buckets[slot.owner][slot.bucket] = None
        for owner, numbers in buckets.items():
            owner.refresh(sorted(numbers))

    def abort(self) -> None:
        optimizer_steps.leave(self.call)
        whole_matrices.forget()
        for form in self._forms:
            form.leave()
        self.hold.release()

    def run_closure(self, closure: Callable[[], Any], averages_loss: bool) -> Any:
        self.finish(is_last=False)
        self.is_in_closure = True
        loss = closure()
        self.is_in_closure = False
        self.prepare()
        if averages_loss and loss is not None:
            axis = self._states[0].pg.axis(DP)
            loss = axis.all_reduce(torch.as_tensor(loss).detach()) / axis.size
        return loss

    def with_closure(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """The step's arguments, with a closure whose gradients are reduced too."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not self._states or not callable(closure):
            return None
        # An optimizer that requires a closure searches along a line, and must see one loss.
        declared = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        is_required = declared is not None and declared.default is declared.empty
        closure = partial(self.run_closure, closure, is_required)
        if len(args) > 1:
            return (args[0], closure, *args[2:]), kwargs
        return args, kwargs | {"closure": closure}


def _steps() -> list[_Step]:
    return [step for step in STEPS.running if isinstance(step, _Step)]


@_torch.hidden_from_compiler
def _begin(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """torch's hook before any optimizer's step. It does nothing if no parameter is ours."""
    parameters = parameters_of(optimizer)
    managed = next(filter(None, map(Engine.state_of, parameters)), None)
    if (pg := managed.pg if managed else group_of_tensors(parameters)) is None:
        return None
    STEPS.refuse_half_updated(parameters)
    call = current_call(levels_up=1)  # torch's wrapper around the step
    for outer in _steps():
        if not is_running(outer.call, call) or outer.is_in_closure:
            continue
        # A parent class's step(), or an inner optimizer's, is a part of the step around it.
        if set(map(id, outer.parameters)).issuperset(map(id, parameters)):
            shard_optimizer_state(optimizer)
            return None
    STEPS.running.append(step := _Step(optimizer, pg, call))
    try:
        step.prepare()
    except BaseException:
        STEPS.abort(step)
        raise
    return step.with_closure(args, kwargs)


@_torch.hidden_from_compiler
def _end(optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    for step in _steps():
        if step.optimizer is optimizer and step.call is current_call(levels_up=1):
            step.finish(is_last=True)
            counted = next((p for p in step.parameters if isinstance(p, SpecParameter)), None)
            if counted is not None:
                counted._steps_taken += 1
            STEPS.running.remove(step)
            step.hold.release()


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_begin)
    register_optimizer_step_post_hook(_end)
