"""Makes a model's deferred buffers, and reads a deferred weight's shard straight from a file."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.deferred import tape
from spectp.deferred.subclasses import deferred_within, is_foreign
from spectp.deferred.tensors import DeferredTensor, make_real
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.tensor.aliasing import held_tensors, overlapping


class SliceReader:
    """A lazy tensor's source that can deliver one rank's shard without reading the rest."""

    def __call__(self) -> torch.Tensor:
        raise NotImplementedError

    def shard(self, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
        raise NotImplementedError


def deferred_attributes(module: nn.Module) -> Iterator[Any]:
    """Lazy buffers, and lazy tensors that modules keep in ordinary attributes."""
    for sub in module.modules():
        for leaf in _torch.tree_leaves(list(vars(sub).values())):
            if isinstance(leaf, DeferredTensor) and not isinstance(leaf, nn.Parameter):
                yield leaf


def refuse_lazy_memory_ties(module: nn.Module) -> None:
    """Lazy tensors are made one at a time, each in memory of its own."""
    lazy = {n: t.slot for n, t in held_tensors(module).items() if isinstance(t, DeferredTensor)}
    ties = overlapping({name: (slot.cell, slot.like) for name, slot in lazy.items()})
    if name := next((name for name, _ in module.named_parameters() if name in ties), None):
        raise ShardError(
            f"{name!r} shares memory with {ties[name]!r}, which a lazy model cannot keep: build "
            "it without lazy=True, or use one Parameter in both places"
        )


def materialize_foreign(module: nn.Module) -> None:
    """Parameters of other libraries' classes that were not split, with all that they hold."""
    for parameter in filter(is_foreign, module.parameters()):
        for tensor in deferred_within(parameter):
            make_real(tensor)


def materialize_attributes(module: nn.Module) -> None:
    materialize_foreign(module)
    for tensor in deferred_attributes(module):
        make_real(tensor)


def read_directly(tensor: DeferredTensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor | None:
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
