"""Keeps the copies of a replicated parameter equal, bit for bit.

Each rank updates its own. Kernels that add in no fixed order, as many of a GPU's do, would make the
copies drift apart. So after a step all take the first rank's: on the CPU only if checksums differ,
and elsewhere always, since looking would make the host wait.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from spectp.comm.buckets import BUCKET_ELEMENTS, buckets, copy_back, flattened
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.spec.mesh import CP, GRID
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.new_parameters import is_known


def _copying_axes(parameter: Tensor, pg: ProcessGroup) -> Iterable[str]:
    layout = layout_of(parameter)
    if not layout.is_model_parallel:
        return [pg.mesh.replica_axis]
    return {CP, *(GRID if layout.axes & {*GRID} else ())} - layout.axes


@torch.no_grad()
def keep_replicas_equal(parameters: Iterable[Tensor], pg: ProcessGroup) -> None:
    copies = defaultdict[str, list[Tensor]](list)
    for parameter in parameters if pg.replica.size > 1 else ():
        if parameter.requires_grad and is_known(parameter, pg.replica.name):  # to the guards
            for name in _copying_axes(parameter, pg):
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
