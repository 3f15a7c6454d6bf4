"""Turns accelerate's own `ParallelismConfig` into a mesh of ours."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from accelerate import ParallelismConfig
from accelerate.utils import patch_environment

from spectp.comm.launch import launch_variables
from spectp.errors import ShardError
from spectp.runtime.parallelize import ParallelConfig

_SWITCH = "ACCELERATE_USE_PARALLELISM_CONFIG"  # `accelerate launch` sets it from a config file


@contextmanager
def taking_over(theirs: Any, ours: ParallelConfig) -> Iterator[ParallelConfig]:
    """Yields `ours` with the layout of `theirs`, or of the launcher's. accelerate sees neither."""
    if theirs is None and os.environ.get(_SWITCH, "").lower() == "true":
        theirs = ParallelismConfig()
    with patch_environment(**{_SWITCH: "false"}):
        yield ours if theirs is None else _merged(theirs, ours)


def _merged(theirs: Any, ours: ParallelConfig) -> ParallelConfig:
    """`ours`, with the degrees of `theirs`. Its `dp_shard_size` stands for ZeRO-3."""
    if not isinstance(theirs, ParallelismConfig):
        raise ShardError(f"parallelism_config must be a ParallelismConfig, not {theirs!r}")
    if theirs.total_size != (ranks := int(launch_variables().get("WORLD_SIZE", 1))):
        raise ShardError(
            f"the sizes in parallelism_config multiply to {theirs.total_size}, but there are "
            f"{ranks} ranks: make tp_size x cp_size x dp_shard_size x dp_replicate_size that many"
        )
    is_sharded = theirs.dp_shard_size > 1
    degrees: dict[str, Any] = {
        "tp_degree": theirs.tp_size,
        "cp_degree": theirs.cp_size * getattr(theirs, "sp_size", 1),
        "dp_replicate_degree": theirs.dp_replicate_size if is_sharded else 1,
    }
    for name, degree in ours.degrees.items():
        if degrees.get(name, degree) != degree:
            raise ShardError(f"{name}={degree} contradicts parallelism_config: give only one")
    return replace(ours, zero_stage=ours.zero_stage or 3 * is_sharded, **degrees)
