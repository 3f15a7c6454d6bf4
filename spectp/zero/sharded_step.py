"""Stages 1 and 2: lets a stock optimizer step only this rank's shard of each whole parameter.

For the length of the step, each parameter *is* a sharded tensor whose shard is a slice of its own
storage. The object stays the same, so its attributes, its group and its key in `optimizer.state`
need no mirror. State that the optimizer makes from it is sharded alike. Since a sharded tensor is
the whole tensor, an optimizer that looks at whole matrices takes its usual step.
"""

from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.axis import Axis
from spectp.comm.buckets import BUCKET_ELEMENTS, buckets
from spectp.comm.pieces import take
from spectp.comm.torch_transport import Channel
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import ShardedParameter
from spectp.tensor.meta import in_order
from spectp.tensor.placement import LAYOUT_ATTRIBUTES, placement
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import assemble, layout_of, meta_for, order_of, stored, wrap
from spectp.zero.bucket_collectives import Finish, start_all_gather
from spectp.zero.param_state import ParamState


class ShardForm:
    """One parameter's sharded form, which `enter` swaps in and `leave` swaps out again."""

    def __init__(self, state: ParamState) -> None:
        assert state.share is not None
        self.state, self.share, self.parameter = state, state.share, state.parameter
        layout, pg, order = self.share.layout, state.pg, order_of(self.parameter)
        self._whole = local_tensor(self.parameter).detach()
        self._first_shard = shard = in_order(self._slice(self._whole), order)
        self._first_version = _torch.version(shard)
        compute = placement(self.parameter)[2]
        self._other = wrap(shard, meta_for(shard, layout, pg, order, compute), ShardedParameter)
        self._other._declared = pg, layout, compute
        grad = self.parameter.grad
        if grad is not None and not grad.is_sparse and layout_of(grad) != layout:
            own = self._slice(shard_of(grad, layout.without_zero, pg))
            grad = assemble(own, layout, pg, order)
        self._grad, self.has_gradient = grad, grad is not None
        self._grad_version = grad is not None and _torch.version(stored(grad))
        with _torch.no_torch_function():
            Tensor.requires_grad_(self._other, self.parameter.requires_grad)
            self._other.grad_dtype, self._other.grad = None, grad
        self._shard_attributes = vars(self._other)

    def _slice(self, whole: Tensor) -> Tensor:
        rank = self.state.pg.coordinate(self.state.axes.shard)
        return take(whole, self.share.dim, self.share.cut, rank)

    @property
    def shard(self) -> Tensor:
        """An optimizer may have replaced it, by assigning to `.data`."""
        return self._shard_attributes["_local"]

    def was_written(self) -> bool:
        shard = self.shard
        return shard is not self._first_shard or _torch.version(shard) != self._first_version

    def _swap(self) -> None:
        own = {k: v for k, v in vars(self.parameter).items() if k not in LAYOUT_ATTRIBUTES}
        vars(self._other).update(own)
        _torch.swap_objects(self.parameter, self._other)

    def enter(self) -> None:
        self.state.is_stepping_on_shard = True
        self._swap()

    def leave(self) -> None:
        if vars(self.parameter) is self._shard_attributes:
            self._swap()
            # The step has cleared or changed the gradient, of which only the shard is now valid.
            grad = self._other.grad
            version = grad is not None and _torch.version(stored(grad))
            if grad is not self._grad or version != self._grad_version:
                self.parameter.grad = grad
        self.state.is_stepping_on_shard = False

    def write_whole(self, value: Tensor) -> None:
        self._whole.copy_(value)
        torch.autograd.graph.increment_version(self.parameter)


@torch.no_grad()
def all_gather_updates(forms: Sequence[ShardForm], channel: Channel) -> None:
    """Fills the parameters with every rank's updated shard, with two buckets under way."""

    def wait(bucket: list[ShardForm], finish: Finish) -> None:
        for form, whole in zip(bucket, finish(), strict=True):
            form.write_whole(whole)

    pending = deque[tuple[list[ShardForm], Finish]]()
    by_axis = defaultdict[Axis, list[ShardForm]](list)
    for form in forms:
        by_axis[form.state.pg.axis(form.state.axes.shard, channel)].append(form)
    for axis, alike in by_axis.items():
        for bucket in buckets(alike, lambda form: form.parameter, BUCKET_ELEMENTS // 8):
            shards, shares = [form.shard for form in bucket], [form.share for form in bucket]
            pending.append((bucket, start_all_gather(shards, shares, axis, "updates")))
            if len(pending) > axis.transport(shards[0]).asynchronous:
                wait(*pending.popleft())
    for one in pending:
        wait(*one)
