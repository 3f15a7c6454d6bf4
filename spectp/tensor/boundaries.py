"""The places where autograd crosses between plain tensors and the layouts of sharded ones.

Between them, gradients take whatever layout the backward ops give, partial sums included. A
boundary brings them back to the layout that belongs to the other side.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import CP, EP
from spectp.tensor.offload import DOWNLOADS
from spectp.tensor.redistribute import convert, owning, resolve_lazy, shard_of
from spectp.tensor.traded_view import note_exposed
from spectp.tensor.wrapper import CLASSES, Composite, Sharded, assemble, layout_of, order_of


def needs_grad(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and _torch.requires_grad(tensor)


def gradient_layout(tensor: torch.Tensor) -> Layout:
    """The layout of `tensor`'s gradient. Each data rank has its own, until ZeRO averages them."""
    return layout_of(tensor).summed.unsharded


def leaf_gradient_layout(leaf: torch.Tensor) -> Layout:
    """`gradient_layout`, except that an expert's gradient stays on the rank that has the expert."""
    return layout_of(leaf).summed.without_zero


def for_own_experts(grad: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """Averages a rank's own gradient of all experts over the expert ranks, if `layout` has any."""
    if not layout.on(EP) or layout_of(grad).on(EP):
        return grad
    with _torch.no_torch_function():
        local = shard_of(grad, layout.unsharded, pg) / pg.mesh.ep
        mean = convert(local, Layout.of(layout.unsharded.splits, [EP]), layout, pg)
        return assemble(mean, layout, pg, order_of(grad))


def _moved(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    local = owning(shard_of(tensor, layout, pg), tensor)
    return assemble(local, layout, pg, order_of(tensor))


class _Redistribute(torch.autograd.Function):
    """Forward: to a new layout. Backward: to the old one."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
        ctx.layout = gradient_layout(tensor)
        ctx.pg = tensor._meta.pg if isinstance(tensor, Sharded) else pg
        return _moved(tensor, layout, pg)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return redistribute(grad, ctx.layout, ctx.pg), None, None


def redistribute(tensor: torch.Tensor, layout: Layout, pg: ProcessGroup) -> torch.Tensor:
    """`tensor` under `layout`: itself if it is so already, else a differentiable copy."""
    if isinstance(tensor, Sharded):
        meta = tensor._meta
        if (meta.layout, meta.pg.mesh, meta.is_lazy) == (layout, pg.mesh, False) and layout.axes:
            return tensor
    elif not layout:
        return tensor
    with _torch.no_torch_function():
        if needs_grad(tensor):
            return _Redistribute.apply(tensor, layout, pg)
        with torch.no_grad():
            return _moved(tensor, layout, pg)


def reduce_partial(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Sharded) and tensor._meta.layout.partial:
        return redistribute(tensor, tensor._meta.layout.summed, tensor._meta.pg)
    return tensor


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return redistribute(tensor, WHOLE, tensor._meta.pg) if isinstance(tensor, Sharded) else tensor


_whole_in_graph = _torch.define_composite("full_tensor(Tensor tensor) -> Tensor", _whole)


@_torch.never_compiled_alone
def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gathers a sharded tensor into a plain one. Every rank that holds a shard must call it.

    Args:
        tensor: A sharded or plain tensor. A plain one is returned as it is.

    Returns:
        The whole value, on every rank. Gradients flow back to the shards.

    Raises:
        RankError: Another rank died, or made a different call.

    Example:
        >>> weight = spectp.full_tensor(model.lm_head.weight)
    """
    if is_dynamo_compiling():
        return _whole_in_graph(tensor)
    if isinstance(tensor, Composite):
        return tensor._whole()
    tensor = _whole(tensor)
    return tensor.as_subclass(torch.Tensor) if isinstance(tensor, CLASSES["SpecTensor"]) else tensor


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Gives access to this rank's own part of a tensor, outside autograd.

    Args:
        tensor: A sharded or plain tensor. A plain one is returned as it is.

    Returns:
        The shard itself, not a copy. A view that no spec can express, such as one row of a tensor
        that is split by rows, is gathered instead, and every rank must then make the call.

    Example:
        >>> held = sum(spectp.local_tensor(p).nbytes for p in model.parameters())
    """
    tensor = resolve_lazy(tensor)
    if isinstance(tensor, Sharded):
        DOWNLOADS.wait(tensor._local)
        note_exposed(tensor)
        return tensor._local
    if isinstance(tensor, Composite):
        return tensor._own()
    return tensor.detach() if isinstance(tensor, CLASSES["SpecTensor"]) else tensor


class PartialGradientHook:
    """A leaf's hook that can sum its gradient over the context ranks itself, later."""

    __torch_unserializable__ = True

    def takes_partial(self, grad: torch.Tensor) -> bool:
        raise NotImplementedError


class _LeafHook:
    """Lays a leaf's gradient out like the leaf, whatever backward made of it."""

    __torch_unserializable__ = True

    def __init__(self, layout: Layout, pg: ProcessGroup) -> None:
        self._layout, self._pg = layout, pg
        self._fitting: object = None  # the Meta of a gradient that needed no change
        self.all_hooks: dict[int, object] = {}  # the leaf's, beginning with this one

    def _may_stay_partial(self, grad: torch.Tensor) -> bool:
        if CP not in layout_of(grad).partial or len(self.all_hooks) != 2:
            return False
        other = list(self.all_hooks.values())[1]
        return isinstance(other, PartialGradientHook) and other.takes_partial(grad)

    @_torch.hidden_from_compiler
    def __call__(self, grad: torch.Tensor | None) -> torch.Tensor | None:
        if isinstance(grad, Sharded) and grad._meta is self._fitting:
            return None
        if grad is None or grad.is_sparse:
            return None
        layout = (
            Layout.of(self._layout.splits, [CP]) if self._may_stay_partial(grad) else self._layout
        )
        laid = redistribute(for_own_experts(grad, layout, self._pg), layout, self._pg)
        if laid is grad and layout is self._layout and isinstance(grad, Sharded):
            self._fitting = None if grad._meta.is_traced else grad._meta
        return None if laid is grad else laid


def hook_leaf(leaf: torch.Tensor, pg: ProcessGroup) -> None:
    """Installs `_LeafHook` before the user's hooks, so that they never see a partial sum."""
    hooks = _torch.gradient_hooks(leaf)
    if not isinstance(next(iter(hooks.values()), None), _LeafHook):
        others = dict(hooks)
        hooks.clear()
        leaf.register_hook(hook := _LeafHook(leaf_gradient_layout(leaf), pg))
        hook.all_hooks = _torch.gradient_hooks(leaf)
        hooks.update(others)


def unhook_leaf(leaf: torch.Tensor) -> bool:
    hooks = _torch.gradient_hooks(leaf)
    if is_hooked := isinstance(next(iter(hooks.values()), None), _LeafHook):
        del hooks[next(iter(hooks))]
    return is_hooked
