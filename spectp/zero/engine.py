"""The engine of one ProcessGroup. It owns the parameters' records, the reducer and the coordinator.

`Engine.prepare_step` enforces the invariant that every optimizer's step relies on: each gradient
has been reduced over all its axes, and the copies of each weight are equal.
"""

import struct
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import ClassVar, NamedTuple

from torch import Tensor

from spectp import _torch
from spectp.comm.agreement import mismatched_ranks
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.errors import EVERY_RANK, RankError
from spectp.tensor.offload import DOWNLOADS
from spectp.tensor.placement import can_have_gradient
from spectp.zero import gradient_hooks
from spectp.zero.coordinator import Coordinator, Request, RequestKind
from spectp.zero.drift import GradientChecksums, refuse_drifted_weights
from spectp.zero.param_state import GradState, ParamState, Sync, ZeroSettings
from spectp.zero.reducer import Reducer


class _StepStart(NamedTuple):
    """What a rank tells the others before a step."""

    parameters: int  # a checksum of which they are
    with_gradients: int  # and of which have a gradient
    needs_sync: bool


_STEP_START = struct.Struct("II?")


@contextmanager
def syncing(settings: Iterable[ZeroSettings], sync: Sync) -> Iterator[None]:
    before = {one: one.sync for one in settings}
    try:
        for one in before:
            one.sync = sync
        yield
    finally:
        for one, value in before.items():
            one.sync = value


