"""Keeps autograd's "modified in place" error alive for the views that shortcuts make.

torch does not know that such a view and its base share memory, so they have separate version
counters. The view remembers its base; once autograd may have saved the view, the base remembers it
too; and a write to any of them bumps them all.
"""

import weakref
from typing import Any

import torch

from spectp import _torch
from spectp.tensor.classes import ShardedTensor


def identity(value: object) -> tuple[int, object]:
    """Equal only for the same object, even if a later one gets its id. It keeps nothing alive."""
    return id(value), weakref.ref(value)


def _root(tensor: torch.Tensor) -> Any:
    base: Any = _torch.view_base(tensor)
    while base._viewed is not None:
        base = _torch.view_base(base._viewed)
    return base


def note_use_with_gradients(tensor: ShardedTensor) -> None:
    """Call it with `__torch_function__` off."""
    view: Any = _torch.view_base(tensor)
    if getattr(view, "_viewed", None) is not None:
        watchers = vars(_root(view)).setdefault("_watchers", weakref.WeakValueDictionary())
        watchers[id(view)] = view


def note_write(tensor: ShardedTensor) -> None:
    with _torch.no_torch_function():
        own = _torch.view_base(tensor)
        if torch.is_grad_enabled():  # the write may give them a history
            vars(tensor)["_made_without_gradients"] = vars(own)["_made_without_gradients"] = False
        if isinstance(own, ShardedTensor) and (own._viewed is not None or own._watchers):
            root = _root(own)
            others = [t for t in (root, *(root._watchers or {}).values()) if t is not own]
            torch.autograd.graph.increment_version(others)
