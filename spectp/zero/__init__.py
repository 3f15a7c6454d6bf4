"""Sharding on the data axis: ZeRO stages 1, 2 and 3, and plain gradient averaging."""

from spectp.zero.data_parallel import ShardedDataParallel, data_parallel
from spectp.zero.model import ShardedModel
from spectp.zero.optimizer import ShardedOptimizer

__all__ = ["ShardedDataParallel", "ShardedModel", "ShardedOptimizer", "data_parallel"]
