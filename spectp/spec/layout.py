"""A spec resolved against one shape and one mesh: the form that the rest of spectp computes with.

A rank stores the indices that it owns under *every* split, in their original order. Two axes may
therefore cut the same dim, and the order of the splits does not matter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from spectp.spec.cut import Cut, even_sizes
from spectp.spec.mesh import (
    DEPTH,
    DP,
    DP_REPLICATE,
    EP,
    EP_COPIES,
    EXPERT_AXES,
    LOCAL,
    ROW,
    DataAxes,
    Mesh,
    Role,
    role_of,
)

Ranges = Sequence[Sequence[tuple[int, int]]]  # for each dim: (start, length) pairs


class Split(NamedTuple):
    axis: str
    dim: int
    cut: Cut


@dataclass(frozen=True)
class Layout:
    """A tensor's splits, at most one for each axis.

    Along the `partial` axes, the value is the sum of what the ranks hold.
    """

    splits: tuple[Split, ...] = ()
    partial: frozenset[str] = frozenset()

    @classmethod
    def of(cls, splits: Iterable[Split], partial: Iterable[str] = ()) -> "Layout":
        """Makes a layout. Equal ones are mostly the same object, so comparing them is quick."""
        fields = tuple(sorted(splits, key=lambda split: split.axis)), frozenset(partial)
        try:
            return _interned(*fields) if any(fields) else WHOLE
        except TypeError:  # symbolic sizes
            return cls(*fields)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.splits, self.partial))

    def __bool__(self) -> bool:
        return bool(self.splits or self.partial)

    @cached_property
    def is_model_parallel(self) -> bool:
        """Whether ops compute on its shards: it involves tensor or context ranks."""
        return any(role_of(axis) is Role.MODEL for axis in self.axes)

    @cached_property
    def is_data_parallel(self) -> bool:
        """Whether ranks with different tokens split it: ZeRO's ranks, or expert ranks."""
        return any(role_of(split.axis) is Role.DATA for split in self.splits)

    @cached_property
    def zero_split(self) -> Split | None:
        """The split that is only for storage, as ZeRO makes."""
        splits = (split for split in self.splits if split.axis != EP)
        return next((split for split in splits if role_of(split.axis) is Role.DATA), None)

    @cached_property
    def without_zero(self) -> "Layout":
        """The layout once ZeRO has gathered the tensor. Tensor and expert ranks still split it."""
        return self.without(self.zero_split.axis) if self.zero_split else self

    @cached_property
    def unsharded(self) -> "Layout":
        """The layout once all data axes are gathered. Tensor ranks still split it."""
        return self.without(*(axis for axis in self.axes if role_of(axis) is Role.DATA))

    @property
    def copy_axis(self) -> str:
        """The data axis along which ranks store the same piece."""
        if self.zero_split is None or self.zero_split.axis == LOCAL:
            return EP_COPIES if self.on(EP) else DP
        return LOCAL if self.zero_split.axis == DP else DP_REPLICATE

    def data_axes(self, mesh: Mesh) -> DataAxes:
        """The axes over which a parameter with this layout is stored, and its gradient reduced."""
        return EXPERT_AXES if self.on(EP) else mesh.data_axes

    @cached_property
    def axes(self) -> frozenset[str]:
        return self.partial.union(split.axis for split in self.splits)

    @cached_property
    def dims(self) -> frozenset[int]:
        return frozenset(split.dim for split in self.splits)

    @cached_property
    def summed(self) -> "Layout":
        return Layout.of(self.splits) if self.partial else self

    @cached_property
    def effective(self) -> "Layout":
        """Without the splits over a single rank, which change nothing."""
        return Layout.of((split for split in self.splits if split.cut.parts > 1), self.partial)

    def on(self, axis: str) -> Split | None:
        return next((split for split in self.splits if split.axis == axis), None)

    def without(self, *axes: str) -> "Layout":
        kept = tuple(split for split in self.splits if split.axis not in axes)
        return Layout.of(kept, self.partial.difference(axes))

    def plus(self, split: Split) -> "Layout":
        rest = self.without(split.axis)
        return Layout.of((*rest.splits, split), rest.partial)

    def split_evenly(self, axis: str, dim: int, size: int, parts: int) -> "Layout":
        """With `dim` split along `axis` too, evenly within what the other axes leave of it."""
        outer = next((split.cut for split in self.without(axis).splits if split.dim == dim), None)
        return self.plus(
            Split(axis, dim, outer.subdivided(parts) if outer else Cut.even(size, parts))
        )

    def by_experts(self, shares: Cut) -> "Layout":
        """With dim 0 split along the expert axis, and any other cut of it within those `shares`."""
        others = (
            split._replace(cut=shares.subdivided(split.cut.parts)) if split.dim == 0 else split
            for split in self.unsharded.splits
        )
        return Layout.of((*others, Split(EP, 0, shares)))

    def keeping(self, axis: str, other: "Layout") -> "Layout":
        """With `other`'s split along `axis`, if it has one."""
        return self.plus(split) if (split := other.on(axis)) else self

    def lined_up(self, old: Sequence[int], new: Sequence[int]) -> "Layout":
        """The splits that also fit a tensor of shape `new`, such as a row of statistics."""
        splits = self.splits if len(old) == len(new) else ()
        return Layout(tuple(split for split in splits if new[split.dim] == split.cut.size))

    def ranges(self, dim: int, size: int, mesh: Mesh, rank: int) -> list[tuple[int, int]]:
        """The (start, length) pairs of `dim` that `rank` stores."""
        ranges = [(0, size)] if size else []
        for split in self.splits:
            if split.dim == dim:
                ranges = intersect(ranges, split.cut.ranges(mesh.coordinate(split.axis, rank)))
        return ranges

    def local_cut(self, split: Split, mesh: Mesh, rank: int) -> Cut:
        """How `split` cuts what this layout's splits leave on `rank`."""
        if split.dim not in self.dims:
            return split.cut
        cut, others = split.cut, [other for other in self.splits if other.dim == split.dim]
        if len(others) == 1 and cut.size:  # as with batch and heads, one may lie within the other
            other, place = others[0].cut, mesh.coordinate(others[0].axis, rank)
            if (outer := other.coarsened(cut.period)) is not None:
                return cut.unit.tiled(outer.sizes[place])
            if (outer := cut.coarsened(other.period)) is not None:
                return outer.scaled(other.unit.sizes[place])
        return cut.restricted(self.ranges(split.dim, cut.size, mesh, rank))

    def local_shape(self, shape: Sequence[int], mesh: Mesh, rank: int) -> tuple[int, ...]:
        local = list(shape)
        for split in self.splits:
            cut = self.without(split.axis).local_cut(split, mesh, rank)
            local[split.dim] = cut.sizes[mesh.coordinate(split.axis, rank)]
        return tuple(local)


