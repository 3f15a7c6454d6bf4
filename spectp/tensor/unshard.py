"""Ops on tensors that ZeRO has sharded, or that expert ranks have.

Plain tensors differ from one data rank to the next, and so may sizes and scalars taken from them.
So whenever the model uses a sharded tensor, or it meets a plain one, it is *unsharded*: replaced by
a lazy view that gathers on each read. Autograd saves the view, not the gathered data, which is what
frees a weight between forward and backward. Optimizers and their like work on the shards.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.call_stack import OpenCalls
from spectp.comm.collectives import Along, collective, stack_over
from spectp.spec.cut import Cut
from spectp.spec.mesh import DP, EP, LOCAL
from spectp.tensor.lazy_view import Source, lazy
from spectp.tensor.offload import kept_on_device, shard_on_device
from spectp.tensor.redistribute import convert, shard_of
from spectp.tensor.wrapper import Sharded, assemble, layout_of, stored

forward = OpenCalls()  # the forward passes of models whose parameters are gathered or cast


def is_zero_sharded(tensor: Tensor) -> bool:
    return layout_of(tensor).is_data_parallel


def in_model() -> bool:
    """In a forward pass, or in the replay of one that activation checkpointing runs."""
    return bool(forward.frames and forward) or (_torch.in_backward() and torch.is_grad_enabled())


@contextmanager
def outside_model() -> Iterator[None]:
    """For what a hook or a signal handler may do in the middle of a pass, such as saving."""
    frames, forward.frames = forward.frames, []
    try:
        with torch.no_grad():
            yield
    finally:
        forward.frames = frames


def must_unshard(op: _torch.Op, tensors: list[Tensor], written: list[Tensor]) -> bool:
    """Whether `op` needs its ZeRO-sharded operands whole, or can work on their shards."""
    if any(map(is_zero_sharded, written)):
        return in_model()
    if _torch.op_name(op).startswith("_foreach") and not in_model():
        return False  # a list may mix sharded and plain tensors that never meet
    if in_model() or not all(map(is_zero_sharded, tensors)):
        return True
    keeps_shards = op is torch.ops.aten.detach.default or _torch.op_name(op).endswith("_like")
    tracked = torch.is_grad_enabled() and any(isinstance(t, nn.Parameter) for t in tensors)
    return tracked and not keeps_shards


def _first_change(before: Tensor, candidates: Tensor, shard: Tensor) -> Tensor:
    """`shard`, with each element replaced by the first candidate that differs from `before`."""
    for theirs in reversed(candidates.unbind()):
        shard = torch.where(theirs != before, theirs.to(shard.dtype), shard)
    return shard


class Unsharded(Source):
    """The source of a view that reads the whole tensor, in `dtype`."""

    def __init__(self, tensor: Sharded, dtype: torch.dtype) -> None:
        super().__init__(tensor)
        self.dtype, self.compute_dtype = dtype, tensor._compute_dtype
        self._param_source = tensor._param_source

    def gathered_by_zero(self) -> Tensor:
        """The plain shard that the tensor and expert axes leave to this rank."""
        if self._param_source and (whole := self._param_source.read(self.dtype)) is not None:
            return stored(whole)
        meta = self.tensor._meta
        dtype = self.dtype if self.dtype.itemsize < meta.dtype.itemsize else meta.dtype
        if forward.frames or _torch.in_backward():
            shard = kept_on_device(self.tensor, dtype)
        else:
            shard = shard_on_device(self.tensor).to(dtype)
        return convert(shard, meta.layout, meta.layout.without_zero, meta.pg).to(self.dtype)

    def read(self) -> Tensor:
        meta, layout = self.tensor._meta, self.tensor._meta.layout
        whole = convert(self.gathered_by_zero(), layout.without_zero, layout.unsharded, meta.pg)
        return assemble(whole, layout.unsharded, meta.pg, meta.order, meta.compute)

    def write(self, value: Tensor) -> None:
        """Each data rank has its own `value`. An element takes the first that changes it."""
        meta, shard = self.tensor._meta, shard_on_device(self.tensor)
        pg, present = meta.pg, meta.layout.unsharded
        values = shard_of(value, present, pg).unsqueeze(0)
        for split in filter(None, (meta.layout.on(EP), meta.layout.without(LOCAL).zero_split)):
            ranks, cut = split.cut.parts, present.local_cut(split, pg.mesh, pg.rank())
            senders = Cut.even(ranks * len(values), ranks)
            along = Along(pg, split.axis, 0, senders, split.dim + 1, cut)
            values, present = collective("all_to_all", values, along), present.plus(split)
        after = _first_change(shard.to(self.dtype), values, shard)
        if (copies := meta.layout.copy_axis) != DP and pg.mesh.degree(copies) > 1:
            after = _first_change(shard, stack_over(after, pg, copies), shard)
        with _torch.tracking_versions():
            self.tensor._local.copy_(after)


def unsharded_view(tensor: Sharded, dtype: torch.dtype | None = None) -> Tensor:
    meta = tensor._meta
    meta = meta.replace(dtype=dtype or meta.dtype, layout=meta.layout.unsharded)
    return lazy(Unsharded(tensor, meta.dtype), (), meta)


def assign_in_model(tensor: Tensor, value: object) -> bool:
    """Runs `tensor.data = value` as a write, if a model does that to its own sharded parameter."""
    if not (isinstance(tensor, Sharded) and is_zero_sharded(tensor) and in_model()):
        return False
    if not isinstance(value, Tensor) or value.shape != tensor.shape:
        return False
    with torch.no_grad(), _torch.no_torch_function():
        unsharded_view(tensor, value.dtype).copy_(value)
    return True
