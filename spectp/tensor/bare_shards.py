"""Into and out of code that runs on bare shards, under autograd."""

from typing import Any

import torch

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout
from spectp.tensor.boundaries import needs_grad
from spectp.tensor.meta import Order
from spectp.tensor.redistribute import shard_of
from spectp.tensor.shared_input import shared_input
from spectp.tensor.wrapper import Sharded, assemble, order_of


class _ToShard(torch.autograd.Function):
    """Forward: the bare shard. Backward: the shards' gradients as one tensor."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, layout: Layout, pg: ProcessGroup, shared: frozenset[str]
    ) -> torch.Tensor:
        ctx.layout = Layout.of(layout.splits, shared) if shared else layout
        ctx.pg, ctx.order = pg, order_of(tensor)
        return shard_of(tensor, layout, pg).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return from_shard(grad, ctx.layout, ctx.pg, ctx.order), None, None, None


class _FromShard(torch.autograd.Function):
    """The dual of `_ToShard`."""

    @staticmethod
    def forward(
        ctx: Any, local: torch.Tensor, layout: Layout, pg: ProcessGroup, order: Order | None
    ) -> torch.Tensor:
        ctx.layout, ctx.pg = layout, pg
        return assemble(local.detach(), layout, pg, order)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return to_shard(grad, ctx.layout.summed, ctx.pg, ctx.layout.partial), None, None, None


_to_shard, _from_shard = _torch.applier(_ToShard), _torch.applier(_FromShard)


def to_shard(
    tensor: torch.Tensor, layout: Layout, pg: ProcessGroup, shared: frozenset[str] = frozenset()
) -> torch.Tensor:
    """This rank's shard under `layout`, for code that runs on plain tensors under autograd.

    Along the `shared` axes, ranks do different work with the same shard, so its gradients add up.
    """
    with _torch.no_torch_function():
        if not needs_grad(tensor):
            return shard_of(tensor, layout, pg)
        if not isinstance(tensor, Sharded):
            if not layout and not shared:
                return tensor
            tensor = shared_input(tensor, pg)
        return _to_shard(tensor, layout, pg, shared)


def from_shard(
    local: torch.Tensor, layout: Layout, pg: ProcessGroup, order: Order | None = None
) -> torch.Tensor:
    """The inverse of `to_shard`."""
    if not layout:
        return local
    with _torch.no_torch_function():
        if needs_grad(local):
            return _from_shard(local, layout, pg, order)
        return assemble(local, layout, pg, order)
