"""The one key for recipes: an op, and all that its recipe may depend on. It holds only values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, strided

from spectp import _torch
from spectp._torch import Op
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.recipes import Recipe
from spectp.tensor.wrapper import Sharded

Maker = Callable[[Any, Args, Kwargs], Recipe | None]
RECIPES: dict[tuple[Any, ...], Recipe | None] = {}
_MOST_RECIPES = 16384
_VALUES = {bool, str, type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_UNSEEN: Any = object()
_UNHASHABLE: Any = []  # stands for a symbolic size, or an object that may change


def _unwrap(values: Any, key: list[Any]) -> list[Any]:
    """The values with shards in place of sharded tensors. Adds their part to `key`."""
    shards = []
    for value in values:
        # Exact types come first, because `isinstance` is slow when it fails on a tensor class.
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif kind in _VALUES:
            key += kind, value
        elif kind is slice:
            key.append(kind)
            for bound in (value.start, value.stop, value.step):
                key.append(bound if bound is None or type(bound) is int else _UNHASHABLE)
        elif kind is tuple:
            key += kind, len(value)
            value = tuple(_unwrap(value, key))
        elif kind is not Tensor and isinstance(value, Sharded):
            key.append(value._meta)
            value = value._local
        elif isinstance(value, Tensor):
            key += kind, value.shape, value.layout is strided and value.stride(), value.dtype
        elif isinstance(value, (tuple, list)):
            key += kind, len(value)
            value = _unwrap(value, key) if isinstance(value, list) else tuple(_unwrap(value, key))
        elif kind is float or kind is complex:  # a learning rate may be new on every call
            key += kind, value == 0
        else:
            key.append(kind if kind is torch.Generator else _UNHASHABLE)
        shards.append(value)
    return shards


def find(
    make: Maker, op: Any, args: Args, kwargs: Kwargs, needs_key: bool = False
) -> tuple[Any, list[Any], Kwargs]:
    """The recipe that `make` gives for this call, and the call's arguments with shards.

    A call that has no key gets a recipe of its own, or None if it `needs_key`.
    """
    key = [make, id(op) if type(op) is Op else op]  # operators never die, and hash slowly
    shards, named = _unwrap(args, key), kwargs
    if kwargs:
        key += kwargs
        named = dict(zip(kwargs, _unwrap(kwargs.values(), key)))  # noqa: B905
    try:
        recipe = RECIPES.get(tuple(key), _UNSEEN)
    except TypeError:
        recipe, key = None if needs_key else _UNSEEN, []
    if recipe is _UNSEEN:
        with _torch.no_torch_function():
            recipe = make(op, args, kwargs)
        if key:
            if len(RECIPES) >= _MOST_RECIPES:
                RECIPES.clear()
            RECIPES[tuple(key)] = recipe
    return recipe, shards, named
