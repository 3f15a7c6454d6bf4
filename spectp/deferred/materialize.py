"""Makes a model's deferred buffers, and whatever else is not split."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from spectp import _torch
from spectp.deferred.subclasses import deferred_within, is_foreign
from spectp.deferred.tensors import DeferredTensor, make_real
from spectp.errors import ShardError
from spectp.tensor.aliasing import held_tensors, overlapping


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
    """Materialises the unsplit parameters that are of other libraries' tensor classes."""
    for parameter in filter(is_foreign, module.parameters()):
        for tensor in deferred_within(parameter):
            make_real(tensor)


def materialize_attributes(module: nn.Module) -> None:
    materialize_foreign(module)
    for tensor in deferred_attributes(module):
        make_real(tensor)
