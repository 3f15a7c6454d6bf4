"""Hypothesis strategies. They draw small, awkward cases, so uneven and empty shards are common."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from spectp.errors import missing_extra
from spectp.spec.specs import DistSpec, ReplicaSpec, ShardSpec

if TYPE_CHECKING:
    from hypothesis.strategies import DrawFn, SearchStrategy


def shapes(
    min_dims: int = 1, max_dims: int = 3, min_size: int = 1, max_size: int = 7
) -> "SearchStrategy[tuple[int, ...]]":
    """Returns a hypothesis strategy for small shapes.

    Args:
        min_dims: The least number of dims.
        max_dims: The greatest number of dims.
        min_size: The least size of a dim.
        max_size: The greatest size of a dim.
    """
    with missing_extra("test"):
        from hypothesis import strategies as st
    return st.lists(st.integers(min_size, max_size), min_size=min_dims, max_size=max_dims).map(
        tuple
    )


def shard_specs(shape: Sequence[int], ranks: int) -> "SearchStrategy[ShardSpec]":
    """Returns a hypothesis strategy for even, uneven and segmented splits of one or two dims.

    Args:
        shape: The shape of the tensor that the specs must fit.
        ranks: The number of tensor ranks.
    """
    with missing_extra("test"):
        from hypothesis import strategies as st

    def cut(draw: "DrawFn", size: int, parts: int) -> tuple[list[list[int]] | None, int]:
        repeat = draw(st.sampled_from([n for n in (1, 1, 2, 3) if size % n == 0]))
        if draw(st.booleans()):
            return None, repeat
        count, length = parts * draw(st.integers(1, 2)), size // repeat
        edges = sorted(
            draw(st.lists(st.integers(0, length), min_size=count - 1, max_size=count - 1))
        )
        sizes = [stop - start for start, stop in zip([0, *edges], [*edges, length], strict=True)]
        return [sizes[start : start + parts] for start in range(0, count, parts)], repeat

    @st.composite
    def specs(draw: "DrawFn") -> ShardSpec:
        pairs = [[n, ranks // n] for n in range(2, ranks) if ranks % n == 0]
        counts = draw(st.sampled_from([[ranks], [ranks], *pairs]))
        dims = [draw(st.integers(-len(shape), len(shape) - 1)) for _ in counts]
        cuts = [cut(draw, shape[dim], parts) for dim, parts in zip(dims, counts, strict=True)]
        return ShardSpec(dims, counts, sizes=[c[0] for c in cuts], segments=[c[1] for c in cuts])

    return specs()


def dist_specs(shape: Sequence[int], ranks: int) -> "SearchStrategy[DistSpec]":
    """Returns a hypothesis strategy for what `shard_specs` draws, and for replication.

    Args:
        shape: The shape of the tensor that the specs must fit.
        ranks: The number of tensor ranks.
    """
    with missing_extra("test"):
        from hypothesis import strategies as st
    return st.just(ReplicaSpec()) | shard_specs(shape, ranks) if shape else st.just(ReplicaSpec())
