"""Gives a model's tensors their final form, one at a time, so that no rank holds them all."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum, libc
from spectp.plan import tape
from spectp.plan.lazy import LazyTensor, make_real
from spectp.plan.optimizer_state import watch_optimizers
from spectp.spec.layout import Layout
from spectp.spec.specs import ComputeSpec
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.respec import install, set_layout, stored_layout

Placement = tuple[Layout, ComputeSpec | None]


class SliceReader:
    """A lazy tensor's source that can deliver one rank's shard without reading the rest."""

    def __call__(self) -> torch.Tensor:
        raise NotImplementedError

    def shard(self, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
        raise NotImplementedError


def make_equal(tensor: torch.Tensor, axis: Axis) -> None:
    """Gives `tensor` the first rank's value. Where they agree already, only checksums travel."""
    if axis.size > 1 and not (
        tensor.is_meta or tensor.is_sparse or isinstance(tensor, ShardedTensor)
    ):
        sums = axis.exchange("compare weights", checksum(tensor).to_bytes(4, "big"))
        if len(set(sums)) > 1:
            axis.broadcast_(tensor.data)


def lazy_attributes(module: nn.Module) -> Iterator[Any]:
    """Lazy buffers, and lazy tensors that modules keep in ordinary attributes."""
    for sub in module.modules():
        for leaf in _torch.tree_leaves(list(vars(sub).values())):
            if isinstance(leaf, LazyTensor) and not isinstance(leaf, nn.Parameter):
                yield leaf


def materialize_attributes(module: nn.Module) -> None:
    for tensor in lazy_attributes(module):
        make_real(tensor)


def _read_directly(tensor: LazyTensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor | None:
    nodes = tape.needed([tensor.slot.cell])
    copies = (torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
    if not isinstance(nodes[0].op, SliceReader) or any(node.op not in copies for node in nodes[1:]):
        return None
    slots = [tensor.slot, *(slot for node in nodes for slot in node.slots)]
    if not all(
        s.fills_cell and s.like.is_contiguous() and s.like.shape == tensor.shape for s in slots
    ):
        return None
    shard = nodes[0].op.shard(layout, pg)
    for node in nodes[1:]:
        shard = node.op(shard, **node.arguments[1])
    return shard


def _return_freed_memory() -> None:
    """glibc would keep the holes that whole tensors leave between the shards."""
    with suppress(AttributeError):
        libc().malloc_trim(0)


def place_parameters(
    module: nn.Module,
    placements: Mapping[torch.Tensor, Placement],
    pg: ProcessGroup,
    equal_over: Axis | None,
) -> None:
    """Lays each parameter out as `placements` says, materialising those that are lazy."""
    watch_optimizers()
    lazy = [tensor for tensor in placements if isinstance(tensor, LazyTensor)]
    devices = {tensor.device for tensor in lazy}
    # In the order of their last ops, the chain of random draws is replayed only once.
    order = {id(tensor): tensor.slot.cell.writers[-1].time for tensor in lazy}
    if equal_over is not None and lazy:
        first = equal_over.exchange_json(
            "order of work", [order.get(id(t), -1) for t in placements]
        )[0]
        order = dict(zip(map(id, placements), first, strict=True))
    for tensor in sorted(placements, key=lambda tensor: order.get(id(tensor), -1)):
        layout, compute = placements[tensor]
        if isinstance(tensor, LazyTensor):
            shard = _read_directly(tensor, stored_layout(layout, pg), pg)
            whole = tape.evaluate(tensor.slot) if shard is None else None
            del tensor.slot
            if shard is not None:
                install(tensor, shard, pg, layout, compute)
                continue
            assert whole is not None
            install(tensor, whole, None, Layout(), None)
            del whole
        if equal_over is not None:
            make_equal(tensor, equal_over)
        set_layout(tensor, pg, layout, compute)
        if lazy:
            _return_freed_memory()
    materialize_attributes(module)
    for device in devices:
        tape.catch_up(tape.default_generator(device))
    if lazy:
        tape.forget_pending()
    if equal_over is not None:
        for buffer in module.buffers():
            make_equal(buffer, equal_over)
