"""What can be said about an op, and the one registry where it is said.

`spectp.ops` registers a function for each op. It gets the op and its arguments, and answers with

* a `Rule`, `View` or `Reshape`: how the op's dims relate, for the solver and the planner;
* a decomposition: a function of the same arguments that does the op in other ops;
* a finished recipe; or None, if it has nothing to say about these arguments.

The answer is remembered under the dispatcher's key. So it may depend on the tensors' shapes,
strides, dtypes and layouts, and on the other arguments; of a float, only on whether it is zero.
"""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from spectp import _torch
from spectp.tensor.arguments import OpLike
from spectp.tensor.meta import Order

F = TypeVar("F", bound=Callable[..., Any])
Dims = Sequence[Hashable | None]


@dataclass
class Rule:
    """As in einsum, dims that carry the same *factor* must be cut alike; None must stay whole.

    If a split factor is missing from the outputs, each rank is left with a partial result.
    """

    inputs: Sequence[Dims]  # one for each tensor argument, in order
    outputs: Sequence[Dims]
    reduce: str = "sum"  # how partial results combine
    addend: int | None = None  # an input that is added to the sum, and so must count once
    product: bool = False  # the op multiplies its inputs and sums over the missing factors
    linear: bool = False  # on partial sums, the op gives a partial sum
    needs_data: bool = False  # the op fails on an empty shard
    groups: dict[Hashable, int] | None = None  # sizes of factors that dims hold multiples of
    order: Order | None = None  # the outputs' memory order; contiguous by default
    local: OpLike | None = None  # runs on the shards in place of the op
    joins: int | None = None  # along this dim, the result is the inputs one after another
    repeats: Sequence[int] | None = None  # along each dim, the result is the input so many times

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        return [len(dims) for dims in self.inputs] == [len(shape) for shape in shapes]


@dataclass
class View:
    """Each dim of the result is a dim of the input, or a slice of one, or new (None).

    A dim of the input that the result lacks must stay whole.
    """

    dims: Sequence[int | None]
    slices: Mapping[int, slice] = field(default_factory=dict)  # by dim of the input
    divides: int | None = None  # the dim along which several results lie one after another
    expands: bool = False  # new dims may have any size

    def slices_of(self, shapes: Sequence[Sequence[int]]) -> list[Mapping[int, slice]]:
        """For each result, given their shapes."""
        if self.divides is None:
            return [self.slices]
        start, slices = 0, []
        for shape in shapes:
            length = shape[self.dims.index(self.divides)] if self.divides in self.dims else 1
            slices.append({self.divides: slice(start, start + length)})
            start += length
        return slices  # type: ignore[return-value]


@dataclass
class Reshape:
    """The result has the input's elements, in their order."""


Relation = Rule | View | Reshape


class Level(enum.Enum):
    """Where the dispatcher meets an op."""

    ATEN = "below autograd"
    FUNCTION = "above autograd, which then records the call on the shards"
    SHORTCUT = "above autograd, but only when nothing would miss the ATen ops that it is made of"


class Entry(NamedTuple):
    answer: Callable[..., Any]
    level: Level


RULES: dict[OpLike, Entry] = {}
# For whole families of ATen ops: each takes an op, and gives its function or None.
FAMILIES: list[Callable[[_torch.Op], Callable[..., Any] | None]] = []
USER_RULES: dict[OpLike, str] = {}  # what `register_op` was told, by op


def rule_for(*ops: OpLike, shortcuts: Sequence[OpLike] = ()) -> Callable[[F], F]:
    """Registers for ATen ops or torch functions. A packet stands for its overloads, bar `out=`.

    `shortcuts` are functions and methods that mean the same, and take the same arguments.
    """

    def register(answer: F) -> F:
        for op in ops:
            for overload in _torch.overloads(op):
                if all(position == 0 for position, _ in _torch.written_arguments(overload)):
                    RULES[overload] = Entry(answer, Level.ATEN)
            if not _torch.overloads(op):
                RULES[op] = Entry(answer, Level.FUNCTION)
        RULES.update(dict.fromkeys(shortcuts, Entry(answer, Level.SHORTCUT)))
        return answer

    return register


def entry_for(op: Any) -> Entry | None:
    families = FAMILIES if op not in RULES and isinstance(op, _torch.Op) else ()
    if answer := next(filter(None, (family(op) for family in families)), None):
        RULES[op] = Entry(answer, Level.ATEN)
    return RULES.get(op)


def users_rule_aten() -> bool:
    """Whether users have rules for ATen ops. Shortcuts would bypass those, so they are skipped."""
    return any(getattr(op, "namespace", None) == "aten" for op in USER_RULES)


def methods(names: str) -> list[OpLike]:
    return [getattr(torch.Tensor, name) for name in names.split()]
