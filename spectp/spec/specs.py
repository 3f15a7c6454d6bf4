"""The specs that users write: immutable, hashable, comparable and serialisable."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import prod
from typing import Any

from spectp.errors import ShardError
from spectp.spec.cut import Cut, even_sizes
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import Mesh

MAX_SEGMENTS = 1 << 20

Segments = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class ReplicaSpec:
    """Says that every rank holds the whole tensor."""

    def resolve(self, shape: Sequence[int], mesh: Mesh) -> Layout:
        """The layout that splits nothing.

        :meta private:
        """
        return WHOLE

    def to_dict(self) -> dict[str, Any]:
        """Returns the spec as JSON data, which is an empty dict."""
        return {}

    @staticmethod
    def from_dict(data: object) -> "DistSpec":
        """Makes a spec from what `to_dict` has returned.

        Args:
            data: The JSON data of either kind of spec.

        Returns:
            A ShardSpec or a ReplicaSpec.

        Raises:
            ShardError: `data` describes no spec.
        """
        return ShardSpec.from_dict(data)


@dataclass(frozen=True, init=False, repr=False, eq=False)
class ShardSpec:
    """Says which dims of a tensor are split, and how. Each list has one entry for each dim.

    Args:
        dims: The dims to split.
        num_partitions: Into how many pieces. Without `axes`, these must multiply to the number of
            tensor ranks.
        sizes: The size of each rank's piece. By default they are as equal as possible, and the
            first ranks get the remainder. A list of such lists divides the dim into blocks.
        segments: Divides the dim into so many equal parts first, and splits each of them.
        axes: The mesh axes to split along: "tp", "cp", "depth", "row" or "col". ZeRO uses "dp".

    Raises:
        ShardError: The lists differ in length, or hold impossible values.

    Example:
        >>> ShardSpec([0], [2])  # the halves of dim 0
        >>> ShardSpec([0], [2], sizes=[[6, 3]])  # 6 rows and 3 rows
        >>> ShardSpec([0], [2], segments=[3])  # fused q, k and v: each third is halved
        >>> ShardSpec([0], [2], sizes=[[[4, 4], [1, 1]]])  # a block of 8 rows, then one of 2
    """

    dims: tuple[int, ...]
    num_partitions: tuple[int, ...]
    sizes: tuple[Segments | None, ...]
    segments: tuple[int, ...]
    axes: tuple[str, ...] | None
    _ndim: int | None = field(default=None)  # known for a spec read off a tensor

    def __init__(
        self,
        dims: Sequence[int],
        num_partitions: Sequence[int],
        *,
        sizes: Sequence[Sequence[int] | Sequence[Sequence[int]] | None] | None = None,
        segments: Sequence[int] | None = None,
        axes: Sequence[str] | None = None,
    ) -> None:
        dims = _integers("dims", dims)
        counts = _integers("num_partitions", num_partitions, least=1)
        sizes = [None] * len(dims) if sizes is None else sizes
        segments = _integers("segments", [1] * len(dims) if segments is None else segments, least=1)
        lists = [counts, sizes, segments] + ([] if axes is None else [axes])
        if not dims or any(not _is_list(one) or len(one) != len(dims) for one in lists):
            raise ShardError(
                "ShardSpec needs at least one dim, and for each dim one entry in num_partitions "
                "and in any of sizes, segments and axes. Use ReplicaSpec() to split nothing"
            )
        if axes is not None and not all(isinstance(axis, str) for axis in axes):
            raise ShardError(f"ShardSpec's axes must be names such as 'tp', not {axes!r}")
        self.__dict__.update(
            dims=dims,
            num_partitions=counts,
            sizes=tuple(map(_segments, sizes, counts)),
            segments=segments,
            axes=None if axes is None else tuple(axes),
        )

    def resolve(self, shape: Sequence[int], mesh: Mesh) -> Layout:
        """The layout of a tensor of `shape` on `mesh`.

        :meta private:
        """
        if self.axes is None and prod(self.num_partitions) != mesh.tp:
            raise ShardError(
                f"{self} makes {prod(self.num_partitions)} pieces, but the group has {mesh.tp} "
                f"tensor ranks: num_partitions must multiply to {mesh.tp}"
            )
        axes = self.axes or mesh.factor_axes(self.num_partitions)
        real_axes = [axis for axis in axes if mesh.degree(axis) > 1]
        if not all(mesh.independent(*pair) for pair in combinations(real_axes, 2)):
            raise ShardError(f"{self} names axes that share ranks; use each axis once")
        splits = []
        entries = zip(axes, self.dims, self.num_partitions, self.sizes, self.segments, strict=True)
        for axis, dim, parts, sizes, repeat in entries:
            if not -len(shape) <= dim < len(shape):
                raise ShardError(f"{self} splits dim {dim}, but the shape is {tuple(shape)}")
            if mesh.degree(axis) != parts:
                raise ShardError(f"{self}: axis {axis!r} has {mesh.degree(axis)} ranks")
            cut = Cut.from_segments(sizes, repeat) if sizes else Cut.even(shape[dim], parts, repeat)
            if cut.size != shape[dim]:
                raise ShardError(
                    f"{self} covers {cut.size} indices of dim {dim}, but the shape is "
                    f"{tuple(shape)}: sizes times segments must make {shape[dim]}"
                )
            splits.append(Split(axis, dim % len(shape), cut))
        return Layout.of(splits)

    def to_dict(self) -> dict[str, Any]:
        """Returns the spec as JSON data, without the entries that have their default."""
        data: dict[str, Any] = {"dims": [*self.dims], "num_partitions": [*self.num_partitions]}
        if any(self.sizes):
            nested = [sizes and [list(segment) for segment in sizes] for sizes in self.sizes]
            data["sizes"] = [one[0] if one and len(one) == 1 else one for one in nested]
        if set(self.segments) != {1}:
            data["segments"] = list(self.segments)
        if self.axes:
            data["axes"] = list(self.axes)
        return data

    @staticmethod
    def from_dict(data: object) -> "DistSpec":
        """Makes a spec from what `to_dict` has returned.

        Args:
            data: The JSON data of either kind of spec.

        Returns:
            A ShardSpec or a ReplicaSpec.

        Raises:
            ShardError: `data` describes no spec.
        """
        if data == {}:
            return ReplicaSpec()
        required, optional = {"dims", "num_partitions"}, {"sizes", "segments", "axes"}
        if not isinstance(data, dict) or not required <= data.keys() <= required | optional:
            raise ShardError(f"not a spec: {data!r:.200}; it needs dims and num_partitions")
        return ShardSpec(**data)

    def _identity(self) -> tuple[object, ...]:
        sizes = tuple(
            None if one and one == (even_sizes(sum(one[0]), len(one[0])),) else one
            for one in self.sizes
        )
        return (
            self.num_partitions,
            sizes,
            self.segments,
            None if self.axes == ("tp",) else self.axes,
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ShardSpec) or self._identity() != other._identity():
            return False
        # A spec read off a matrix knows that dims -1 and 1 are the same.
        ndim = self._ndim or other._ndim
        pairs = zip(self.dims, other.dims, strict=True)
        return all(a == b or (a * b <= 0 and abs(a - b) == ndim) for a, b in pairs)

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        data = self.to_dict()
        shown = [str(data.pop("dims")), str(data.pop("num_partitions"))]
        return f"ShardSpec({', '.join(shown + [f'{key}={data[key]}' for key in data])})"


DistSpec = ShardSpec | ReplicaSpec


def spec_of(layout: Layout, ndim: int, mesh: Mesh) -> DistSpec:
    """The shortest spec that resolves to `layout`."""
    if not layout.splits:
        return ReplicaSpec()
    splits = sorted(layout.splits, key=lambda split: -mesh.span(split.axis)[0])
    axes, dims, cuts = zip(*splits, strict=True)
    counts = tuple(cut.parts for cut in cuts)
    implied = prod(counts) == mesh.tp and axes == mesh.factor_axes(counts)
    spec = ShardSpec(
        [-1 if 0 < dim == ndim - 1 else dim for dim in dims],
        counts,
        sizes=[None if c == Cut.even(c.size, c.parts, c.repeat) else c.segments for c in cuts],
        segments=[cut.repeat for cut in cuts],
        axes=None if implied else axes,
    )
    spec.__dict__["_ndim"] = ndim
    return spec


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _integers(name: str, values: Any, least: int | None = None) -> tuple[int, ...]:
    if not _is_list(values) or any(
        type(value) is not int or (least is not None and value < least) for value in values
    ):
        bound = "" if least is None else f" of at least {least}"
        raise ShardError(f"ShardSpec's {name} must be a list of integers{bound}: {values!r:.200}")
    return tuple(values)


def _segments(sizes: Any, parts: int) -> Segments | None:
    if sizes is None:
        return None
    nested = sizes if _is_list(sizes) and sizes and _is_list(sizes[0]) else [sizes]
    if len(nested) > MAX_SEGMENTS:
        raise ShardError(f"a dim can have at most {MAX_SEGMENTS} segments")
    segments = tuple(_integers("sizes", segment, least=0) for segment in nested)
    if any(len(segment) != parts for segment in segments):
        raise ShardError(
            f"ShardSpec's sizes need one size for each of {parts} ranks: {sizes!r:.200}"
        )
    return segments


class ComputePattern(enum.Enum):
    """How ranks share a weight's products: on one axis (TP1D), or on a grid (TP2D, TP2P5D)."""

    TP1D = "1d"
    TP2D = "2d"
    TP2P5D = "2.5d"


