"""Moves a tensor's data from one layout to another, outside autograd."""

from functools import lru_cache
from typing import Any

import torch

from spectp import _torch
from spectp.comm.collectives import Along, collective
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import CP, LOCAL
from spectp.tensor.offload import shard_on_device
from spectp.tensor.wrapper import Sharded, assemble, is_lazy, order_of, stored


def convert(local: torch.Tensor, old: Layout, new: Layout, pg: ProcessGroup) -> torch.Tensor:
    """This rank's shard under `new`, given its shard under `old`. It may alias `local`."""
    if old is not new and old != new:
        route = _route.__wrapped__ if _torch.is_traced(local) else _route  # sizes may be symbolic
        for name, along in route(old, new, pg):
            local = collective(name, local, along)
    return local


@lru_cache(maxsize=4096)
def _route(old: Layout, new: Layout, pg: ProcessGroup) -> list[tuple[str, Along]]:
    """The collectives that lead from `old` to `new`, with one for each axis that changes."""
    route = []
    mesh, rank = pg.mesh, pg.rank()
    in_the_way = [
        name
        for name in sorted(old.axes)
        if any(other != name and not mesh.independent(name, other) for other in new.axes)
    ]
    # Slices come first and gathers last, so that the least data travels.
    rest = sorted(old.axes | new.axes, key=lambda a: (a in old.axes, new.on(a) is None, a))
    for axis, goal in [(name, WHOLE) for name in in_the_way] + [(name, new) for name in rest]:
        others, source, target = old.without(axis), old.on(axis), goal.on(axis)
        summed, stays_partial = axis in old.partial, axis in goal.partial
        if source == target and summed == stays_partial:
            continue
        places: list[Any] = []
        for split in filter(None, (source, target)):
            places += split.dim, others.local_cut(split, mesh, rank)
        if source is not None:
            name = "all_to_all" if target else "all_gather"
        elif summed:
            name = "reduce_scatter" if target else "all_reduce"
        else:
            name = "keep_slice" if target else "copy"
        route += [(name, Along(pg, axis, *places))] * (axis != LOCAL)
        old = others.plus(target) if target else others
        if stays_partial:
            route.append(("keep_first", Along(pg, axis)))
            old = Layout(others.splits, others.partial | {axis})
    return route


def resolve_lazy(tensor: Any) -> torch.Tensor:
    """The present value of a lazy view; any other tensor as it is."""
    return tensor._source.view(tensor._chain) if is_lazy(tensor) else tensor


def shard_of(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """This rank's shard of any tensor under `layout`. It may alias the tensor."""
    if not isinstance(tensor, Sharded):
        return convert(tensor, WHOLE, layout, pg)
    if (meta := tensor._meta).is_lazy:
        return shard_of(resolve_lazy(tensor), layout, pg)
    if tensor._uncut and meta.layout.on(CP) != layout.on(CP):
        return shard_of(tensor._uncut(), layout, pg)
    source = tensor._param_source  # it lets the data ranks take their own paths
    unshards = meta.layout.zero_split and not layout.zero_split
    if source and unshards and (whole := source.read(meta.dtype)) is not None:
        return shard_of(whole, layout, pg)
    local = shard_on_device(tensor) if meta.is_on_device else tensor._local
    if meta.pg is not pg and meta.pg.mesh != pg.mesh:
        return convert(convert(local, meta.layout, WHOLE, meta.pg), WHOLE, layout, pg)
    return convert(local, meta.layout, layout, pg)


def with_layout(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """`tensor` under `layout`, in its own memory order."""
    return assemble(shard_of(tensor, layout, pg), layout, pg, order_of(tensor))


def owning(local: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`local`, copied if it shares memory with `source` or is a slice that keeps more alive."""
    if _torch.is_traced(local):
        return local.clone()  # the compiler drops the copies that are not needed
    shared = _torch.storage_id(local) == _torch.storage_id(stored(source))
    return local.clone() if shared or local.untyped_storage().nbytes() > local.nbytes else local


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    tensor = resolve_lazy(tensor)
    return with_layout(tensor, WHOLE, tensor._meta.pg) if isinstance(tensor, Sharded) else tensor
