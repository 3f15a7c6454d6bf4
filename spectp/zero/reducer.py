"""Averages gradients over the data ranks during backward, for all three stages.

Ranks may use different parameters, in different orders, or one several times. So they do not follow
a fixed schedule but negotiate: whoever has filled a bucket calls a *round*, in which all ranks say
which gradients they have waiting, and reduce all of those; a rank without one adds zeros. At the
end of backward, a rank keeps calling rounds until the others have ended too.
"""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from spectp import _torch
from spectp.comm.pieces import place, resized
from spectp.comm.process_group import ProcessGroup
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import gradient_layout, local_tensor
from spectp.tensor.data_axis import is_data_split
from spectp.tensor.placement import can_have_gradient
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import assemble, order_of
from spectp.zero.partition import Share, average_in_place, buckets, scatter_means, share_of

BUCKET_ELEMENTS = 2**23


@dataclass(eq=False)
class Policy:
    scatters: bool = False  # does each rank keep only its share of the mean?
    bucket: int = BUCKET_ELEMENTS
    paused: int = 0


@dataclass(eq=False)
class _Entry:
    parameter: "weakref.ref[Tensor]"
    policy: Policy
    share: Share | None
    waiting: bool = False
    earlier: Tensor | None = None  # the scattered gradient so far, while autograd uses .grad
    averaged: "weakref.ref[Tensor] | None" = None

    @property
    def scatters(self) -> bool:
        return self.policy.scatters and self.share is not None


