"""What all ranks know about a sharded tensor, and the stride arithmetic that goes with it.

Every decision of the dispatcher is made from a Meta, never from a rank's own shard. That is why all
ranks take the same path and meet in the same collectives.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.spec.specs import ComputeSpec, DistSpec, ReplicaSpec, ShardSpec

Order = tuple[int, ...]  # dims from the outermost in memory to the innermost


@dataclass(frozen=True)
class TensorSpec:
    """A group, how a tensor is laid out on it, and how ops on the tensor compute."""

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


class Meta:
    """Made by `describe`, which returns one object for one description: compare by identity."""

    __slots__ = ("compute", "device", "dtype", "layout", "local_shape", "pg", "shape", "strides")

    def __init__(
        self,
        pg: ProcessGroup,
        shape: Sequence[int],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        layout: Layout,
        compute: ComputeSpec | None,
    ) -> None:
        self.pg, self.shape, self.strides = pg, torch.Size(shape), strides
        self.dtype, self.device, self.layout = dtype, device, layout
        self.compute = compute  # set on a weight and its views, which the solver leaves in place
        self.local_shape = torch.Size(layout.local_shape(shape, pg.mesh, pg.rank()))

    @property
    def order(self) -> Order:
        return memory_order(self.shape, self.strides)

    def placeholder(self) -> torch.Tensor:
        """A meta tensor with the whole tensor's shape and strides."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


describe = lru_cache(maxsize=8192)(Meta)


@lru_cache(maxsize=4096)
def memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> Order:
    """Dims whose stride says nothing (one index, or expanded) stay where they are."""
    telling = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    ranked = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return tuple(next(ranked) if dim in telling else dim for dim in range(len(shape)))


def dense_strides(shape: Sequence[int], order: Order | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], step = step, step * max(1, shape[dim])
    return tuple(strides)


def in_order(tensor: torch.Tensor, order: Order | None) -> torch.Tensor:
    """`tensor` without gaps and in the given memory order; a copy only if it has to be."""
    if order is None:
        return tensor.contiguous()
    if tensor.permute(order).is_contiguous():
        return tensor
    return tensor.new_empty_strided(tensor.shape, dense_strides(tensor.shape, order)).copy_(tensor)
