"""Averages gradients over the data ranks during backward, for all three stages.

Ranks may use different parameters, in different orders, or one several times. So whoever has filled
a bucket asks for a *round*, in which all ranks say which gradients they have waiting, and reduce
all of those; a rank without one adds zeros. Each bucket travels while backward goes on.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch, devices
from spectp.comm.axis import Axis
from spectp.comm.buckets import BUCKET_ELEMENTS, buckets
from spectp.comm.process_group import ProcessGroup
from spectp.errors import RankError
from spectp.spec.mesh import DP
from spectp.tensor.placement import can_have_gradient
from spectp.tensor.unshard import is_zero_sharded
from spectp.zero.coordinator import Averager, Need, Vote, negotiator_for
from spectp.zero.gradients import Gradient, Policy
from spectp.zero.partition import share_of, start_averaging, start_scattering
from spectp.zero.prefetch import Errand
from spectp.zero.sparse import sparse_means
from spectp.zero.steps import Gradients, before_step


class _Ending:
    """Autograd calls this when a backward pass ends, and drops it uncalled if the pass fails."""

    def __init__(self, ended: Callable[[], None], failed: Callable[[], None]) -> None:
        self._ended, self._failure = ended, weakref.finalize(self, failed)

    def __call__(self) -> None:
        try:
            self._ended()
            self._failure.detach()
        finally:
            self._failure()  # a traceback would keep this object alive


class _Flight(NamedTuple):
    """A bucket that is under way."""

    gradients: Sequence[Gradient]
    offered: Sequence[bool]
    scatters: bool
    elements: int
    means: Callable[[], list[Tensor]]


class Reducer(Averager):
    """Whatever interrupts it, all of a gradient is in `.grad`, where `zero_grad` finds it.

    The true gradient is always the mean of the ranks' own.
    """

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg, self._axis = pg, pg.axis(DP)
        self._gradients: list[Gradient] = []  # never shortened: ranks name them by position
        self._by_parameter = WeakIdKeyDictionary()
        self._tasks: set[int] = set()
        self._waiting_elements, self._has_failed = 0, False
        self._flights: deque[_Flight] = deque()
        self._offered: set[Gradient] = set()  # in the routine, since the last vote
        self._carrying: dict[Gradient, bool] = {}  # and whether it is a share that each carries
        self._negotiator = negotiator_for(pg)
        self._negotiator.averager = self
        before_step.append(self._before_step)

    def manage(self, parameters: Iterable[Tensor], policy: Policy, take_over: bool = True) -> None:
        count = len(self._gradients)
        for parameter in filter(can_have_gradient, parameters if self._axis.size > 1 else ()):
            if (gradient := self._by_parameter.get(parameter)) is None:
                gradient = self._by_parameter[parameter] = Gradient(parameter, policy, self._pg)
                self._gradients.append(gradient)
                trainable = parameter.requires_grad  # a frozen one may thaw later
                parameter.requires_grad_()
                parameter.register_hook(partial(self._before_accumulating, gradient))
                parameter.register_post_accumulate_grad_hook(partial(self._accumulated, gradient))
                parameter.requires_grad_(trainable)
            elif take_over and (policy.scatters or not is_zero_sharded(parameter)):
                gradient.policy = policy
            gradient.share = share_of(parameter, self._pg)
        if len(self._gradients) > count:
            self._negotiator.routine.forget()

    def manages(self, model: nn.Module) -> bool:
        return all(p in self._by_parameter for p in filter(can_have_gradient, model.parameters()))

    @contextmanager
    def pausing(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        policies = {self._by_parameter[p].policy for p in parameters if p in self._by_parameter}
        before = {policy: policy.paused for policy in policies}
        try:
            for policy in policies:
                policy.paused += 1
            yield
        finally:
            for policy, paused in before.items():
                policy.paused = paused

    def _unaveraged(self, parameters: Iterable[Tensor]) -> list[Gradient]:
        """What backward has not averaged: gradients set by hand, or left by `no_sync`."""
        found = []
        for parameter in parameters:
            gradient, grad = self._by_parameter.get(parameter), parameter.grad
            if gradient is not None and grad is not None and not is_zero_sharded(grad):
                is_averaged = gradient.averaged is not None and gradient.averaged() is grad
                found += [gradient] * (gradient.is_waiting or not is_averaged)
        return found

    def settle(self, parameters: Iterable[Tensor], is_agreed: bool = False) -> None:
        """Averages that too. With `is_agreed`, the ranks have just found that there is none."""
        for gradient in (found := self._unaveraged(parameters)):
            gradient.is_waiting = True
        is_needed = bool(found) or self._has_failed
        if is_needed or not is_agreed:
            is_needed = self._axis.union("gradients that are not averaged", [is_needed])[0]
        if is_needed:
            self._finish()

    def _before_step(self, parameters: list[Tensor]) -> Gradients:
        for parameter in parameters if self._has_failed else ():
            gradient = self._by_parameter.get(parameter)
            if gradient is not None and (gradient.is_waiting or gradient.is_torn):
                gradient.refuse_leftover()
        if not self._gradients or not any(map(self._by_parameter.__contains__, parameters)):
            return Gradients.OWN
        is_unusual = self._has_failed or self._negotiator.routine.has_begun
        is_pending = is_unusual or self._unaveraged(parameters)
        return Gradients.PENDING if is_pending else Gradients.AVERAGED

    @_torch.hidden_from_compiler
    def _before_accumulating(self, gradient: Gradient, grad: Tensor) -> None:
        if gradient.policy.lends or not gradient.policy.paused:
            self.meet_at_end_of_backward()
        if gradient.parameter() is None:
            return
        if gradient.is_torn:
            self._land()
        if gradient.is_torn:
            gradient.refuse_leftover()
            gradient.is_torn = False
        gradient.is_waiting = True
        gradient.unscatter()

    @_torch.hidden_from_compiler
    def _accumulated(self, gradient: Gradient, parameter: Tensor) -> None:
        gradient.is_waiting, gradient.stream = True, devices.stream_of(parameter)
        if not gradient.policy.paused:
            self._waiting_elements += parameter.numel()
            if self._waiting_elements >= gradient.policy.bucket:
                self._negotiator.obtain(Vote(Need.AVERAGING, True))

    def meet_at_end_of_backward(self, *_: Any) -> None:
        task = _torch.graph_task()
        if task not in self._tasks:
            ended, failed = (
                partial(self._backward_ended, task),
                partial(self._backward_failed, task),
            )
            _torch.after_backward(_Ending(ended, failed))
            self._tasks.add(task)

    def _backward_ended(self, task: int) -> None:
        self._tasks.discard(task)
        outer = _torch.running_node()
        if outer is not None:  # this was reentrant checkpointing's own pass, inside the real one
            outer.register_hook(self.meet_at_end_of_backward)
        else:
            self._finish()

    def _backward_failed(self, task: int) -> None:
        self._tasks.discard(task)
        self._flights.clear()
        for gradient in self._carrying:
            gradient.carried = None
        self.has_failed_in_routine |= self.has_averaged and self._negotiator.routine.has_begun
        self.has_averaged, self._has_failed = False, True

    def _finish(self) -> None:
        self._negotiator.obtain(Vote(Need.END_OF_BACKWARD, True))
        self._has_failed = False

    @property
    def has_gradients(self) -> bool:  # type: ignore[override]
        self._land()
        return bool(self._carrying) or any(one.offer() for one in self._gradients)

    def leave_routine(self, have_any_strayed: bool) -> None:
        """A mean to which no rank has added anything must not turn a None into zeros."""
        if have_any_strayed:
            self._land()
            mine = [gradient in self._offered for gradient in self._gradients]
            flags = self._axis.union("gradients that were offered", mine)
            for gradient, was_offered in zip(self._gradients, flags, strict=True):
                if not was_offered or gradient.carried is None:
                    gradient.carried = None
                    self._carrying.pop(gradient, None)
        self._offered.clear()
        self.has_strayed = self.has_failed_in_routine = False

    def average(self, votes: list[Vote]) -> None:
        is_last = all(vote.need == Need.END_OF_BACKWARD for vote in votes)
        is_out_of_step = len({vote.has_averaged for vote in votes}) > 1
        self._waiting_elements, self.has_averaged = 0, not (is_last or is_out_of_step)
        if is_out_of_step:
            raise RankError(
                "a backward pass failed on some data ranks only, and they have gone on to the "
                "next. Call zero_grad() on all ranks, and go on from the same step"
            )
        if not is_last or any(vote.has_gradients for vote in votes):
            with torch.no_grad():
                self._round()
        if is_last:
            self._land()

    def _round(self) -> None:
        if self._carrying:
            self._land()
        while self._carrying:
            Gradient.take_carried(*self._carrying.popitem())
        flying = {gradient for flight in self._flights for gradient in flight.gradients}
        mine = [None if gradient in flying else gradient.offer() for gradient in self._gradients]
        *flags, has_sparse = self._axis.union(
            "gradient averaging", [*map(bool, mine), torch.sparse_coo in mine]
        )
        due = [gradient for gradient, flag in zip(self._gradients, flags, strict=True) if flag]
        if flying.intersection(due):
            self._land()
        for gradient in due:
            gradient.is_torn = True
        if has_sparse:
            self._negotiator.routine.note(None)
            means = sparse_means([gradient.parameter() for gradient in due], self._axis)
            for gradient, mean in zip(due, means, strict=True):
                if mean is not None:
                    gradient.hand_over(mean, is_share=False)
        for scatters in (True, False):
            alike = [one for one in due if one.is_torn and one.scatters == scatters]
            limit = min((gradient.policy.bucket for gradient in alike), default=0)
            for bucket in buckets(alike, lambda gradient: gradient.parameter(), limit):
                self._negotiator.routine.note(self._errand(tuple(bucket), scatters))
                self._set_off(bucket, [True] * len(bucket), scatters, self._axis)

    def _errand(self, bucket: tuple[Gradient, ...], scatters: bool) -> Errand:
        def offers() -> list[bool]:
            may_offer = self.may_offer and not self.has_failed_in_routine
            return [
                may_offer
                and gradient.scatters == scatters
                and not gradient.is_torn
                and gradient.offer() is torch.strided
                for gradient in bucket
            ]

        @torch.no_grad()
        def start(axis: Axis) -> None:
            offered = offers()
            self._offered.update(g for g, flag in zip(bucket, offered, strict=True) if flag)
            self.has_strayed |= not all(offered)
            self._waiting_elements, self.has_averaged = 0, not self.has_failed_in_routine
            self._set_off(bucket, offered, scatters, axis)

        return Errand((bucket, scatters), start, is_ready=lambda: all(offers()))

    def _set_off(
        self, bucket: Sequence[Gradient], offered: Sequence[bool], scatters: bool, axis: Axis
    ) -> None:
        wholes = []
        for gradient, is_offered in zip(bucket, offered, strict=True):
            gradient.is_torn |= is_offered
            wholes.append(gradient.own() if is_offered else gradient.zeros())
        shares: Any = [gradient.share for gradient in bucket]
        means = (
            start_scattering(wholes, shares, axis) if scatters else start_averaging(wholes, axis)
        )
        self._flights.append(
            _Flight(bucket, offered, scatters, sum(map(torch.numel, wholes)), means)
        )
        is_at_once = not axis.transport(wholes[0]).asynchronous
        self._land(None if is_at_once else BUCKET_ELEMENTS)

    @torch.no_grad()
    def _land(self, staying: int | None = None) -> None:
        """Waits for the oldest flights, until `staying` elements are left beside the newest."""
        flights = self._flights
        while flights and (
            staying is None or sum(one.elements for one in flights) - flights[-1].elements > staying
        ):
            bucket, offered, scatters, _, means = flights.popleft()
            for gradient, is_offered, mean in zip(bucket, offered, means(), strict=True):
                if is_offered:
                    gradient.hand_over(mean, scatters)
                elif not self.has_failed_in_routine:
                    gradient.carried = mean if gradient.carried is None else gradient.carried + mean
                    self._carrying[gradient] = scatters


reducer_for = cache(Reducer)
