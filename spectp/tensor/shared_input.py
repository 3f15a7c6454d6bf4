"""Lets the uses of one input, such as q, k and v, share their collectives.

Before a tensor meets split weights it passes an identity node, Megatron's `f`. The partial
gradients of all its uses add up there, and are reduced once. If the uses must gather the tensor,
they share that copy too. All that is remembered hangs on the tensor or on that node.

Where the transport allows, the node only starts its all-reduce: see `overlap.py`.
"""

import weakref
from collections import OrderedDict
from typing import Any

import torch

from spectp import _torch, devices
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import has_changed, is_host_readable
from spectp.comm.transport import Wait
from spectp.spec.layout import Layout
from spectp.spec.mesh import TP
from spectp.tensor import overlap
from spectp.tensor.boundaries import gradient_layout, hook_leaf, needs_grad, redistribute
from spectp.tensor.meta import in_order
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import Sharded, assemble, is_lazy, layout_of, order_of, stored


class _SumGradients(torch.autograd.Function):
    """Forward: nothing. Backward: the sum of all uses' gradients, in the input's own layout."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, pg: ProcessGroup, waits: Any) -> torch.Tensor:
        ctx.layout, ctx.pg, ctx.copies, ctx.waits = gradient_layout(tensor), pg, [], waits
        # Some kernels are wrong for a gradient that lies otherwise in memory, as torch's batch norm
        # is on the CPU for a batch of one. One process's products keep the input's order too.
        is_permuted = not isinstance(tensor, Sharded) and not tensor.is_contiguous()
        ctx.order = order_of(tensor) if is_permuted else None
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        ctx.copies.clear()  # All uses have run their backward.
        may_start = ctx.waits is not None and ctx.order is None and not torch.is_grad_enabled()
        if (
            may_start
            and layout_of(grad) == Layout.of(ctx.layout.splits, [TP])
            and not is_lazy(grad)
        ):
            total = stored(grad).clone(memory_format=torch.contiguous_format)
            ctx.waits.append(ctx.pg.axis(TP).start_all_reduce(total))
            return assemble(total, ctx.layout, ctx.pg), None, None
        grad = redistribute(grad, ctx.layout, ctx.pg)
        return grad if ctx.order is None else in_order(grad, ctx.order), None, None


_sum_gradients, _NODE = _torch.applier(_SumGradients), _torch.node_class(_SumGradients)


class _Uses:
    """Holds the gathered copies of forward. The input owns it, so they are freed with the input."""

    def __init__(self, tensor: torch.Tensor, pg: ProcessGroup, state: object) -> None:
        waits: list[Wait] | None = None
        if overlap.is_worthwhile(tensor, pg) and not layout_of(tensor).on(TP):
            tensor = overlap.waiting_in_backward(tensor, waits := [])
        self.alias, self.state = _sum_gradients(tensor, pg, waits), state
        self.copies: list[Any] = []
        self.alias.grad_fn.uses = weakref.ref(self)

    def __reduce__(self) -> Any:
        return OrderedDict, ()  # an empty value that even a `weights_only` load accepts


def shared_input(tensor: Any, pg: ProcessGroup) -> torch.Tensor:
    """`tensor` behind its identity node, for use with sharded ones. `__torch_function__` is off."""
    if not needs_grad(tensor) or type(node := tensor.grad_fn) is _NODE:
        return tensor
    data = stored(tensor)
    is_traced = _torch.is_traced(data)
    # A leaf gets a hook instead, because a node that it owned would form a reference cycle.
    if node is None and not is_traced:
        hook_leaf(tensor, pg)
        return tensor
    memory = is_traced or (data.data_ptr(), data.shape, data.stride(), data.dtype)
    state = _torch.version(tensor), node, memory, is_traced or layout_of(tensor)
    uses = vars(tensor).get("_uses")
    if not uses or uses.state != state:
        uses = tensor._uses = _Uses(tensor, pg, state)
    return uses.alias


def shared_shard(tensor: Sharded, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """`shard_of`, done once a pass for all the uses of a shared input, or of its reshapes."""
    with _torch.no_torch_function():
        base = _torch.view_base(tensor)
        node: Any = base.grad_fn
        is_shared = type(node) is _NODE and not is_lazy(tensor)
        if not is_shared or base.numel() != tensor.numel():
            return shard_of(tensor, layout, pg)
    meta = tensor._meta
    key = meta.shape, meta.strides, layout, _torch.version(tensor._local)
    # In backward the node owns the copies, since the input may be alive on some ranks only.
    owner = node if _torch.in_backward() else node.uses()
    if not owner.copies or owner.copies[0] != key or has_changed(tensor._local, owner.copies[2]):
        seen = tensor._local.clone() if is_host_readable(tensor._local) else None
        owner.copies[:] = key, shard_of(tensor, layout, pg), seen, devices.stream_of(tensor._local)
    devices.take_over(owner.copies[1:2], owner.copies[3])
    return owner.copies[1]
