"""Keeps track of optimizer steps and loads, so that one that stops half way is not overlooked.

torch calls no hook after a step that raises. Such a step is found later, by its frame no longer
being on any stack. If it had written anything, its parameters are refused until they are loaded.
"""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from spectp.call_stack import Call, is_running_in_any_thread
from spectp.errors import ShardError
from spectp.tensor.classes import SpecParameter


class RunningStep(Protocol):
    call: Call
    parameters: list[Tensor]

    def has_written(self) -> bool: ...

    def abort(self) -> None: ...


class StepTracker:
    """Knows the steps that are running, and the parameters that one has left half updated."""

    def __init__(self) -> None:
        self.running: list[RunningStep] = []
        self._half_updated = WeakIdKeyDictionary()  # for each parameter, what was interrupted

    def abort(self, step: RunningStep) -> None:
        if step.has_written():
            self.mark_half_updated(step.parameters, "an optimizer's step")
        step.abort()
        self.running.remove(step)

    def abort_ended_steps(self) -> None:
        for step in list(self.running):
            if not is_running_in_any_thread(step.call):
                self.abort(step)

    def mark_half_updated(self, parameters: Iterable[Tensor], what: str) -> None:
        self._half_updated.update((parameter, what) for parameter in parameters)

    def mark_whole(self, model: nn.Module, missing_keys: Iterable[str] = ()) -> None:
        missing = list(missing_keys)
        for name, parameter in model.named_parameters() if self._half_updated else ():
            if not any(key.endswith(name) for key in missing):
                self._half_updated.pop(parameter, None)

    def refuse_half_updated(self, parameters: Iterable[Tensor]) -> None:
        self.abort_ended_steps()
        causes = map(self._half_updated.get, parameters if self._half_updated else ())
        if what := next(filter(None, causes), None):
            raise ShardError(
                f"{what} was interrupted, and has updated only part of this model. Load a "
                "checkpoint with spectp.checkpoint.load, or weights with load_state_dict"
            )


# One for the process, like the optimizer hooks that feed it.
STEPS = StepTracker()


def refuse_half_updated(model: nn.Module | None) -> None:
    if model is not None:
        STEPS.refuse_half_updated(model.parameters())


def mark_loaded(model: nn.Module) -> None:
    STEPS.mark_whole(model)
    for parameter in model.parameters():
        if isinstance(parameter, SpecParameter):
            parameter._steps_taken = 0


def steps_taken(model: nn.Module) -> int:
    """Counts the optimizer's steps, so that a save can check that all ranks are at the same one."""
    refuse_half_updated(model)
    own = set(map(id, model.parameters()))
    if any(id(step.parameters[0]) in own and step.has_written() for step in STEPS.running):
        raise ShardError("an optimizer is in the middle of its step: save before or after it")
    return sum(p._steps_taken for p in model.parameters() if isinstance(p, SpecParameter))


def _before_load_state_dict(*_: object) -> None:
    STEPS.abort_ended_steps()


def _after_load_state_dict(model: nn.Module, keys: "nn.modules.module._IncompatibleKeys") -> None:
    STEPS.mark_whole(model, keys.missing_keys)


def watch_loads(model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_before_load_state_dict)
    model.register_load_state_dict_post_hook(_after_load_state_dict)
