"""The data-parallel engine: gradient reduction and ZeRO, over the data and context ranks.

`init_module(model, zero_stage=...)` sets it up, through `setup.py`. The names here do the same
behind the interfaces of DDP and fairscale. docs/architecture.md follows a step through the files.
"""

from spectp.zero.optimizer import ShardedOptimizer
from spectp.zero.wrappers import ShardedDataParallel, ShardedModel, data_parallel, no_sync

__all__ = ["ShardedDataParallel", "ShardedModel", "ShardedOptimizer", "data_parallel", "no_sync"]
