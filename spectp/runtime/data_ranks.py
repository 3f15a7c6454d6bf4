"""A framework's collectives, over the data ranks: a tensor group counts as one process."""

import pickle
import random
import zlib
from typing import Any

import numpy
import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.runtime import random_state
from spectp.spec.cut import Cut
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import full_tensor
from spectp.zero.engine import Engine


def barrier(pg: ProcessGroup) -> Axis:
    """Waits for the data ranks, while serving ZeRO-3 weights to those still generating."""
    if pg.mesh.dp > 1:
        Engine.of(pg).barrier()
    return pg.axis(DP)


def sizes_of(size: int, axis: Axis) -> list[int]:
    return [int.from_bytes(one, "big") for one in axis.exchange("sizes", size.to_bytes(8, "big"))]


def gather_rows(tensor: Tensor, pg: ProcessGroup, count: int | None = None) -> Tensor:
    """The ranks' rows one after another, or each one's first `count`. A scalar is one row."""
    rows, axis = torch.atleast_1d(full_tensor(tensor.detach()))[:count], barrier(pg)
    if axis.size == 1:
        return rows
    return axis.all_gather(rows, 0, Cut.from_segments([sizes_of(len(rows), axis)]))


def gather_items(items: Any, pg: ProcessGroup, count: int | None = None) -> list[Any]:
    found = barrier(pg).exchange_bytes("objects", pickle.dumps(list(items)[:count]))
    return [item for one in found for item in pickle.loads(one)]


def reduce(tensor: Tensor, pg: ProcessGroup, how: str) -> Tensor:
    """`how` is "sum", "mean", "max" or "min"."""
    whole, axis = full_tensor(tensor.detach()), barrier(pg)
    total = axis.all_reduce(whole, "sum" if how == "mean" else how)
    return total / axis.size if how == "mean" else total


def seed_apart(pg: ProcessGroup) -> None:
    """Gives each tensor group one random state, different from the other groups'."""
    barrier(pg)
    state = random_state.fingerprint()
    if len(set(sizes_of(state, pg.replica))) > 1:
        random_state.share_all(pg.replica)
    # Only torch's is compared: a script may leave the others unseeded.
    state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
    if state in sizes_of(state, pg.axis(DP))[: pg.dp_local_rank()]:
        seed = zlib.crc32(pg.dp_local_rank().to_bytes(8, "big"), state)
        torch.manual_seed(seed)
        random.seed(seed)
        numpy.random.seed(seed)
