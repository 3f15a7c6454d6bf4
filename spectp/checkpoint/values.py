"""Python values as JSON, with their tensors set aside: a checkpoint holds no pickle."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from spectp.checkpoint.files import DTYPES, dtype_name
from spectp.errors import CheckpointError
from spectp.quantized.finding import inner_tensors
from spectp.tensor.wrapper import Composite

MAX_DEPTH = 32
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}
_INNER = "/<inner>"


def is_inner(key: str) -> bool:
    """Whether `key` names a tensor inside another library's tensor class."""
    return _INNER in key


def _class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _tensor_class(name: str) -> Any:
    """Looks among the classes that exist already, so that a checkpoint never imports code."""
    kinds: list[type] = [torch.Tensor]
    for kind in kinds:
        if _class_name(kind) == name:
            return kind
        kinds += kind.__subclasses__()
    raise CheckpointError(f"the checkpoint holds a {name:.200}: import that class before loading")


def encode(value: Any, key: str, tensors: dict[str, torch.Tensor], depth: int = 0) -> Any:
    """Every JSON object in the result has one key, which names a type. Tensors go to `tensors`."""
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{key[:80]!r} is nested more than {MAX_DEPTH} deep")

    def inner(item: Any, name: Any) -> Any:
        return encode(item, f"{key}/{name}", tensors, depth + 1)

    if isinstance(value, torch.Tensor):
        if (parts := inner_tensors(value)) and not isinstance(value, Composite):
            context = value.__tensor_flatten__()[1]  # type: ignore[attr-defined]
            fields = [parts, context, value.shape, value.stride()]
            described = encode(fields, key + _INNER, tensors, depth + 1)
            return {"subclass": [_class_name(type(value)), *described]}
        while key in tensors:
            key += "'"
        tensors[key] = value
        return {"tensor": key}
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [inner(item, index) for index, item in enumerate(value)]}
    for tag, kind in _MAPPINGS.items():
        if isinstance(value, kind):
            return {tag: [[inner(name, "key"), inner(item, name)] for name, item in value.items()]}
    if isinstance(value, torch.dtype) and is_inner(key):
        return {"dtype": dtype_name(key, value)}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise CheckpointError(
        f"cannot save {key!r}, a {type(value).__name__}: use tensors, numbers, text, None, and "
        "lists, tuples, sets and dicts of those (for a scheduler, its state_dict())"
    )


def decode(data: Any, tensor: Callable[[str], Any]) -> Any:
    """The inverse of `encode`. `tensor` reads the tensor that has a given key."""
    if isinstance(data, list):
        return [decode(item, tensor) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, tensor)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, tensor))
    if tag == "subclass":
        name, parts, context, shape, strides = decode(content, tensor)
        return _tensor_class(name).__tensor_unflatten__(parts, context, torch.Size(shape), strides)
    if tag == "dtype":
        return DTYPES[content]
    readers: dict[str, Any] = {"tensor": tensor, "float": float, "bytes": bytes.fromhex}
    return readers[tag](content)
