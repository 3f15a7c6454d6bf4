"""One way to read and set the state of torch's, Python's and NumPy's random generators."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch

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
