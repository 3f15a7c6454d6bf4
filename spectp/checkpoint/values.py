"""Python values as JSON, with their tensors set aside: a checkpoint holds no pickle."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from spectp.errors import CheckpointError

MAX_DEPTH = 32
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set}


def encode(value: Any, key: str, tensors: dict[str, torch.Tensor], depth: int = 0) -> Any:
    """Every JSON object in the result has one key, which names a type. Tensors go to `tensors`."""
    if depth > MAX_DEPTH:
        raise CheckpointError(f"{key[:80]!r} is nested more than {MAX_DEPTH} deep")

    def inner(item: Any, name: Any) -> Any:
        return encode(item, f"{key}/{name}", tensors, depth + 1)

    if isinstance(value, torch.Tensor):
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
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    raise CheckpointError(
        f"cannot save {key!r}, a {type(value).__name__}: use tensors, numbers, text, None, and "
        "lists, tuples, sets and dicts of those (for a scheduler, its state_dict())"
    )


def decode(data: Any, tensor: Callable[[str], Any]) -> Any:
    if isinstance(data, list):
        return [decode(item, tensor) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(decode(content, tensor)))
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](decode(content, tensor))
    readers: dict[str, Any] = {"tensor": tensor, "float": float, "bytes": bytes.fromhex}
    return readers[tag](content)