class Reducer:
    def __init__(self, pg: ProcessGroup) -> None:
        self._pg, self._axis = pg, pg.axis(DP)
        self._entries: list[_Entry] = []  # never shortened: ranks name entries by position
        self._by_parameter = WeakIdKeyDictionary()
        self._tasks: set[int] = set()
        self._waiting_elements = 0

    def manage(self, parameters: Iterable[Tensor], policy: Policy, take_over: bool = True) -> None:
        for parameter in filter(can_have_gradient, parameters if self._axis.size > 1 else ()):
            entry = self._by_parameter.get(parameter)
            if entry is None:
                entry = _Entry(weakref.ref(parameter), policy, share_of(parameter, self._pg))
                self._by_parameter[parameter] = entry
                self._entries.append(entry)
                trainable = parameter.requires_grad  # a frozen one may thaw later
                parameter.requires_grad_().register_hook(partial(self._before_accumulating, entry))
                parameter.register_post_accumulate_grad_hook(partial(self._accumulated, entry))
                parameter.requires_grad_(trainable)
            elif take_over and (policy.scatters or not is_data_split(parameter)):
                entry.policy = policy

    @contextmanager
    def pausing(self, parameters: Iterable[Tensor]) -> Iterator[None]:
        policies = {self._by_parameter[p].policy for p in parameters if p in self._by_parameter}
        for policy in policies:
            policy.paused += 1
        try:
            yield
        finally:
            for policy in policies:
                policy.paused -= 1

    def settle(self, parameters: Iterable[Tensor]) -> None:
        """Also averages what backward did not: gradients set by hand, or left by `no_sync`."""
        for parameter in parameters:
            entry, grad = self._by_parameter.get(parameter), parameter.grad
            if entry is not None and grad is not None and not is_data_split(grad):
                entry.waiting |= entry.averaged is None or entry.averaged() is not grad
        self._finish()

    @_torch.hidden_from_compiler
    def _before_accumulating(self, entry: _Entry, grad: Tensor) -> None:
        parameter = entry.parameter()
        if not entry.policy.paused:
            self._at_end_of_backward()
        if parameter is None or parameter.grad is None or not is_data_split(parameter.grad):
            return
        if entry.policy.paused:  # it must stay in .grad, where zero_grad can find it
            parameter.grad = self._unscattered(entry, parameter, parameter.grad)
        else:
            entry.earlier, parameter.grad = parameter.grad, None

    def _unscattered(self, entry: _Entry, parameter: Tensor, grad: Tensor) -> Tensor:
        """A gradient of this rank's own, such that the mean over the ranks is `grad`."""
        assert entry.share is not None
        (_, dim, cut), piece = entry.share, local_tensor(grad)
        whole = piece.new_zeros(resized(piece.shape, dim, cut.size))
        place(whole, dim, cut, self._axis.rank, piece * self._axis.size)
        return assemble(whole, gradient_layout(parameter), self._pg, order_of(parameter))

    @_torch.hidden_from_compiler
    def _accumulated(self, entry: _Entry, parameter: Tensor) -> None:
        entry.waiting = True
        if not entry.policy.paused:
            self._waiting_elements += parameter.numel()
            if self._waiting_elements >= entry.policy.bucket:
                self._round(ended=False)

    def _at_end_of_backward(self, *_: Any) -> None:
        task = _torch.graph_task()
        if task not in self._tasks:
            self._tasks.add(task)
            _torch.after_backward(partial(self._backward_ended, task))

    def _backward_ended(self, task: int) -> None:
        self._tasks.discard(task)
        outer = _torch.running_node()
        if outer is not None:  # this was reentrant checkpointing's own pass, inside the real one
            outer.register_hook(self._at_end_of_backward)
        else:
            self._finish()

    def _finish(self) -> None:
        while self._round(ended=True):
            pass
        for entry in self._entries:
            if entry.earlier is not None and (parameter := entry.parameter()) is not None:
                parameter.grad, entry.earlier = entry.earlier, None  # autograd.grad left none

    def _round(self, ended: bool) -> bool:
        """Returns whether some rank has not ended yet."""
        mine = [
            entry.waiting
            and not entry.policy.paused
            and getattr(entry.parameter(), "grad", None) is not None
            for entry in self._entries
        ]
        *waiting, going_on = self._axis.union("gradient averaging", [*mine, not ended])
        self._waiting_elements = 0
        due = [
            (entry, entry.parameter())
            for entry, flag in zip(self._entries, waiting, strict=True)
            if flag
        ]
        with torch.no_grad():
            for scatters in (True, False):
                alike: list[Any] = [pair for pair in due if pair[0].scatters == scatters]
                limit = min((entry.policy.bucket for entry, _ in alike), default=0)
                for bucket in buckets(alike, lambda pair: pair[1], limit):
                    (self._scatter if scatters else self._average)(bucket)
        return going_on

    def _own_gradient(self, entry: _Entry, parameter: Tensor) -> Tensor:
        """This rank's tensor shard of its gradient, dense and plain; zeros if it has none."""
        entry.waiting = False
        grad, layout = parameter.grad, gradient_layout(parameter)
        if grad is not None and is_data_split(grad):
            entry.earlier, grad = grad, None
        if grad is not None:
            return shard_of(grad.to_dense() if grad.is_sparse else grad, layout, self._pg)
        shape = layout.local_shape(parameter.shape, self._pg.mesh, self._pg.rank())
        return local_tensor(parameter).new_zeros(shape)

    def _scatter(self, bucket: list[tuple[Any, Tensor]]) -> None:
        wholes = [self._own_gradient(*pair) for pair in bucket]
        means = scatter_means(wholes, [entry.share for entry, _ in bucket], self._axis)
        for (entry, parameter), mean in zip(bucket, means, strict=True):
            if entry.earlier is not None:
                mean += local_tensor(entry.earlier)
            parameter.grad = assemble(mean, entry.share.layout, self._pg, order_of(parameter))
            entry.earlier = None

    def _average(self, bucket: list[tuple[_Entry, Tensor]]) -> None:
        wholes = [self._own_gradient(*pair) for pair in bucket]
        average_in_place(wholes, self._axis)
        for (entry, parameter), mean in zip(bucket, wholes, strict=True):
            if parameter.grad is None or local_tensor(parameter.grad) is not mean:
                parameter.grad = assemble(
                    mean, gradient_layout(parameter), self._pg, order_of(parameter)
                )
            entry.averaged = weakref.ref(parameter.grad)


reducer_for = cache(Reducer)
