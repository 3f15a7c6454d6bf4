"""The random generators that a script or a model draws from."""

import pickle
import random
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
import torch
from torch import nn

from spectp import devices
from spectp.comm.axis import Axis
from spectp.comm.raw_memory import checksum, memory_of

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def accessors(value: object) -> Accessors | None:
    """How to get and set the state of `value`, if it is a generator."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, numpy.random.RandomState):
        return partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    return None


def _defaults() -> list[Accessors]:
    generators = [torch.default_generator]
    if devices.is_started():
        generators.append(devices.default_generator(devices.own()))
    return [
        *((generator.get_state, generator.set_state) for generator in generators),
        (random.getstate, random.setstate),
        (partial(numpy.random.get_state, legacy=False), numpy.random.set_state),
    ]


def fingerprint() -> int:
    crc = 0
    for get, _ in _defaults():
        state = get()
        is_tensor = isinstance(state, torch.Tensor)
        crc = checksum(state, crc) if is_tensor else zlib.crc32(pickle.dumps(state), crc)
    return crc


def states(generators: list[Accessors] | None = None) -> list[Any]:
    """Those of the default generators, unless others are given, in values that pickle quickly."""
    found = [get() for get, _ in generators or _defaults()]
    return [bytes(memory_of(one)) if isinstance(one, torch.Tensor) else one for one in found]


def set_states(new: list[Any], generators: list[Accessors] | None = None) -> None:
    for (_, put), state in zip(generators or _defaults(), new, strict=True):
        is_tensor = isinstance(state, bytes)
        put(torch.frombuffer(bytearray(state), dtype=torch.uint8) if is_tensor else state)


def share(axis: Axis, modules: Iterable[nn.Module] = ()) -> None:
    """A tensor group acts as one process, so all get its first rank's state.

    That goes for the default generators, and for those that `modules` hold.
    """
    if axis.size > 1:
        held = (accessors(value) for module in modules for value in vars(module).values())
        generators = [*_defaults(), *filter(None, held)]
        first = axis.exchange_bytes("the random state", pickle.dumps(states(generators)))[0]
        set_states(pickle.loads(first), generators)


def capture() -> dict[str, Any]:
    """The default generators' state, in values that a checkpoint can hold."""
    version, words, gauss = random.getstate()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
    }
    if devices.is_started():
        state[devices.own().type] = devices.default_generator(devices.own()).get_state()
    legacy: Any = numpy.random.get_state()
    kind, words, *rest = legacy
    return state | {"numpy": (kind, torch.tensor(list(map(int, words)), device="cpu"), *rest)}


def restore(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if devices.kind() in state and devices.count():
        devices.default_generator(devices.own()).set_state(state[devices.own().type])
    if "numpy" in state:
        kind, words, *rest = state["numpy"]
        numpy.random.set_state((kind, words.tolist(), *rest))
