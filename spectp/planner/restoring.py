"""Undoes what the planner's trial passes do to a model's Python state."""

import copy
import random
import sys
import warnings
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count, cycle
from operator import is_not
from types import MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from spectp import devices
from spectp.generators import accessors

# A module may refer to its trainer, and so to a whole dataset. These bound the search.
_MAX_DEPTH, _MAX_ITEMS, _MAX_ARRAY_BYTES = 8, 1000, 1 << 24
_CONTAINERS = dict, list, set, deque
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})
# The standard library's other objects, such as queues and loggers, may be in use by other threads.
_CLOSED_MODULES = (sys.stdlib_module_names | {"spectp"}) - {"types", "argparse", "collections"}
_BUILT_IN = frozenset({*_CONTAINERS, OrderedDict})
_ITERATORS = frozenset({count, cycle, type(iter([0])), type(iter((0,))), type(iter(range(1)))})
_UNSET = object()

Contents = list[tuple[Any, Sequence[Any]]]  # each container, with its items


def _items(container: Any) -> list[Any]:
    """Bypasses a dict subclass's own `items`, which may load things lazily."""
    if not isinstance(container, dict):
        return list(container)
    kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
    return list(chain.from_iterable(kind.items(container)))


def _refill(container: Any, items: Sequence[Any]) -> None:
    present = _items(container)
    if len(present) == len(items) and not any(map(is_not, present, items)):
        return  # some containers refuse every write
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _reset_slot(slot: MemberDescriptorType, owner: object, value: object) -> None:
    with suppress(AttributeError):  # it was unset, or is read-only
        slot.__delete__(owner) if value is _UNSET else slot.__set__(owner, value)


def _reset_array(array: numpy.ndarray, saved: numpy.ndarray) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved


def _copy_iterators(attributes: dict[str, Any]) -> None:
    """An iterator cannot be rewound, so the trial advances a copy."""
    for name in [name for name, value in attributes.items() if type(value) in _ITERATORS]:
        with suppress(TypeError), warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            attributes[name] = copy.copy(attributes[name])


def _refill_all(contents: Contents) -> None:
    for container, items in contents:
        if items or container:
            _refill(container, items)


def _save(value: Any, stack: ExitStack, contents: Contents) -> Sequence[Any]:
    """Notes how to put `value` back as it is now. Returns the values that it refers to."""
    if isinstance(value, _CONTAINERS):
        contents.append((value, items := _items(value)))
        return items[:_MAX_ITEMS]
    if generator := accessors(value):
        stack.callback(generator[1], generator[0]())
        return []
    if isinstance(value, numpy.ndarray):
        if value.flags.writeable and value.nbytes <= _MAX_ARRAY_BYTES:
            stack.callback(_reset_array, value, value.copy())
        return []
    if isinstance(value, tuple | MethodType):
        return list(value[:_MAX_ITEMS]) if isinstance(value, tuple) else [value.__self__]
    library = str(type(value).__module__).partition(".")[0]
    if library in _CLOSED_MODULES or isinstance(value, type | ModuleType | torch.Tensor):
        return []
    found = []
    for kind in (kind for kind in type(value).__mro__ if "__slots__" in vars(kind)):
        for slot in (one for one in vars(kind).values() if isinstance(one, MemberDescriptorType)):
            found.append(getattr(value, slot.__name__, _UNSET))
            stack.callback(_reset_slot, slot, value, found[-1])
    if isinstance(attributes := getattr(value, "__dict__", None), dict):
        contents.append((attributes, _items(attributes)))
        found += attributes.values()
        _copy_iterators(attributes)
    return found


@contextmanager
def restoring(module: nn.Module, inputs: object = None) -> Iterator[list[torch.Tensor]]:
    """Puts back the default generators, and the attributes of all that the arguments lead to.

    Yields the plain tensors found on the way, whose values the caller must protect.
    """
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(devices.keeping_random_state(module))
        contents: Contents = []
        stack.callback(_refill_all, contents)
        seen: dict[int, Any] = {}
        level = [*module.modules(), inputs]
        for _ in range(_MAX_DEPTH):
            new = {id(one): one for one in level if type(one) not in _ATOMS and id(one) not in seen}
            seen |= new
            level = []
            for value in new.values():
                if type(value) in _BUILT_IN and not value:  # as most of a module's tables are
                    contents.append((value, ()))
                else:
                    level += _save(value, stack, contents)
        tensors = (one for one in seen.values() if type(one) is torch.Tensor)
        yield [one for one in tensors if one.layout is torch.strided and not one.is_nested]
