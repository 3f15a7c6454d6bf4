"""Keeps the copies of a parameter equal, bit for bit, where a step may update them differently.

Each tensor rank computes its own gradient for a replicated parameter. Kernels that add in no fixed
order, as many of a GPU's do, would make the copies drift apart. So after a step all take the first
rank's: on the CPU only if checksums differ, and elsewhere always, since checking would make the
host wait. Data and context ranks get one gradient from the engine, so their copies need this only
if the optimizer draws random numbers.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from spectp.comm.buckets import BUCKET_ELEMENTS, buckets, copy_back, flattened
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.spec.mesh import CP, GRID, TP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.engine import Engine
from spectp.zero.new_parameters import is_guarded


def _axes_to_sync(parameter: Tensor, across_data_ranks: bool) -> set[str]:
    layout, is_managed = layout_of(parameter), Engine.state_of(parameter) is not None
    axes = {layout.copy_axis} if is_managed and across_data_ranks else set()
    if is_guarded(parameter):
        axes |= {*GRID} if layout.axes & {*GRID} else set() if layout.is_model_parallel else {TP}
        axes |= set() if is_managed else {CP}
    return axes - layout.axes


@torch.no_grad()
def keep_replicas_equal(
    parameters: Iterable[Tensor], pg: ProcessGroup, across_data_ranks: bool
) -> None:
    copies = defaultdict[str, list[Tensor]](list)
    for parameter in parameters if pg.replica.size > 1 or across_data_ranks else ():
        for name in _axes_to_sync(parameter, across_data_ranks) if parameter.requires_grad else ():
            copies[name].append(local_tensor(parameter))
    for name, shards in sorted(copies.items()):
        if (axis := pg.axis(name)).size == 1:
            continue
        if all(shard.is_cpu for shard in shards):
            mine = reduce(lambda crc, shard: checksum(shard, crc), shards, 0).to_bytes(4, "big")
            if len(set(axis.exchange("the end of an optimizer's step", mine))) == 1:
                continue
        for bucket in buckets(shards, lambda shard: shard, BUCKET_ELEMENTS):
            copy_back(bucket, axis.broadcast_(flattened(bucket)))
