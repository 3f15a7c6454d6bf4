"""What all ranks know about a sharded tensor, and the stride arithmetic that goes with it.

Every decision of the dispatcher is made from a Meta, never from a rank's own shard. That is why all
ranks take the same path and meet in the same collectives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, cmp_to_key, lru_cache
from typing import Any

import torch

from spectp._torch import guard_or_false
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.spec.specs import ComputeSpec, DistSpec, ReplicaSpec, ShardSpec

Order = tuple[int, ...]  # dims from the outermost in memory to the innermost


@dataclass(frozen=True)
class TensorSpec:
    """All that says where a tensor is stored, and how ops on it compute.

    Args:
        pg: The ranks that hold the tensor.
        dist_spec: A ShardSpec or a ReplicaSpec.
        compute_spec: For a weight, how the ops that use it compute.
    """

    pg: ProcessGroup
    dist_spec: DistSpec = ReplicaSpec()  # noqa: RUF009
    compute_spec: ComputeSpec | None = None

    def __post_init__(self) -> None:
        if not (
            isinstance(self.pg, ProcessGroup)
            and isinstance(self.dist_spec, ShardSpec | ReplicaSpec)
            and isinstance(self.compute_spec, ComputeSpec | None)
        ):
            raise ShardError(
                "expected a spectp.ProcessGroup, a ShardSpec or ReplicaSpec, and a ComputeSpec or "
                f"None; got {self.pg!r}, {self.dist_spec!r} and {self.compute_spec!r}"
            )


@dataclass(frozen=True, eq=False)
class Meta:
    """`describe` returns one object for one description, so that keys hash quickly."""

    pg: ProcessGroup
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    layout: Layout
    compute: ComputeSpec | None  # set on a weight and its views, which the solver leaves in place
    is_traced: bool
    is_lazy: bool
    samples: int  # the batch size, where batch and length are folded into dim 0; else 1

    @cached_property
    def local_shape(self) -> torch.Size:
        return torch.Size(self.layout.local_shape(self.shape, self.pg.mesh, self.pg.rank()))

    @cached_property
    def is_on_device(self) -> bool:
        return self.device.type not in ("cpu", "meta")

    @cached_property
    def order(self) -> Order:
        return memory_order(self.shape, self.strides)

    def owned(self, dim: int) -> list[tuple[int, int]]:
        """This rank's (start, length) pairs of `dim`, once ZeRO-3 has gathered the tensor."""
        return self.layout.unsharded.ranges(dim, self.shape[dim], self.pg.mesh, self.pg.rank())

    def replace(self, **changes: Any) -> "Meta":
        return describe(*(changes.get(name, vars(self)[name]) for name in self.__match_args__))

    def dense(self, shape: Sequence[int], layout: Layout, order: Order | None = None) -> "Meta":
        """The Meta of a new dense tensor on the same group and device."""
        strides = dense_strides(shape, order)
        return self.replace(shape=shape, strides=strides, layout=layout, compute=None, samples=1)

    def placeholder(self) -> torch.Tensor:
        """A meta tensor with the whole tensor's shape and strides."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class _SymbolicMeta(Meta):
    __hash__ = None  # type: ignore[assignment]  # its sizes belong to one trace: keep it out of keys


_interned = lru_cache(maxsize=8192)(Meta)


def describe(pg: ProcessGroup, shape: Sequence[int], *rest: Any) -> Meta:
    fields: Any = pg, torch.Size(shape), *rest
    try:
        return _interned(*fields)
    except TypeError:
        return _SymbolicMeta(*fields)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """Dims whose stride says nothing (one index, or expanded) stay where they are."""
    dims = range(len(shape))
    telling = [
        dim
        for dim in dims
        if not (guard_or_false(shape[dim] <= 1) or guard_or_false(strides[dim] == 0))
    ]
    outer_first: Any = cmp_to_key(lambda a, b: -1 if guard_or_false(a > b) else 0)
    ranked = iter(sorted(telling, key=lambda dim: outer_first(strides[dim])))
    return tuple(next(ranked) if dim in telling else dim for dim in dims)


def dense_strides(shape: Sequence[int], order: Order | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step if guard_or_false(shape[dim] == 0) else step * shape[dim]
    return tuple(strides)


def in_order(tensor: torch.Tensor, order: Order | None) -> torch.Tensor:
    """`tensor` without gaps and in the given memory order; a copy only if it has to be."""
    if order is None or order == tuple(range(len(order))):
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)
