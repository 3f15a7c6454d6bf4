"""Into and out of code that runs on bare shards, under autograd."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments, with_tensors, written_tensors
from spectp.tensor.boundaries import needs_grad
from spectp.tensor.meta import Order, in_order
from spectp.tensor.redistribute import shard_of
from spectp.tensor.shared_input import shared_input
from spectp.tensor.wrapper import Sharded, assemble, order_of, stored


class _ToShards(torch.autograd.Function):
    """Forward: the bare shards. Backward: each one's gradients on all ranks as one tensor."""

    @staticmethod
    def forward(ctx: Any, layouts: list[Layout], pg: ProcessGroup, *tensors: Tensor) -> Any:
        ctx.places = [(one, pg, order_of(t)) for t, one in zip(tensors, layouts, strict=True)]
        pairs = zip(tensors, layouts, strict=True)
        return tuple([shard_of(tensor, layout.summed, pg).detach() for tensor, layout in pairs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *[from_shard(g, *at) for g, at in zip(grads, ctx.places, strict=True)]


class _FromShard(torch.autograd.Function):
    """The dual of `_ToShards`."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, layout: Layout, pg: ProcessGroup, order: Order | None
    ) -> Tensor:
        ctx.layout, ctx.pg = layout, pg
        return assemble(local.detach(), layout, pg, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return to_shards([grad], [ctx.layout], ctx.pg)[0], None, None, None


_to_shards, _from_shard = _torch.applier(_ToShards), _torch.applier(_FromShard)


def to_shards(
    tensors: Sequence[Tensor], layouts: Sequence[Layout], pg: ProcessGroup
) -> list[Tensor]:
    """This rank's shards. Along a layout's partial axes, ranks do different work with the same
    shard, so its gradients add up."""
    shards, tracked = list(tensors), []
    with _torch.no_torch_function():
        for index, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True)):
            if not needs_grad(tensor):
                shards[index] = shard_of(tensor, layout.summed, pg)
            elif isinstance(tensor, Sharded) or layout:
                shards[index] = tensor if isinstance(tensor, Sharded) else shared_input(tensor, pg)
                tracked.append(index)
        if tracked:
            found = _to_shards([layouts[i] for i in tracked], pg, *[shards[i] for i in tracked])
            for index, shard in zip(tracked, found, strict=True):
                shards[index] = shard
    return shards


def to_shard(
    tensor: Tensor, layout: Layout, pg: ProcessGroup, shared: Iterable[str] = ()
) -> Tensor:
    return to_shards([tensor], [Layout.of(layout.splits, shared)], pg)[0]


def from_shard(
    local: Tensor, layout: Layout, pg: ProcessGroup, order: Order | None = None
) -> Tensor:
    """The inverse of `to_shard`."""
    if not layout:
        return local
    return (_from_shard if needs_grad(local) else assemble)(local, layout, pg, order)


def call_on_shards(
    op: _torch.Op,
    args: Args,
    kwargs: Kwargs,
    layouts: list[Layout],
    pg: ProcessGroup,
    keeps_order: bool = False,
) -> Any:
    """Calls a kernel below autograd, with its tensors under `layouts`. Its writes reach them."""
    pairs = list(zip(tensor_arguments(args, kwargs), layouts, strict=True))
    shards = [shard_of(tensor, layout, pg) for tensor, layout in pairs]
    if keeps_order:
        shards = [in_order(one, order_of(t)) for one, (t, _) in zip(shards, pairs, strict=True)]
    own_args, own_kwargs = with_tensors(args, kwargs, shards)
    results = op(*own_args, **own_kwargs)
    written = set(map(id, written_tensors(op, args, kwargs)))
    for (tensor, layout), shard in zip(pairs, shards, strict=True):
        if id(tensor) in written and shard is not stored(tensor):
            tensor.copy_(assemble(shard, layout, pg))
    return results
