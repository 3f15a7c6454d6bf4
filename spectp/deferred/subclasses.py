"""Lets other libraries make their own parameter classes around deferred tensors."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.deferred.tensors import DeferredTensor
from spectp.tensor.classes import SpecParameter


def is_foreign(parameter: torch.Tensor) -> bool:
    kind = type(parameter)
    return kind not in (nn.Parameter, DeferredTensor) and not issubclass(kind, SpecParameter)


@cache
def _deferred_class(kind: Any) -> type:
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        with deferring_subclasses():
            return kind.to(self, *args, **kwargs)

    return type(kind.__name__, (DeferredTensor, kind), {"stands_for": kind, "to": to})


def _make(kind: Any, data: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    kind = getattr(kind, "stands_for", kind)
    if not isinstance(data, DeferredTensor):
        return _torch.make_subclass(kind, data, *args, **kwargs)
    tensor = data.detach().requires_grad_(bool(args and args[0]))
    tensor.__class__ = _deferred_class(kind)
    return tensor


def deferring_subclasses() -> AbstractContextManager[None]:
    return _torch.making_subclasses(_make)


def deferred_within(value: Any, depth: int = 4) -> Iterator[DeferredTensor]:
    """`value` itself, and what it keeps in attributes, such as a quantised weight's scales."""
    if isinstance(value, DeferredTensor):
        yield value
    if depth and not isinstance(value, nn.Module | type):
        public = [one for key, one in getattr(value, "__dict__", {}).items() if key != "slot"]
        for one in _torch.tree_leaves(public):
            yield from deferred_within(one, depth - 1)
