"""Finds and replaces the tensors among an op's arguments, which nest at most in lists."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from spectp import _torch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple):
            found += tensors_in(value)
    return found


def tensor_arguments(args: Args, kwargs: Kwargs) -> list[Any]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


def _replaced(value: Any, replacements: Iterator[Any]) -> Any:
    if isinstance(value, Tensor):
        return next(replacements)
    if type(value) in (list, tuple):
        return type(value)([_replaced(item, replacements) for item in value])
    return value


def with_tensors(args: Args, kwargs: Kwargs, tensors: Iterable[Any]) -> tuple[Args, Kwargs]:
    """The arguments with `tensors` in the places of `tensor_arguments`."""
    replacements = iter(tensors)
    args = tuple(
        [
            next(replacements) if isinstance(value, Tensor) else _replaced(value, replacements)
            for value in args
        ]
    )
    return args, kwargs and {key: _replaced(value, replacements) for key, value in kwargs.items()}


def map_tensors(change: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return with_tensors(args, kwargs, map(change, tensor_arguments(args, kwargs)))


def written_tensors(op: _torch.Op, args: Args, kwargs: Kwargs) -> list[Any]:
    written = _torch.written_arguments(op)
    return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in written)
