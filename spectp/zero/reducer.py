"""Reduces gradients in buckets during backward, at every stage.

Ranks may use different parameters, in different orders, or one several times. So a rank that has
filled a bucket asks for a *round*, in which all ranks say which gradients they have ready, and
reduce all of those; a rank without one adds zeros. Each bucket travels while backward goes on.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from spectp import devices
from spectp.comm.buckets import BUCKET_ELEMENTS, buckets
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.errors import RankError
from spectp.zero.bucket_collectives import Finish, start_all_reduce, start_reduce_scatter
from spectp.zero.coordinator import Coordinator, Request, RequestKind
from spectp.zero.param_state import GradState, ParamState, Sync
from spectp.zero.prefetch import CommOp
from spectp.zero.sparse import sparse_means

REDUCED, HELD, READY, IN_FLIGHT = GradState


class _PendingReduce(NamedTuple):
    states: Sequence[ParamState]
    sent: Sequence[bool]  # False where this rank has sent zeros in place of a gradient
    scatters: bool
    is_complete: bool  # False if it skips the all-reduce between copies
    elements: int
    finish: Finish


class Reducer:
    """The only writer of `ParamState.grad_state`. `states` is the engine's list of them."""

    def __init__(
        self, pg: ProcessGroup, states: Sequence[ParamState], coordinator: Coordinator
    ) -> None:
        self._pg, self._states, self._coordinator = pg, states, coordinator
        self._voters = pg.axis(pg.mesh.data_axes.reduce)
        # Indexes of the states, so that no round has to look at all parameters.
        self._ready: set[ParamState] = set()
        self._unreduced: set[ParamState] = set()
        self._ready_elements = 0
        self._pending: deque[_PendingReduce] = deque()
        self._sent_in_replay: set[ParamState] = set()  # since the last vote
        self._carrying: dict[ParamState, bool] = {}  # and whether each carries a shard
        self.delivered: set[ParamState] = set()  # those that have got a mean in this pass
        self.missed_trace = self.has_reduced = self.failed_in_replay = False

    def move(self, state: ParamState, to: GradState) -> None:
        if to is not REDUCED:
            self._unreduced.add(state)
        if to is READY:
            self._ready.add(state)
        state.grad_state = to
        if to is not READY:
            self._ready.discard(state)
        if to is REDUCED:
            self._unreduced.discard(state)

    def before_accumulating(self, state: ParamState) -> None:
        if state.grad_state is IN_FLIGHT:
            self._wait()
        if state.grad_state is IN_FLIGHT:  # its bucket was lost with a failed pass
            state.refuse_leftover()
        if state.grad_state is not READY:
            self.move(state, HELD)
        state.unshard_gradient()

    def after_accumulating(self, state: ParamState) -> None:
        state.stream = devices.stream_of(state.parameter)
        if state.is_syncing:
            self.move(state, READY)
            self._ready_elements += state.parameter.shape.numel()
            if self._ready_elements >= state.settings.bucket_elements:
                self._coordinator.reduce()

    def abandon_pass(self) -> None:
        self._pending.clear()
        self.delivered.clear()
        for state in self._carrying:
            state.carried = None
        self.failed_in_replay |= self.has_reduced and self._coordinator.is_replaying
        self.has_reduced = False

    def _due(self, is_last: bool) -> list[ParamState]:
        """Held gradients wait for the last round, since backward may still add to them."""
        due = []
        for state in list(self._unreduced if is_last else self._ready):
            if state.grad_state is IN_FLIGHT:
                state.refuse_leftover()
            if state.grad is None:
                self.move(state, REDUCED)
            elif (
                state.is_syncing if state.grad_state is READY else state.settings.sync is Sync.FULL
            ):
                due.append(state)
        return due

    def has_gradients(self) -> bool:
        self._wait()
        return bool(self._carrying or self._due(is_last=True))

    def _union(self, purpose: str, mine: Sequence[ParamState]) -> list[ParamState]:
        indices = [state.index for state in mine]
        return [self._states[i] for i in self._voters.union_of(purpose, indices, len(self._states))]

    def leave_replay(self, any_missed: bool) -> None:
        """Drops the means to which no rank has contributed, so that None does not become zeros."""
        if any_missed:
            self._wait()
            sent = set(self._union("gradients that were sent", list(self._sent_in_replay)))
            for state in list(self._carrying):
                if state not in sent or state.carried is None:
                    state.carried = None
                    del self._carrying[state]
        self._sent_in_replay.clear()
        self.missed_trace = self.failed_in_replay = False

    def reduce(self, votes: list[Request]) -> None:
        is_last = all(vote.kind == RequestKind.END_OF_BACKWARD for vote in votes)
        is_out_of_step = len({vote.has_reduced for vote in votes}) > 1
        self._ready_elements, self.has_reduced = 0, not (is_last or is_out_of_step)
        if is_out_of_step:
            raise RankError(
                "a backward pass failed on some data ranks only, and they have gone on to the "
                "next. Call zero_grad() on all ranks, and go on from the same step"
            )
        if not is_last or any(vote.has_gradients for vote in votes):
            self._round(is_last)
        if is_last:
            self._wait()

    def _add_carried(self) -> None:
        if self._carrying:
            self._wait()
        while self._carrying:
            state, is_shard = self._carrying.popitem()
            if state.carried is not None and state.is_alive:
                state.add_carried(is_shard)
                self.move(state, READY)

    @torch.no_grad()
    def _round(self, is_last: bool) -> None:
        """A collective. Finds the gradients that are due on any rank, and launches them."""
        self._add_carried()
        mine, count = self._due(is_last), len(self._states)
        # One index past the last parameter's says that some gradient is sparse.
        indices = [state.index for state in mine]
        indices += [count] * any(state.grad is not None and state.grad.is_sparse for state in mine)
        indices = self._voters.union_of("gradient averaging", indices, count + 1)
        due = [self._states[index] for index in indices if index < count]
        if {state for pending in self._pending for state in pending.states}.intersection(due):
            self._wait()
        for state in due:
            self.move(state, IN_FLIGHT)
        if count in indices:
            self._coordinator.record(None)
            means = sparse_means([state.parameter for state in due], self._voters)
            for state, mean in zip(due, means, strict=True):
                if mean is not None:
                    self._deliver(state, mean, is_shard=False, is_complete=True)
        dense = [state for state in due if state.grad_state is IN_FLIGHT]
        for scatters, axes in sorted({(one.scatters, one.axes) for one in dense}, reverse=True):
            alike = [one for one in dense if (one.scatters, one.axes) == (scatters, axes)]
            limit = min((state.settings.bucket_elements for state in alike), default=0)
            for bucket in buckets(alike, lambda state: state.parameter, limit):
                self._coordinator.record(self._replay_op(tuple(bucket), scatters))
                self._launch(bucket, [True] * len(bucket), scatters, Channel.MAIN)

    def _replay_op(self, bucket: tuple[ParamState, ...], scatters: bool) -> CommOp:
        """The op that reduces this bucket in a later pass, without a vote."""

        def can_send(state: ParamState) -> bool:
            is_in_pass = self._coordinator.in_backward and not self.failed_in_replay
            has_own = state.grad_state in (READY, HELD) and state.is_syncing
            if not (is_in_pass and has_own and state.scatters == scatters):
                return False
            return (grad := state.grad) is not None and not grad.is_sparse

        @torch.no_grad()
        def start(channel: Channel) -> None:
            sent = list(map(can_send, bucket))
            self._sent_in_replay.update(one for one, flag in zip(bucket, sent, strict=True) if flag)
            self.missed_trace |= not all(sent)
            self._ready_elements, self.has_reduced = 0, not self.failed_in_replay
            self._launch(bucket, sent, scatters, channel)

        def is_ready() -> bool:
            return all(state.grad_state is READY and can_send(state) for state in bucket)

        return CommOp((bucket, scatters), start, is_ready=is_ready)

    def _launch(
        self, bucket: Sequence[ParamState], sent: Sequence[bool], scatters: bool, channel: Channel
    ) -> None:
        """Starts to reduce a bucket. This rank adds zeros for each gradient that is not `sent`."""
        wholes = []
        for state, is_sent in zip(bucket, sent, strict=True):
            if is_sent:
                self.move(state, IN_FLIGHT)
            wholes.append(state.own_gradient() if is_sent else state.zeros())
        axes, dtype = bucket[0].axes, bucket[0].dtype
        axis = self._pg.axis(axes.shard if scatters else axes.reduce, channel)
        copies, is_complete = self._pg.axis(axes.replicate, channel), True
        if scatters:
            is_complete = copies.size == 1 or any(one.settings.sync is Sync.FULL for one in bucket)
            shares = [state.share for state in bucket if state.share is not None]
            crosses = is_complete and copies.size > 1
            finish = start_reduce_scatter(wholes, shares, dtype, axis, copies if crosses else None)
        elif axis.size > 1:
            finish = start_all_reduce(wholes, dtype, axis)
        else:  # experts that no other rank has, or a gradient that is only offloaded
            finish = wholes.copy
        elements = sum(map(torch.numel, wholes))
        self._pending.append(_PendingReduce(bucket, sent, scatters, is_complete, elements, finish))
        overlaps = self._voters.size > 1 and self._voters.transport(wholes[0]).asynchronous
        self._wait(BUCKET_ELEMENTS if overlaps else None)

    def _deliver(
        self, state: ParamState, mean: torch.Tensor, is_shard: bool, is_complete: bool
    ) -> None:
        if state.is_alive:
            state.set_mean(mean, is_shard)
            self.delivered.add(state)
        self.move(state, REDUCED if is_complete else HELD)

    @torch.no_grad()
    def _wait(self, staying: int | None = None) -> None:
        """Waits for the oldest buckets, until `staying` elements are left beside the newest."""
        pending = self._pending
        while pending and (
            staying is None or sum(one.elements for one in pending) - pending[-1].elements > staying
        ):
            states, sent, scatters, is_complete, _, finish = pending.popleft()
            for state, is_sent, mean in zip(states, sent, finish(), strict=True):
                if is_sent:
                    self._deliver(state, mean, scatters, is_complete)
                elif not self.failed_in_replay:
                    state.carried = mean if state.carried is None else state.carried + mean
                    self._carrying[state] = scatters
