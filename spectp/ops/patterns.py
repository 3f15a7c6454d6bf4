"""Ways to write rules: einsum-like patterns, and the shapes that many ops share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from spectp._torch import guard_or_false
from spectp.errors import ShardError
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.rules import Dims, Rule


def broadcast_dims(shape: Sequence[int], full: Sequence[int], factors: Dims | None = None) -> Dims:
    """The factors of a tensor of `shape` that is broadcast to `full`."""
    factors = range(len(full)) if factors is None else factors
    offset = len(full) - len(shape)
    return [
        factors[offset + dim]
        if offset + dim >= 0 and guard_or_false(size == full[offset + dim])
        else None
        for dim, size in enumerate(shape)
    ]


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    """None if the shapes do not fit: the op itself then says so, in its own words."""
    full: list[int] = []
    for shape in shapes:
        full = [1] * (len(shape) - len(full)) + full
        for dim, size in enumerate(shape, len(full) - len(shape)):
            if guard_or_false(full[dim] == 1):
                full[dim] = size
            elif not guard_or_false(size == 1) and guard_or_false(size != full[dim]):
                return None
    return tuple(full)


def wrapped_dims(dims: int | Sequence[int] | None, ndim: int) -> set[int]:
    """The dims that an argument names; None and [] name them all."""
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    if any(not -max(ndim, 1) <= dim < max(ndim, 1) for dim in listed):
        raise IndexError(f"Dimension out of range: {dims} for a tensor with {ndim} dims")
    return {dim % max(ndim, 1) for dim in listed}


def all_but(dims: int | Sequence[int] | None, ndim: int) -> Dims:
    whole = wrapped_dims(dims, ndim)
    return [None if dim in whole else dim for dim in range(ndim)]


def pattern_rule(pattern: str) -> Callable[..., Rule | None]:
    """The rule for a pattern such as "... k, n k -> ... n". `_` is a dim that must stay whole."""
    sides = [[term.split() for term in side.split(",")] for side in pattern.split("->")]
    names = [name for side in sides for term in side for name in term]
    if len(sides) != 2 or not all(name == "..." or name.isidentifier() for name in names):
        raise ShardError(f"{pattern!r} is not a pattern like 'b m k, b k n -> b m n'")
    inputs, outputs = sides
    unknown = {name for term in outputs for name in term} - {n for t in inputs for n in t} - {"_"}
    if unknown or any(term.count("...") > 1 for term in inputs + outputs):
        raise ShardError(
            f"in {pattern!r}, every output dim must be an input dim or '_', with one '...' a tensor"
        )

    sums = bool({n for t in inputs for n in t} - {n for t in outputs for n in t} - {"_"})

    def expand(term: list[str], batch: Dims) -> Dims:
        lists = (batch if name == "..." else [None if name == "_" else name] for name in term)
        return [factor for factors in lists for factor in factors]

    def batch_shape(term: list[str], tensor: torch.Tensor) -> Sequence[int]:
        start = term.index("...") if "..." in term else tensor.ndim
        return tensor.shape[start : max(start, start + tensor.ndim - len(term) + 1)]

    def rule(op: OpLike, /, *args: Any, **kwargs: Any) -> Rule | None:
        tensors = tensor_arguments(args, kwargs)
        if len(tensors) != len(inputs):
            return None
        batches = list(map(batch_shape, inputs, tensors))
        full = broadcast_shape(batches)
        if full is None:
            return None
        return Rule(
            [expand(t, broadcast_dims(b, full)) for t, b in zip(inputs, batches, strict=True)],
            [expand(term, range(len(full))) for term in outputs],
            product=sums,
        )

    return rule
