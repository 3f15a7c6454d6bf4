"""The mesh: named axes, each with a role, and the arithmetic of which ranks lie along each.

Four axes span the mesh. From the outermost to the innermost, whose ranks are neighbours:

    dp_replicate  x  dp_shard  x  cp  x  tp

The other axes are products or factors of these:

    dp           dp_replicate x dp_shard: the ranks with different batches
    dp_cp        dp x cp: the ranks whose gradients are reduced together
    dp_shard_cp  dp_shard x cp: the ranks that share one copy of the ZeRO state
    ep           the inner factor of dp_shard_cp: the ranks that share one set of experts
    ep_shard     its outer factor, along which ZeRO splits a rank's experts
    ep_copies    dp_replicate x ep_shard: the ranks that have the same experts
    tp+cp        the ranks that compute one batch together, called a *replica*
    depth, row, col     the factors of tp under 2.5D
    tp/<stride>x<size>  the factors of tp when one spec splits several dims
    local        this rank alone
"""

import enum
import re
from dataclasses import dataclass
from functools import lru_cache
from math import isqrt
from typing import NamedTuple

from spectp.errors import ShardError

DP, CP, TP, DEPTH, ROW, COL = "dp", "cp", "tp", "depth", "row", "col"
DP_REPLICATE, DP_SHARD, DP_CP, DP_SHARD_CP = "dp_replicate", "dp_shard", "dp_cp", "dp_shard_cp"
EP, EP_SHARD, EP_COPIES = "ep", "ep_shard", "ep_copies"
TP_CP, LOCAL = "tp+cp", "local"
GRID = (DEPTH, ROW, COL)
MAX_RANKS = 1 << 16  # in a file or on the command line


class Role(enum.Enum):
    """What it means for a tensor to be split along an axis."""

    MODEL = enum.auto()  # the ranks hold one batch, and ops compute on the shards
    DATA = enum.auto()  # the ranks have different tokens, and ops in a model gather the tensor


_DATA_AXES = DP, DP_REPLICATE, DP_SHARD, DP_CP, DP_SHARD_CP, EP, EP_SHARD, EP_COPIES, LOCAL


def role_of(axis: str) -> Role:
    return Role.DATA if axis in _DATA_AXES else Role.MODEL


class DataAxes(NamedTuple):
    """The axes over which the data-parallel engine stores a parameter and reduces its gradient."""

    shard: str  # ZeRO splits the parameter, its gradient and its optimizer state along this
    replicate: str  # hybrid sharding keeps a copy of each shard along this
    reduce: str  # the product of the two


EXPERT_AXES = DataAxes(EP_SHARD, DP_REPLICATE, EP_COPIES)


@dataclass(frozen=True)
class Mesh:
    """The degree of each axis. `members` lists the global ranks, if the world has others too."""

    tp: int
    dp: int = 1
    depth: int | None = None
    cp: int = 1
    dp_replicate: int = 1
    members: tuple[int, ...] | None = None
    ep: int = 1

    def __post_init__(self) -> None:
        axes = TP, DP, CP, DP_REPLICATE, EP
        degrees = {f"{axis}_degree": getattr(self, axis) for axis in axes}
        for name, degree in (degrees | {"depth": self.depth}).items():
            if (type(degree) is not int or degree < 1) and (name, degree) != ("depth", None):
                raise ShardError(f"{name} must be a positive integer, not {degree!r}")
        if self.dp % self.dp_replicate:
            raise ShardError(
                f"dp_replicate_degree={self.dp_replicate} does not divide the {self.dp} data "
                "rank(s). It is the number of copies of the ZeRO state, and adds no ranks: choose "
                "a divisor of dp_degree"
            )
        if (sharing := self.dp // self.dp_replicate * self.cp) % self.ep:
            of_copy = " of one copy of the ZeRO state" * (self.dp_replicate > 1)
            raise ShardError(
                f"ep_degree={self.ep} does not divide the {sharing} data x context rank(s)"
                f"{of_copy}. It is the number of those that share one set of experts, and adds no "
                f"ranks: choose a divisor of {sharing}, or use fewer tensor ranks"
            )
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
        return TP if self.cp == 1 else TP_CP

    @property
    def data_axes(self) -> DataAxes:
        """Each axis has the simplest name that its ranks have, which is often "dp".

        Experts that are split over expert ranks have `EXPERT_AXES` instead.
        """
        reduce, shard = (DP, DP_SHARD) if self.cp == 1 else (DP_CP, DP_SHARD_CP)
        return DataAxes(reduce if self.dp_replicate == 1 else shard, DP_REPLICATE, reduce)

    def has_replicas_like(self, other: "Mesh") -> bool:
        """Whether both have the same tensor and context ranks, arranged as a grid or not."""
        return (self.tp, self.cp, self.members) == (other.tp, other.cp, other.members)

    def as_saved(self) -> dict[str, int | None]:
        """The axes that a checkpoint's format has."""
        return {"tp": self.tp, "dp": self.dp, "depth": self.depth}

    @property
    def side(self) -> int:
        """q, the side of the 2.5D grid."""
        return isqrt(self.tp // (self.depth or 1))

    def span(self, axis: str) -> tuple[int, int]:
        """The distance between neighbouring ranks of `axis`, and their number."""
        return _span(self, axis)

    def degree(self, axis: str) -> int:
        return _span(self, axis)[1]

    def coordinate(self, axis: str, rank: int) -> int:
        stride, size = self.span(axis)
        return rank // stride % size

    def peers(self, axis: str, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` along `axis` alone, itself included."""
        stride, size = self.span(axis)
        first = rank - self.coordinate(axis, rank) * stride
        return tuple(range(first, first + size * stride, stride))

    def lines(self, axis: str) -> list[tuple[int, ...]]:
        """Every group of peers along `axis`. Together they hold each rank once."""
        firsts = (rank for rank in range(self.size) if not self.coordinate(axis, rank))
        return [self.peers(axis, first) for first in firsts]

    def independent(self, first: str, second: str) -> bool:
        """Whether one tensor can be split along both axes."""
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
    """`Mesh.span`: the distance between neighbouring ranks of `axis`, and their number."""
    replica, shards = mesh.tp * mesh.cp, mesh.dp // mesh.dp_replicate
    spans = {TP: (1, mesh.tp), DP: (replica, mesh.dp), CP: (mesh.tp, mesh.cp)}
    if mesh.depth:
        q = mesh.side
        spans |= {COL: (1, q), ROW: (q, q), DEPTH: (q * q, mesh.depth)}
    derived = {
        DP_SHARD: (replica, shards),
        DP_REPLICATE: (replica * shards, mesh.dp_replicate),
        DP_SHARD_CP: (mesh.tp, shards * mesh.cp),
        DP_CP: (mesh.tp, mesh.dp * mesh.cp),
        EP: (mesh.tp, mesh.ep),
        EP_SHARD: (mesh.tp * mesh.ep, shards * mesh.cp // mesh.ep),
        EP_COPIES: (mesh.tp * mesh.ep, mesh.dp * mesh.cp // mesh.ep),
        TP_CP: (1, replica),
        LOCAL: (1, 1),
    }
    if span := spans.get(axis) or derived.get(axis):
        return span
    factor = re.fullmatch(r"tp/([1-9]\d{0,8})x([1-9]\d{0,8})", axis)
    if factor and mesh.tp % (int(factor[1]) * int(factor[2])) == 0:
        return int(factor[1]), int(factor[2])
    raise ShardError(f"this group has no axis {axis!r}; its axes are {', '.join(spans)}")
