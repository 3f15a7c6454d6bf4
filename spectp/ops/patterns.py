"""Ways to write rules: einsum-like patterns, and the shapes that many ops share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from spectp import _torch
from spectp.errors import ShardError
from spectp.tensor import registry
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.boundaries import summed
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.functions import run_whole
from spectp.tensor.rules import Dims, Rule


def broadcast_dims(shape: Sequence[int], full: Sequence[int], factors: Dims | None = None) -> Dims:
    """The factors of a tensor of `shape` that is broadcast to `full`."""
    factors = range(len(full)) if factors is None else factors
    offset = len(full) - len(shape)
    return [
        factors[offset + dim] if offset + dim >= 0 and size == full[offset + dim] else None
        for dim, size in enumerate(shape)
    ]


def broadcast_shape(shapes: Iterable[Sequence[int]]) -> tuple[int, ...] | None:
    """None if the shapes do not fit: the op itself then says so, in its own words."""
    full: list[int] = []
    for shape in shapes:
        full = [1] * (len(shape) - len(full)) + full
        for dim, size in enumerate(shape, len(full) - len(shape)):
            if full[dim] == 1:
                full[dim] = size
            elif size not in (1, full[dim]):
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


def pattern_rule(pattern: str, **options: Any) -> Callable[..., Rule | None]:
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

    def expand(term: list[str], batch: Dims) -> Dims:
        lists = (batch if name == "..." else [None if name == "_" else name] for name in term)
        return [factor for factors in lists for factor in factors]

    def batch_shape(term: list[str], tensor: torch.Tensor) -> Sequence[int]:
        start = term.index("...") if "..." in term else tensor.ndim
        return tensor.shape[start : max(start, start + tensor.ndim - len(term) + 1)]

    def rule(*args: Any, **kwargs: Any) -> Rule | None:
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
            **options,
        )

    return rule


def register_op(op: Callable[..., Any], pattern: str | None = None) -> Callable[..., Any]:
    """Teaches spectp to run `op` on shards, so that it no longer gathers.

        register_op(torch.ops.my.scale_rows, "rows cols, rows -> rows cols")

    The pattern has one term for each tensor argument and each result. Dims of one name are cut
    alike, `_` is a dim that must stay whole, `...` stands for broadcast dims, and the op must *sum*
    over a dim that no result has. `op` is a torch function, an operator or a custom op. For a plain
    Python function, call the function that is returned.

    Without a pattern this is a decorator for a handler, which gets the op's arguments as they are,
    sharded ones included, and returns its result.
    """
    if not callable(op):
        raise ShardError(f"register_op takes a function or an operator, not {op!r}")
    overloads = _torch.overloads(op)
    keys = [op, *overloads, *(overload.overloadpacket for overload in overloads)]
    for memo in registry.MEMOS:
        memo.clear()
    if pattern is None:

        def register(handler: Callable[..., Any]) -> Callable[..., Any]:
            registry.function_handler(*keys)(lambda _, *args, **kwargs: handler(*args, **kwargs))
            return handler

        return register
    registry.function_rule(*keys)(pattern_rule(pattern, product=True))

    def sharded_op(*args: Any, **kwargs: Any) -> Any:
        tensors = tensor_arguments(args, kwargs)
        if any(isinstance(tensor, ShardedTensor) for tensor in tensors):
            with _torch.no_torch_function():
                return summed(run_whole(op, args, kwargs))
        if torch.overrides.has_torch_function(tensors):  # the planner is tracing
            return torch.overrides.handle_torch_function(op, tensors, *args, **kwargs)
        return op(*args, **kwargs)

    return sharded_op
