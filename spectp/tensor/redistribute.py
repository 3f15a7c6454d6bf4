"""Moves a tensor's data from one layout to another, outside autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from spectp import _torch
from spectp.comm.pieces import take
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.specs import ComputeSpec
from spectp.tensor.classes import LazyView, ShardedTensor, wrap
from spectp.tensor.meta import Meta, Order, dense_strides, describe, in_order, memory_order


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor._meta.layout if isinstance(tensor, ShardedTensor) else WHOLE


def group_of(*tensors: Any) -> ProcessGroup:
    return next(t._meta.pg for t in tensors if isinstance(t, ShardedTensor))


def order_of(tensor: torch.Tensor) -> Order:
    if isinstance(tensor, ShardedTensor):
        return tensor._meta.order
    return memory_order(tensor.shape, tensor.stride())


def convert(local: torch.Tensor, old: Layout, new: Layout, pg: ProcessGroup) -> torch.Tensor:
    """This rank's shard under `new`, given its shard under `old`. It may alias `local`."""
    if old == new:
        return local
    mesh, rank = pg.mesh, pg.rank()
    in_the_way = [
        name
        for name in sorted(old.axes)
        if any(other != name and not mesh.independent(name, other) for other in new.axes)
    ]
    # Slices come first and gathers last, so that the least data travels.
    rest = sorted(old.axes | new.axes, key=lambda a: (a in old.axes, new.on(a) is None, a))
    for name, goal in [(name, WHOLE) for name in in_the_way] + [(name, new) for name in rest]:
        axis, others = pg.axis(name), old.without(name)
        source, target = old.on(name), goal.on(name)
        summed, stays_partial = name in old.partial, name in goal.partial
        if source == target and summed == stays_partial:
            continue
        if target is not None:
            cut = others.local_cut(target, mesh, rank)
            if source is not None:
                old_cut = others.local_cut(source, mesh, rank)
                local = axis.all_to_all(local, source.dim, old_cut, target.dim, cut)
            elif summed:
                local = axis.reduce_scatter(local, target.dim, cut)
            else:
                local = take(local, target.dim, cut, axis.rank)
            old = others.plus(target)
            continue
        if source is not None:
            local = axis.all_gather(local, source.dim, others.local_cut(source, mesh, rank))
        elif summed:
            local = axis.all_reduce(local)
        old = others
        if stays_partial:
            local = local if axis.rank == 0 else torch.zeros_like(local)
            old = Layout(others.splits, others.partial | {name})
    return local


def settled(tensor: torch.Tensor) -> torch.Tensor:
    """The present value of a lazy view; any other tensor as it is."""
    return tensor._source.view(tensor._chain) if isinstance(tensor, LazyView) else tensor


def shard_of(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """This rank's shard of any tensor under `layout`. It may alias the tensor."""
    tensor = settled(tensor)
    if not isinstance(tensor, ShardedTensor):
        return convert(tensor, WHOLE, layout, pg)
    meta = tensor._meta
    if meta.pg.mesh != pg.mesh:
        return convert(convert(tensor._local, meta.layout, WHOLE, meta.pg), WHOLE, layout, pg)
    return convert(tensor._local, meta.layout, layout, pg)


def whole_shape(local: torch.Tensor, layout: Layout) -> list[int]:
    shape = list(local.shape)
    for split in layout.splits:
        shape[split.dim] = split.cut.size
    return shape


def meta_for(
    local: torch.Tensor,
    layout: Layout,
    pg: ProcessGroup,
    order: Order | None = None,
    compute: ComputeSpec | None = None,
) -> Meta:
    shape = tuple(whole_shape(local, layout))
    strides = dense_strides(shape, order)
    return describe(pg, shape, strides, local.dtype, local.device, layout, compute)


def assemble(
    local: torch.Tensor,
    layout: Layout,
    pg: ProcessGroup,
    order: Order | None = None,
    compute: ComputeSpec | None = None,
) -> torch.Tensor:
    """The tensor whose shard is `local`: sharded, or plain if `layout` splits nothing."""
    local = in_order(local, order)
    if not layout:
        return local
    sharded: torch.Tensor = wrap(local, meta_for(local, layout, pg, order, compute))
    return sharded


def relaid(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """`tensor` under `layout`, in its own memory order."""
    return assemble(shard_of(tensor, layout, pg), layout, pg, order_of(tensor))


def owning(local: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`local`, copied if it shares memory with `source` or is a slice that keeps more alive."""
    stored = vars(source).get("_local", source)
    shared = _torch.storage_id(local) == _torch.storage_id(stored)
    return local.clone() if shared or local.untyped_storage().nbytes() > local.nbytes else local


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    tensor = settled(tensor)
    return relaid(tensor, WHOLE, tensor._meta.pg) if isinstance(tensor, ShardedTensor) else tensor


def all_reduce_over(
    local: torch.Tensor, axes: Sequence[str], pg: ProcessGroup, op: str = "sum"
) -> torch.Tensor:
    """It may overwrite `local`."""
    for name in axes:
        local = pg.axis(name).all_reduce_(local, op)
    return local
