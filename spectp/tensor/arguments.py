"""Finds and replaces the tensors among an op's arguments, which nest at most in lists."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from spectp import _torch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
OpLike = Callable[..., Any]  # an ATen op, a torch function or a method of Tensor
_SEQUENCES = (list, tuple)
_IN_PLACE_OPERATORS = {"__setitem__"} | {
    f"__i{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
}


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def tensor_arguments(args: Args, kwargs: Kwargs) -> list[Any]:
    return tensors_in((*args, *kwargs.values()) if kwargs else args)


def _replaced(value: Any, replacements: Iterator[Any]) -> Any:
    if isinstance(value, Tensor):
        return next(replacements)
    if isinstance(value, _SEQUENCES):
        items = [_replaced(item, replacements) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def with_tensors(args: Args, kwargs: Kwargs, tensors: Iterable[Any]) -> tuple[Args, Kwargs]:
    """The arguments with `tensors` in the places of `tensor_arguments`."""
    replacements = iter(tensors)
    args = _replaced(args, replacements)
    return args, kwargs and {key: _replaced(value, replacements) for key, value in kwargs.items()}


def map_tensors(change: Callable[[Any], Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    return with_tensors(args, kwargs, map(change, tensor_arguments(args, kwargs)))


def function_name(function: Any) -> str:
    """The name of a function, of an operator without its overload, or of a getter's property."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name).partition(".")[0]


def writes_in_place(function: OpLike) -> bool:
    """Whether `function` writes to its first argument, going by torch's naming convention."""
    name = getattr(function, "__name__", "").partition(".")[0]
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def written_tensors(op: OpLike, args: Args, kwargs: Kwargs) -> list[Any]:
    if not isinstance(op, _torch.Op):
        return tensors_in(args[:1]) if writes_in_place(op) else []
    written = _torch.written_arguments(op)
    return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in written)


def quietly_written(name: str, args: Args) -> list[Any]:
    """A batch norm's running statistics, which it updates although its schema does not say so."""
    return tensors_in(args[3:5]) if "batch_norm" in name and "backward" not in name else []
