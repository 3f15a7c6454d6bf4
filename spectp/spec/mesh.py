"""The arithmetic of the mesh: which ranks lie along each named axis.

`dp` is the data axis, `cp` the context axis and `tp` the tensor axis, whose ranks are neighbours.
The tensor axis may be factored: into `depth`, `row` and `col` for 2.5D, or into
`tp/<stride>x<size>` axes when one spec splits several dims. The tensor and context ranks that
compute one batch together are a *replica*.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import isqrt

from spectp.errors import ShardError

DP, CP, TP, DEPTH, ROW, COL = "dp", "cp", "tp", "depth", "row", "col"
_BOTH = "tp+cp"
GRID = (DEPTH, ROW, COL)
MAX_RANKS = 1 << 16  # in a file or on the command line


@dataclass(frozen=True)
class Mesh:
    tp: int
    dp: int = 1
    depth: int | None = None
    cp: int = 1

    def __post_init__(self) -> None:
        degrees = {"tp_degree": self.tp, "dp_degree": self.dp, "cp_degree": self.cp}
        for name, degree in (degrees | {"depth": self.depth}).items():
            if (type(degree) is not int or degree < 1) and (name, degree) != ("depth", None):
                raise ShardError(f"{name} must be a positive integer, not {degree!r}")
        if self.depth is not None and self.depth * self.side**2 != self.tp:
            sizes = ", ".join(str(self.depth * q * q) for q in range(1, 6))
            depths = [d for d in range(1, self.tp + 1) if d * isqrt(self.tp // d) ** 2 == self.tp]
            raise ShardError(
                f"2.5D needs depth x q x q tensor ranks, and {self.tp} is not such a size. With "
                f"depth={self.depth} use {sizes}, ... ranks; with {self.tp} ranks use a depth of "
                + " or ".join(map(str, depths))
            )

    @property
    def size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def replica_axis(self) -> str:
        return TP if self.cp == 1 else _BOTH

    def has_replicas_like(self, other: "Mesh") -> bool:
        """Whether or not either arranges its tensor ranks as a grid."""
        return (self.tp, self.cp) == (other.tp, other.cp)

    def as_saved(self) -> dict[str, int | None]:
        """Nothing that is saved is split along the context axis, so files leave it out."""
        return {"tp": self.tp, "dp": self.dp, "depth": self.depth}

    @property
    def side(self) -> int:
        """q, the side of the 2.5D grid."""
        return isqrt(self.tp // (self.depth or 1))

    def span(self, axis: str) -> tuple[int, int]:
        """The distance between neighbouring ranks of `axis`, and their number."""
        return _span(self, axis)

    def coordinate(self, axis: str, rank: int) -> int:
        stride, size = self.span(axis)
        return rank // stride % size

    def peers(self, axis: str, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axis` alone, itself included."""
        stride, size = self.span(axis)
        first = rank - self.coordinate(axis, rank) * stride
        return tuple(range(first, first + size * stride, stride))

    def independent(self, first: str, second: str) -> bool:
        """Can one tensor be split along both axes?"""
        (low, size), (high, _) = sorted((self.span(first), self.span(second)))
        return first != second and high % (low * size) == 0

    def factor_axes(self, counts: tuple[int, ...]) -> tuple[str, ...]:
        """Names for the tensor axis, factored into `counts` with the last varying fastest."""
        named = {self.span(axis): axis for axis in GRID if self.depth} | {(1, self.tp): TP}
        axes, stride = [], self.tp
        for count in counts:
            stride //= count
            name = named.pop((stride, count), f"tp/{stride}x{count}")
            axes.append(name)
        return tuple(axes)


@lru_cache(maxsize=1024)
def _span(mesh: Mesh, axis: str) -> tuple[int, int]:
    replica = mesh.tp * mesh.cp
    spans = {TP: (1, mesh.tp), DP: (replica, mesh.dp), CP: (mesh.tp, mesh.cp)}
    spans[mesh.replica_axis] = 1, replica
    if mesh.depth:
        q = mesh.side
        spans |= {COL: (1, q), ROW: (q, q), DEPTH: (q * q, mesh.depth)}
    if axis in spans:
        return spans[axis]
    factor = re.fullmatch(r"tp/([1-9]\d{0,8})x([1-9]\d{0,8})", axis)
    if factor and mesh.tp % (int(factor[1]) * int(factor[2])) == 0:
        return int(factor[1]), int(factor[2])
    raise ShardError(f"this group has no axis {axis!r}; its axes are {', '.join(spans)}")
