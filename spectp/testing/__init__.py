"""Local ranks, assertions and hypothesis strategies, for tests of sharded code."""

from spectp.launcher.pool import RankPool, spawn
from spectp.testing.assertions import assert_shard_equal
from spectp.testing.strategies import dist_specs, shapes, shard_specs

__all__ = ["RankPool", "assert_shard_equal", "dist_specs", "shapes", "shard_specs", "spawn"]
