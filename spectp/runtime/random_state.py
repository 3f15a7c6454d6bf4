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
from spectp.generators import Accessors, accessors


def of_torch() -> list[Accessors]:
    generators = [torch.default_generator]
    if devices.is_started():
        generators.append(devices.default_generator(devices.own()))
    return [(generator.get_state, generator.set_state) for generator in generators]


def of_python_and_numpy() -> list[Accessors]:
    return [
        (random.getstate, random.setstate),
        (partial(numpy.random.get_state, legacy=False), numpy.random.set_state),
    ]


def _defaults() -> list[Accessors]:
    return of_torch() + of_python_and_numpy()


def fingerprint(generators: list[Accessors] | None = None) -> int:
    crc = 0
    for get, _ in generators or _defaults():
        state = get()
        is_tensor = isinstance(state, torch.Tensor)
        crc = checksum(state, crc) if is_tensor else zlib.crc32(pickle.dumps(state), crc)
    return crc


def states(generators: list[Accessors] | None = None) -> list[Any]:
    """The states of the given or default generators, in values that pickle quickly."""
    found = [get() for get, _ in generators or _defaults()]
    return [bytes(memory_of(one)) if isinstance(one, torch.Tensor) else one for one in found]


def set_states(new: list[Any], generators: list[Accessors] | None = None) -> None:
    for (_, put), state in zip(generators or _defaults(), new, strict=True):
        is_tensor = isinstance(state, bytes)
        put(torch.frombuffer(bytearray(state), dtype=torch.uint8) if is_tensor else state)


def share(axis: Axis, generators: list[Accessors]) -> None:
    """Gives all ranks of `axis` the first one's state, since they act as one process."""
    if axis.size > 1:
        first = axis.broadcast_bytes("the random state", pickle.dumps(states(generators)))
        set_states(pickle.loads(first), generators)


def share_all(axis: Axis, modules: Iterable[nn.Module] = ()) -> None:
    """Shares the default generators, and those that `modules` hold."""
    held = (accessors(value) for module in modules for value in vars(module).values())
    share(axis, [*_defaults(), *filter(None, held)])


def share_for_one_pass(axis: Axis) -> Callable[[], None]:
    """Shares Python's and NumPy's generators until the result is called.

    A generator that was already equal on the ranks is not set back.
    """
    generators = of_python_and_numpy()
    own = [(one, states([one]), fingerprint([one])) for one in generators]
    share(axis, generators)
    apart = [(one, state) for one, state, before in own if fingerprint([one]) != before]

    def restore_own() -> None:
        for generator, state in apart:
            set_states(state, [generator])

    return restore_own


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