@dataclass(frozen=True)
class ComputeSpec:
    """Says how the ops that use a split weight compute.

    Args:
        pattern: Whether the weight is split along one axis or on a grid.
        output_replicate: Whether to gather each result at once.
        sequence_parallel: Whether a result that is summed over the ranks stays split along the
            sequence, by a reduce-scatter in place of the all-reduce.
    """

    pattern: ComputePattern
    output_replicate: bool = False
    sequence_parallel: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.pattern, ComputePattern):
            raise ShardError(f"a ComputeSpec takes a ComputePattern, not {self.pattern!r}")
        if type(self.output_replicate) is not bool or type(self.sequence_parallel) is not bool:
            raise ShardError("output_replicate and sequence_parallel must be true or false")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ComputeSpec":
        return self  # the compiler's guards then find their copy identical, for every weight

    def to_dict(self) -> dict[str, Any]:
        """Returns the spec as JSON data."""
        flags = {name: True for name, value in vars(self).items() if value is True}
        return {"pattern": self.pattern.value, **flags}

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "ComputeSpec":
        """Makes a spec from what `to_dict` has returned.

        Args:
            data: The JSON data.

        Returns:
            The ComputeSpec.

        Raises:
            ShardError: `data` describes no compute spec.
        """
        try:
            return ComputeSpec(**{**data, "pattern": ComputePattern(data["pattern"])})
        except (KeyError, TypeError, ValueError) as error:
            raise ShardError(f"not a compute spec: {data!r:.200} ({error})") from error
