"""The places where autograd crosses between plain tensors, sharded tensors and bare shards.

Between them, gradients take whatever layout the backward ops give, partial sums included. A
boundary brings them back to the layout that belongs to the other side.
"""

import weakref
from typing import Any, NamedTuple

import torch

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import DP
from spectp.tensor.aliases import identity
from spectp.tensor.classes import LazyView, ShardedTensor, SpecTensor
from spectp.tensor.meta import Order
from spectp.tensor.redistribute import (
    assemble,
    layout_of,
    order_of,
    owning,
    settled,
    shard_of,
)


def needs_grad(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def gradient_layout(tensor: torch.Tensor) -> Layout:
    """Data ranks each have a gradient of their own, until `spectp.zero` averages them."""
    return layout_of(tensor).summed.without(DP)


def _moved(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    local = owning(shard_of(tensor, layout, pg), tensor)
    return assemble(local, layout, pg, order_of(tensor))


class _Conform(torch.autograd.Function):
    """Forward: to a new layout. Backward: to the old one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
        ctx.layout = gradient_layout(tensor)
        ctx.pg = tensor._meta.pg if isinstance(tensor, ShardedTensor) else pg
        return _moved(tensor, layout, pg)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return conform(grad, ctx.layout, ctx.pg), None, None


def conform(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """`tensor` under `layout`: itself if it is so already, else a differentiable copy."""
    if not isinstance(tensor, ShardedTensor):
        if not layout:
            return tensor
    elif (
        type(tensor) is not LazyView
        and tensor._meta.layout == layout
        and tensor._meta.pg.mesh == pg.mesh
    ):
        return tensor
    with _torch.no_torch_function():
        if needs_grad(tensor):
            return _Conform.apply(tensor, layout, pg)
        with torch.no_grad():
            return _moved(tensor, layout, pg)


def summed(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, ShardedTensor) and tensor._meta.layout.partial:
        return conform(tensor, tensor._meta.layout.summed, tensor._meta.pg)
    return tensor


@_torch.hidden_from_compiler
def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The whole value as a plain tensor. A collective, and differentiable."""
    if isinstance(tensor, ShardedTensor):
        return conform(tensor, WHOLE, tensor._meta.pg)
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, SpecTensor) else tensor


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's own storage, outside autograd. A plain tensor is returned as it is."""
    tensor = settled(tensor)
    if isinstance(tensor, ShardedTensor):
        return tensor._local
    return tensor.detach() if isinstance(tensor, SpecTensor) else tensor


class _ToShard(torch.autograd.Function):
    """Forward: the bare shard. Backward: the shards' gradients as one tensor."""

    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, layout: Layout, pg: ProcessGroup, shared: frozenset[str]
    ) -> torch.Tensor:
        ctx.layout, ctx.pg, ctx.order = Layout(layout.splits, shared), pg, order_of(tensor)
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


def to_shard(
    tensor: torch.Tensor, layout: Layout, pg: ProcessGroup, shared: frozenset[str] = frozenset()
) -> torch.Tensor:
    """This rank's shard under `layout`, for code that runs on plain tensors under autograd.

    Along the `shared` axes, ranks do different work with the same shard, so its gradients add up.
    """
    with _torch.no_torch_function():
        if not needs_grad(tensor):
            return shard_of(tensor, layout, pg)
        if not isinstance(tensor, ShardedTensor):
            if not layout and not shared:
                return tensor
            tensor = enter(tensor, pg)
        return _ToShard.apply(tensor, layout, pg, shared)


def from_shard(
    local: torch.Tensor, layout: Layout, pg: ProcessGroup, order: Order | None = None
) -> torch.Tensor:
    """The inverse of `to_shard`."""
    if not layout:
        return local
    with _torch.no_torch_function():
        if needs_grad(local):
            return _FromShard.apply(local, layout, pg, order)
        return assemble(local, layout, pg, order)


class _Enter(torch.autograd.Function):
    """Forward: nothing. Backward: the sum of all uses' gradients, in the input's own layout."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, pg: ProcessGroup) -> torch.Tensor:
        ctx.layout, ctx.pg, ctx.key = gradient_layout(tensor), pg, id(tensor)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        if (entry := _entered.get(ctx.key)) and entry.node is ctx:
            _entered.pop(ctx.key, None)
        return conform(grad, ctx.layout, ctx.pg), None


class _Entry(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    state: tuple[object, ...]
    alias: torch.Tensor
    node: Any
    is_leaf: bool


# By id. A dead tensor's id may belong to another by now, and on one rank only, so whoever drops an
# entry first checks that it is the one meant: ranks with different graphs would not meet.
_entered: dict[int, _Entry] = {}
_last_leaf = [0]


def enter(tensor: torch.Tensor, pg: ProcessGroup) -> torch.Tensor:
    """`tensor`, about to meet sharded ones. Call it with `__torch_function__` off.

    Every use of one tensor gets the same node, so q, k and v share one all-reduce in backward.
    """
    if not needs_grad(tensor) or isinstance(tensor.grad_fn, _Enter._backward_cls):
        return tensor
    key = id(tensor)
    if isinstance(tensor, ShardedTensor):
        memory: object = None if isinstance(tensor, LazyView) else identity(tensor._local)
    else:
        memory = tensor.data_ptr()
    state = (_torch.version(tensor), tensor.grad_fn, memory)
    entry = _entered.get(key)
    if entry is not None and entry.tensor() is tensor and entry.state == state:
        return entry.alias
    alias: torch.Tensor = _Enter.apply(tensor, pg)
    if tensor.is_leaf:  # the node keeps a leaf alive, so only the latest is remembered
        if (previous := _entered.get(_last_leaf[0])) and previous.is_leaf:
            _entered.pop(_last_leaf[0], None)
        _last_leaf[0] = key
    reference = weakref.ref(tensor, lambda _: _entered.pop(key, None))
    _entered[key] = _Entry(reference, state, alias, alias.grad_fn, tensor.is_leaf)
    return alias