class Engine:
    """Reduces the gradients of all the parameters that it manages. `Engine.of` finds it."""

    # torch's optimizer hooks are global, and find the engines here.
    _of_groups: ClassVar[dict[ProcessGroup, "Engine"]] = {}

    @classmethod
    def of(cls, pg: ProcessGroup) -> "Engine":
        if pg not in cls._of_groups:
            cls._of_groups[pg] = Engine(pg)
        return cls._of_groups[pg]

    @classmethod
    def state_of(cls, parameter: Tensor) -> ParamState | None:
        """The record of `parameter`, in whichever engine manages it."""
        for engine in cls._of_groups.values():
            if (state := engine._by_id.get(id(parameter))) is not None:
                return state
        return None

    @classmethod
    def release(cls, parameter: Tensor) -> None:
        if (state := cls.state_of(parameter)) is not None:
            engine = cls.of(state.pg)
            for handle in state.hooks:
                handle.remove()
            gradient_hooks.restore_deferred_hooks(parameter)
            engine._reducer.move(state, GradState.REDUCED)
            del engine._by_id[id(parameter)]

    def __init__(self, pg: ProcessGroup) -> None:
        self.pg, self._voters = pg, pg.axis(pg.mesh.data_axes.reduce)
        self._states: list[ParamState] = []  # never shortened, since ranks name them by position
        self._by_id: dict[int, ParamState] = {}  # of the parameters that are alive
        self.coordinator = Coordinator(pg)
        self.coordinator.gradients = self._reducer = Reducer(pg, self._states, self.coordinator)
        self._checksums = GradientChecksums(pg)
        self._backward_tasks: set[int] = set()  # those whose end is awaited
        self._models_in_backward: set[ZeroSettings] = set()
        self._backward_has_failed = False

    def manage(self, parameters: dict[Tensor, str], settings: ZeroSettings) -> None:
        """A collective. From now on, backward reduces these named parameters' gradients."""
        for parameter, name in parameters.items():
            if (state := self._by_id.get(id(parameter))) is None:
                self.release(parameter)
                state = self._add(parameter, settings)
            else:
                state.configure(settings)
            state.name = repr(name) if name else state.name
            if (self._voters.size > 1 or settings.offload) and not state.hooks:
                self._hook(state)
        self.coordinator.reset_trace()

    def _add(self, parameter: Tensor, settings: ZeroSettings) -> ParamState:
        state = ParamState(len(self._states), parameter, self.pg, settings)
        self._states.append(state)
        self._by_id[id(parameter)] = state
        weakref.finalize(parameter, self._by_id.pop, id(parameter), None).atexit = False
        return state

    def _hook(self, state: ParamState) -> None:
        if can_have_gradient(parameter := state.parameter) and not parameter.is_inference():
            before = gradient_hooks.BeforeAccumulating(state, self._reducer, self._on_gradient)
            after = gradient_hooks.AfterAccumulating(state, self._reducer)
            is_trainable = parameter.requires_grad
            parameter.requires_grad_()  # a frozen parameter gets the hooks too, as it may thaw
            state.hooks.append(parameter.register_hook(before))
            state.hooks.append(parameter.register_post_accumulate_grad_hook(after))
            parameter.requires_grad_(is_trainable)

    def barrier(self) -> None:
        """Waits for the data ranks, while serving weights to those that still run a model."""
        self.coordinator.wait_for(Request(RequestKind.BARRIER, False))

    def _on_gradient(self, state: ParamState) -> None:
        self._models_in_backward.add(state.settings)
        # Other ranks may need this one's shards until their backward has ended.
        if state.is_sharded or state.settings.has_experts or state.settings.sync is not Sync.NONE:
            self.await_end_of_backward()

    def await_end_of_backward(self, *_: object) -> None:
        if self.coordinator.is_serving_experts:  # that backward pass is another rank's
            return
        if (task := _torch.graph_task()) not in self._backward_tasks:
            ended, failed = partial(self._end_backward, task), partial(self._fail_backward, task)
            _torch.after_backward(gradient_hooks.EndOfBackward(ended, failed))
            self._backward_tasks.add(task)

    def _end_backward(self, task: int) -> None:
        self._backward_tasks.discard(task)
        if (outer := _torch.running_node()) is not None:
            # This was the inner pass of reentrant checkpointing, and the real one goes on.
            outer.register_hook(self.await_end_of_backward)
            return
        models, self._models_in_backward = self._models_in_backward, set()
        self._finish_grad_sync([s for s in list(self._by_id.values()) if s.settings in models])
        delivered, self._reducer.delivered = self._reducer.delivered, set()
        for state in sorted(delivered, key=lambda state: -state.index):
            gradient_hooks.run_deferred_hooks(state)

    def _fail_backward(self, task: int) -> None:
        self._backward_tasks.discard(task)
        self._reducer.abandon_pass()
        self._backward_has_failed = True

    def _finish_grad_sync(self, watched: Sequence[ParamState]) -> None:
        """Reduces all that is left, and compares the copies of `watched` that were written to."""
        written = [state.index for state in watched if state.may_have_drifted()]
        request = Request(RequestKind.END_OF_BACKWARD, True, may_have_drifted=bool(written))
        votes = self.coordinator.wait_for(request)
        self._backward_has_failed = False
        DOWNLOADS.wait()
        if any(vote.may_have_drifted for vote in votes):
            indices = self._voters.union_of("written weights", written, len(self._states))
            refuse_drifted_weights([self._states[index] for index in indices], self.pg)

    def _sync_now(self, states: Sequence[ParamState], unreduced: Sequence[ParamState]) -> None:
        for state in unreduced:
            if state.grad_state is GradState.REDUCED:
                self._reducer.move(state, GradState.HELD)
        with syncing((state.settings for state in states), Sync.FULL):
            self._finish_grad_sync(states)
        if _torch.running_node() is None:  # in mid-pass, these still wait for their deferred hooks
            self._reducer.delivered.clear()

    def finish_checks(self, everyone: Axis) -> None:
        """A collective. Waits for the device, to compare what `prepare_step` compares late."""
        self._checksums.wait()
        self._checksums.differ(everyone.exchange("late gradients", self._checksums.pack([])))

    def prepare_step(self, states: Sequence[ParamState]) -> None:
        """A barrier of all ranks, after which `states` have reduced gradients and equal copies."""
        for state in states if self._backward_has_failed else ():
            if state.grad_state is not GradState.REDUCED:
                state.refuse_leftover()
        unreduced = [state for state in states if state.is_unreduced()]
        if self._voters.size == 1:  # a rank's own gradient is the mean, and only takes its layout
            for state in (one for one in unreduced if one.settings.casts_or_offloads):
                if (grad := state.grad) is not None and not grad.is_sparse:
                    state.set_mean(state.own_gradient(), is_shard=False)
            unreduced = []
            DOWNLOADS.wait()
        if _torch.running_node() is not None:  # other ranks may be waiting for this one in a vote
            self._sync_now(states, unreduced)
            unreduced = []
        is_unusual = self._backward_has_failed or self.coordinator.is_replaying
        mine = _StepStart(
            zlib.crc32(repr([state.index for state in states]).encode()),
            zlib.crc32(bytes(state.grad is None for state in states)),
            is_unusual or bool(unreduced) or any(state.may_have_drifted() for state in states),
        )
        message, everyone = _STEP_START.pack(*mine), self.pg.everyone
        found = everyone.exchange(
            "the start of an optimizer's step", message + self._checksums.pack(states)
        )
        starts = [_StepStart(*_STEP_START.unpack_from(one)) for one in found]
        if others := mismatched_ranks(everyone, [start.parameters for start in starts]):
            raise RankError(
                f"{others} and rank {everyone.ranks[0]} step different parameters. Step the same "
                f"optimizers in the same order on all ranks. {EVERY_RANK}"
            )
        do_gradients_differ = self._checksums.differ([one[len(message) :] for one in found])
        if do_gradients_differ or len({start.with_gradients for start in starts}) > 1:
            self._sync_now(states, [state for state in states if state.grad is not None])
        elif any(start.needs_sync for start in starts):
            self._sync_now(states, unreduced)