WHOLE = Layout()
_interned = lru_cache(maxsize=4096)(Layout)


def batch_splits(size: int, mesh: Mesh) -> Layout:
    """Dim 0 cut depth x q ways, as a grid cuts its batch."""
    sizes, q = even_sizes(size, (mesh.depth or 1) * mesh.side), mesh.side
    layers = [sizes[start : start + q] for start in range(0, len(sizes), q)]
    depth = Cut.from_segments([[sum(layer) for layer in layers]]).of_size(size)
    rows = Cut.from_segments(layers).of_size(size)
    return Layout.of([Split(DEPTH, 0, depth), Split(ROW, 0, rows)]).effective


def ranges_of(
    shape: Iterable[int], layout: Layout, mesh: Mesh, rank: int
) -> list[list[tuple[int, int]]]:
    """What `rank` stores of each dim."""
    return [layout.ranges(dim, size, mesh, rank) for dim, size in enumerate(shape)]


def shape_of(ranges: Ranges) -> tuple[int, ...]:
    return tuple(sum(length for _, length in pairs) for pairs in ranges)


def intersect(
    first: Sequence[tuple[int, int]], second: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """What two ascending lists of (start, length) pairs have in common."""
    common, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        first_end, second_end = sum(first[i]), sum(second[j])
        start, stop = max(first[i][0], second[j][0]), min(first_end, second_end)
        if start < stop:
            common.append((start, stop - start))
        i, j = i + (first_end == stop), j + (second_end == stop)
    return common


def count_before(ranges: Sequence[tuple[int, int]], index: int) -> int:
    """How many of the indices in `ranges` are below `index`."""
    return sum(length for _, length in intersect(ranges, [(0, index)]))
