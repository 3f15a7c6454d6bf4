"""Averages gradients over the data ranks during backward, for all three stages.

Ranks may use different parameters, in different orders, or one several times. So they follow no
fixed schedule: whoever has filled a bucket asks for a *round*, in which all ranks say which
gradients they have waiting, and reduce all of those; a rank without one adds zeros.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.comm.pieces import place, resized
from spectp.comm.process_group import ProcessGroup
from spectp.errors import RankError, ShardError
from spectp.runtime.steps import before_step
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import gradient_layout, local_tensor
from spectp.tensor.data_axis import is_data_split
from spectp.tensor.placement import can_have_gradient
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import assemble, order_of
from spectp.zero.negotiation import Need, Vote, negotiator_for
from spectp.zero.partition import Share, average_in_place, buckets, scatter_means, share_of
from spectp.zero.sparse import sparse_means

BUCKET_ELEMENTS = 2**23


@dataclass(eq=False)
class Policy:
    scatters: bool = False  # does each rank keep only its share of the mean?
    bucket: int = BUCKET_ELEMENTS
    lends: bool = False  # may other ranks need this one's weights until their backward has ended?
    paused: int = 0


@dataclass(eq=False)
class _Entry:
    parameter: "weakref.ref[Tensor]"
    policy: Policy
    share: Share | None
    waiting: bool = False
    is_torn: bool = False  # from when the ranks agree to average it until this one has the result
    averaged: "weakref.ref[Tensor] | None" = None

    @property
    def scatters(self) -> bool:
        return self.policy.scatters and self.share is not None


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


class Reducer:
    """Whatever interrupts it, all of a gradient is in `.grad`, where `zero_grad` finds it.

    The true gradient is always the mean of the ranks' own.
    """

    def __init__(self, pg: ProcessGroup) -> None:
        self._pg, self._axis = pg, pg.axis(DP)
        self._entries: list[_Entry] = []  # never shortened: ranks name entries by position
        self._by_parameter = WeakIdKeyDictionary()
        self._tasks: set[int] = set()
        self._waiting_elements = 0
        self._has_rounds, self._has_failed = False, False  # of the latest backward pass
        self._negotiator = negotiator_for(pg)
        self._negotiator.average = self._round
        before_step.append(self._before_step)

    def manage(self, parameters: Iterable[Tensor], policy: Policy, take_over: bool = True) -> None:
        for parameter in filter(can_have_gradient, parameters if self._axis.size > 1 else ()):
            entry, share = self._by_parameter.get(parameter), share_of(parameter, self._pg)
            if entry is None:
                entry = self._by_parameter[parameter] = _Entry(
                    weakref.ref(parameter), policy, share
                )
                self._entries.append(entry)
                trainable = parameter.requires_grad  # a frozen one may thaw later
                parameter.requires_grad_().register_hook(partial(self._before_accumulating, entry))
                parameter.register_post_accumulate_grad_hook(partial(self._accumulated, entry))
                parameter.requires_grad_(trainable)
            elif take_over and (policy.scatters or not is_data_split(parameter)):
                entry.policy = policy
            entry.share = share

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

    def settle(self, parameters: Iterable[Tensor]) -> None:
        """Also averages what backward did not: gradients set by hand, or left by `no_sync`."""
        for parameter in parameters:
            entry, grad = self._by_parameter.get(parameter), parameter.grad
            if entry is not None and grad is not None and not is_data_split(grad):
                entry.waiting |= entry.averaged is None or entry.averaged() is not grad
        self._finish()

    def _before_step(self, parameters: list[Tensor]) -> bool:
        for parameter in parameters if self._has_failed else ():
            entry = self._by_parameter.get(parameter)
            if entry is not None and (entry.waiting or entry.is_torn):
                _refuse_leftover(parameter)
        return bool(self._entries) and any(map(self._by_parameter.__contains__, parameters))

    @_torch.hidden_from_compiler
    def _before_accumulating(self, entry: _Entry, grad: Tensor) -> None:
        if entry.policy.lends or not entry.policy.paused:
            self.meet_at_end_of_backward()
        if (parameter := entry.parameter()) is None:
            return
        if entry.is_torn:
            _refuse_leftover(parameter)
            entry.is_torn = False
        entry.waiting = True
        self._unscatter(entry, parameter)

    def _unscatter(self, entry: _Entry, parameter: Tensor) -> None:
        """Turns a share of the mean into a gradient of this rank's own, which can be added to."""
        if entry.share is not None and parameter.grad is not None and is_data_split(parameter.grad):
            (_, dim, cut), piece = entry.share, local_tensor(parameter.grad)
            whole = piece.new_zeros(resized(piece.shape, dim, cut.size))
            place(whole, dim, cut, self._axis.rank, piece * self._axis.size)
            layout, order = gradient_layout(parameter), order_of(parameter)
            parameter.grad = assemble(whole, layout, self._pg, order)

    @_torch.hidden_from_compiler
    def _accumulated(self, entry: _Entry, parameter: Tensor) -> None:
        entry.waiting = True
        if not entry.policy.paused:
            self._waiting_elements += parameter.numel()
            if self._waiting_elements >= entry.policy.bucket:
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
        self._has_rounds, self._has_failed = False, True

    def _finish(self) -> None:
        self._negotiator.obtain(Vote(Need.END_OF_BACKWARD, True))
        self._has_failed = False

    def _round(self, is_last: bool) -> None:
        mine = list(map(_offer, self._entries))
        flags = torch.sparse_coo in mine, not self._has_rounds, self._has_rounds
        *waiting, has_sparse, is_first, is_later = self._axis.union(
            "gradient averaging", [*map(bool, mine), *flags]
        )
        self._waiting_elements = 0
        self._has_rounds = not is_last and not (is_first and is_later)
        if is_first and is_later:
            raise RankError(
                "a backward pass failed on some data ranks only, and they have gone on to the "
                "next. Call zero_grad() on all ranks, and go on from the same step"
            )
        pairs = zip(self._entries, waiting, strict=True)
        due: list[Any] = [(entry, entry.parameter()) for entry, flag in pairs if flag]
        for entry, _ in due:
            entry.is_torn = True
        with torch.no_grad():
            if has_sparse:
                self._average_sparse(due)
            for scatters in (True, False):
                alike = [pair for pair in due if pair[0].is_torn and pair[0].scatters == scatters]
                limit = min((entry.policy.bucket for entry, _ in alike), default=0)
                for bucket in buckets(alike, lambda pair: pair[1], limit):
                    (self._scatter if scatters else self._average)(bucket)

    def _own_gradient(self, entry: _Entry, parameter: Tensor) -> Tensor:
        """This rank's tensor shard of its gradient, dense and plain; zeros if it has none."""
        self._unscatter(entry, parameter)
        grad, layout = parameter.grad, gradient_layout(parameter)
        if grad is not None:
            return shard_of(grad.to_dense() if grad.is_sparse else grad, layout, self._pg)
        shape = layout.local_shape(parameter.shape, self._pg.mesh, self._pg.rank())
        return local_tensor(parameter).new_zeros(shape)

    def _scatter(self, bucket: list[tuple[Any, Tensor]]) -> None:
        wholes = [self._own_gradient(*pair) for pair in bucket]
        means = scatter_means(wholes, [entry.share for entry, _ in bucket], self._axis)
        for (entry, parameter), mean in zip(bucket, means, strict=True):
            layout, order = entry.share.layout, order_of(parameter)
            _hand_over(entry, parameter, assemble(mean, layout, self._pg, order))

    def _average(self, bucket: list[tuple[_Entry, Tensor]]) -> None:
        wholes = [self._own_gradient(*pair) for pair in bucket]
        average_in_place(wholes, self._axis)
        for (entry, parameter), mean in zip(bucket, wholes, strict=True):
            grad = parameter.grad
            if grad is None or local_tensor(grad) is not mean:
                grad = assemble(mean, gradient_layout(parameter), self._pg, order_of(parameter))
            _hand_over(entry, parameter, grad)

    def _average_sparse(self, due: list[tuple[_Entry, Any]]) -> None:
        means = sparse_means([parameter for _, parameter in due], self._axis)
        for (entry, parameter), mean in zip(due, means, strict=True):
            if mean is not None:
                _hand_over(entry, parameter, mean)


def _offer(entry: _Entry) -> torch.layout | None:
    """The layout of the gradient that this rank has waiting, if any."""
    if not (entry.waiting or entry.is_torn) or entry.policy.paused:
        return None
    grad = getattr(entry.parameter(), "grad", None)
    if grad is not None and entry.is_torn:
        _refuse_leftover(entry.parameter())
    return None if grad is None else torch.sparse_coo if grad.is_sparse else torch.strided


def _hand_over(entry: _Entry, parameter: Tensor, mean: Tensor) -> None:
    parameter.grad = mean
    entry.averaged, entry.waiting, entry.is_torn = weakref.ref(mean), False, False


def _refuse_leftover(parameter: Any) -> None:
    if parameter.grad is not None and local_tensor(parameter.grad).any():
        raise ShardError(
            "a backward pass was interrupted before its gradients were averaged over the data "
            "ranks: call zero_grad() on all ranks, and run it again"
        )


reducer_for = cache(Reducer)
