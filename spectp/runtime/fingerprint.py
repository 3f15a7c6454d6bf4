"""A checksum of whatever a model is called with, equal on ranks that got equal inputs."""

import enum
import logging
import numbers
import pickle
import types
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from itertools import islice
from pathlib import PurePath
from typing import Any

import numpy
import torch
from torch import Tensor

from spectp import _torch, devices
from spectp.comm.raw_memory import checksum
from spectp.runtime.random_state import accessors
from spectp.tensor.wrapper import Sharded

_MOST_LEVELS = 32
# An object may lead to a cache or to the whole program, so less of it is read.
_MOST_PARTS, _MOST_ELEMENTS = 2048, 2**16
_PRINTABLE = (numbers.Number, str, range, slice, torch.dtype, enum.Enum, numpy.generic, PurePath)
_OPAQUE = (torch.nn.Module, type, types.ModuleType, types.FunctionType, logging.Logger)
_SPLIT = b"a sharded tensor"


def fingerprint(value: Any, left_out: list[Tensor] | None = None) -> int:
    """A checksum of `value`. If a list is given, GPU tensors are appended to it and not read."""
    crc = 0
    for part in _Reader().parts(value, 0, objects=0, only_arrays=False):
        if not isinstance(part, Tensor):
            crc = zlib.crc32(part, crc)
        elif left_out is not None and devices.is_accelerated(part):
            left_out.append(part)
        else:
            crc = checksum(part, crc)
    return crc


def _is_record(value: Any) -> bool:
    """As `is_dataclass`, which the compiler of torch 2.11 cannot trace."""
    is_dataclass = value is not None and hasattr(value, "__dataclass_fields__")
    return is_dataclass or isinstance(value, types.SimpleNamespace)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {
        name: getattr(value, name, None)
        for kind in type(value).__mro__
        for name, member in (vars(kind).items() if "__slots__" in vars(kind) else ())
        if isinstance(member, types.MemberDescriptorType)
    }
    return slots | dict(getattr(value, "__dict__", {}))


def _tensor_parts(tensor: Tensor, is_sampled: bool) -> Iterator[Tensor | bytes]:
    if tensor.is_nested:
        yield from (part for row in tensor.unbind() for part in _tensor_parts(row, is_sampled))
        return
    yield repr((tuple(tensor.shape), tensor.dtype)).encode()
    if isinstance(tensor, Sharded):
        yield _SPLIT
    elif tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse().coalesce()
        yield from (entries.indices(), entries.values())
    elif _torch.is_ordinary(tensor) and not tensor.is_meta:
        step = (tensor.numel() // _MOST_ELEMENTS) | 1 if is_sampled else 1
        yield tensor if step == 1 else tensor.detach().flatten()[::step]


class _Reader:
    """Walks through a value, and yields the bytes and tensors that its checksum covers."""

    def __init__(self) -> None:
        self._open: set[int] = set()  # the containers around the present value
        self._steps = 0  # taken inside objects

    def parts(self, value: Any, level: int, objects: int, only_arrays: bool) -> Iterator[Any]:
        """`objects` counts those around `value` that are not plain records."""
        self._steps += objects > 0
        if isinstance(value, Tensor):
            yield from _tensor_parts(value, objects > 0)
        elif isinstance(value, _PRINTABLE):
            yield b"" if only_arrays else repr(value).encode()
        elif isinstance(value, bytes | bytearray):
            yield b"" if only_arrays else value
        elif value is None or isinstance(value, _OPAQUE):
            return
        elif level < _MOST_LEVELS and id(value) not in self._open:
            self._open.add(id(value))
            yield from self._inside(value, level + 1, objects, only_arrays)
            self._open.remove(id(value))

    def _inside(self, value: Any, level: int, objects: int, only_arrays: bool) -> Iterator[Any]:
        """The parts of a container, a generator, an array or any other object."""
        if objects and self._steps > _MOST_PARTS:
            return
        if isinstance(value, Mapping):
            for key in _first(sorted(value, key=str), objects):
                if value[key] is not None:
                    yield from self.parts((key, value[key]), level, objects, only_arrays)
        elif isinstance(value, Set):
            yield b"" if only_arrays else str(sum(map(fingerprint, value))).encode()
        elif isinstance(value, list | tuple | deque):
            for item in _first(value, objects):
                parts = [*self.parts(item, level, objects, only_arrays), b"," * (not only_arrays)]
                yield from parts
                if objects and any(part is _SPLIT for part in parts):
                    break  # the layers of a cache, which the model has made itself
        elif generator := accessors(value):
            state = generator[0]()
            yield state if isinstance(state, Tensor) else pickle.dumps(state)
        elif hasattr(type(value), "__array_interface__") or hasattr(type(value), "__array__"):
            array = numpy.asarray(value)
            yield repr(array.shape).encode()
            if array.dtype.hasobject:
                yield from self.parts(array.tolist(), level, objects, only_arrays)
            else:
                yield array.tobytes()
        else:
            objects += not _is_record(value)
            for name, item in sorted(_attributes(value).items()):
                is_incidental = objects > 1 or name.startswith("_")  # such as an id or a clock
                yield from self.parts(item, level, objects, only_arrays or is_incidental)


def _first(items: Collection[Any], objects: int) -> Iterator[Any]:
    return islice(items, _MOST_PARTS if objects else None)


def traceable_parts(value: Any) -> list[Tensor]:
    """What a compiled graph can check: tensors and numbers in containers, and records' tensors."""
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
        return (
            [value.detach()] if is_plain and not value.is_meta else traceable_parts([*value.shape])
        )
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif _is_record(value):
        value = [
            item for item in getattr(value, "__dict__", {}).values() if isinstance(item, Tensor)
        ]
    if isinstance(value, list | tuple):
        return [part for item in value for part in traceable_parts(item)]
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return [one * value] if isinstance(value, int | float) else []
