"""Creates SpecTensors, and changes the spec or the data of one in place."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import DP, ROW
from spectp.spec.specs import ComputeSpec
from spectp.tensor import boundaries
from spectp.tensor.classes import (
    LazyView,
    ShardedParameter,
    ShardedTensor,
    SpecParameter,
    SpecTensor,
    wrap,
)
from spectp.tensor.meta import TensorSpec, in_order
from spectp.tensor.redistribute import layout_of, meta_for, order_of, owning, shard_of

# Attributes that belong to one tensor object and are not copied to another.
STATE = frozenset(
    "_meta _local _declared _holders _gradient_hook _gatherer _source _chain _viewed _watchers "
    "_made_without_gradients".split()
)


def stored_layout(layout: Layout, pg: ProcessGroup) -> Layout:
    """Drops the splits over one rank, unless ops must still be seen.

    On a grid with q = 1 they split the batch over depth, and ZeRO-3 may have to cast the weight.
    """
    lone_block = pg.mesh.tp > 1 and ROW in layout.axes and pg.mesh.side == 1
    return layout if lone_block or DP in layout.axes else layout.effective


def placement(tensor: torch.Tensor) -> tuple[ProcessGroup | None, Layout, ComputeSpec | None]:
    declared = getattr(tensor, "_declared", SpecTensor._declared)
    if isinstance(tensor, ShardedTensor) and declared[0] is None:
        return tensor._meta.pg, tensor._meta.layout, tensor._meta.compute
    return declared


def group_of_tensors(tensors: Iterable[torch.Tensor]) -> ProcessGroup | None:
    return next((pg for pg, _, _ in map(placement, tensors) if pg is not None), None)


def as_spec_tensor(tensor: torch.Tensor, spec: TensorSpec | None) -> SpecTensor:
    if spec is None:
        return tensor if isinstance(tensor, SpecTensor) else tensor.as_subclass(SpecTensor)
    layout = spec.dist_spec.resolve(tensor.shape, spec.pg.mesh)
    result = boundaries.conform(tensor, stored_layout(layout, spec.pg), spec.pg)
    return _declare(result.view_as(result) if result is tensor else result, spec, layout)


def from_shard(local: torch.Tensor, spec: TensorSpec, shape: Sequence[int]) -> SpecTensor:
    layout = spec.dist_spec.resolve(shape, spec.pg.mesh)
    expected = layout.local_shape(shape, spec.pg.mesh, spec.pg.rank())
    if local.shape != expected:
        raise ShardError(
            f"under {spec.dist_spec}, rank {spec.pg.rank()}'s shard of a tensor of shape "
            f"{tuple(shape)} has shape {expected}, not {tuple(local.shape)}"
        )
    return _declare(
        boundaries.from_shard(local, stored_layout(layout, spec.pg), spec.pg), spec, layout
    )


def _declare(tensor: torch.Tensor, spec: TensorSpec, layout: Layout) -> SpecTensor:
    if isinstance(tensor, ShardedTensor):
        meta = tensor._meta
        if spec.compute_spec is not None:
            local = tensor._local
            tensor._meta = meta_for(local, meta.layout, meta.pg, meta.order, spec.compute_spec)
        return tensor
    replica = tensor.as_subclass(SpecTensor)
    replica._declared = spec.pg, layout, spec.compute_spec
    return replica


def as_parameter(data: torch.Tensor, requires_grad: bool, spec: TensorSpec | None) -> Any:
    plain = not isinstance(data, ShardedTensor)
    parameter = _torch.make_subclass(SpecParameter, data.detach() if plain else torch.empty(0))
    pg, layout, compute = placement(data)
    if spec is not None:
        pg, compute = spec.pg, spec.compute_spec
        layout = spec.dist_spec.resolve(data.shape, pg.mesh)
    if pg is not None:
        _take_value(parameter, data, pg, layout, compute)
    return parameter.requires_grad_(requires_grad)


def duplicate(tensor: SpecTensor) -> Any:
    with torch.no_grad():
        value = boundaries.full_tensor(tensor) if type(tensor) is LazyView else tensor.clone()
    twin = _torch.make_subclass(_replica_class(tensor), torch.empty(0))
    pg, layout, compute = placement(tensor)
    install(twin, boundaries.local_tensor(value), pg, layout, compute, order_of(value))
    return twin.requires_grad_(tensor.requires_grad)


def set_layout(
    tensor: torch.Tensor, pg: ProcessGroup, layout: Layout, compute: ComputeSpec | None
) -> None:
    """Lays `tensor` out anew, in place. A plain parameter becomes a SpecParameter."""
    if not tensor.is_leaf or isinstance(tensor, LazyView):
        raise ShardError(
            "only a leaf tensor's spec can be set in place; use redistribute(), which autograd sees"
        )
    if not stored_layout(layout, pg) and not isinstance(tensor, ShardedTensor):
        tensor.__class__ = _replica_class(tensor)
        tensor._declared = pg, layout, compute  # type: ignore[attr-defined]
        return
    grad = tensor.grad
    _take_value(tensor, tensor, pg, layout, compute)
    if grad is not None:
        tensor.grad = boundaries.conform(grad.detach(), stored_layout(layout, pg), pg)


def _take_value(
    tensor: torch.Tensor,
    value: torch.Tensor,
    pg: ProcessGroup,
    layout: Layout,
    compute: ComputeSpec | None,
) -> None:
    with torch.no_grad(), _torch.no_torch_function():
        local = shard_of(value, stored_layout(layout, pg), pg).detach()
        if layout_of(value) != stored_layout(layout, pg):
            local = owning(local, value)
        install(tensor, local, pg, layout, compute, order_of(value))


def _replica_class(tensor: torch.Tensor) -> type[SpecTensor]:
    return SpecParameter if isinstance(tensor, nn.Parameter) else SpecTensor


def install(
    tensor: Any,
    local: torch.Tensor,
    pg: ProcessGroup | None,
    layout: Layout,
    compute: ComputeSpec | None,
    order: tuple[int, ...] | None = None,
) -> None:
    """Turns `tensor`, whatever it was, into the tensor whose shard is `local`."""
    requires_grad, is_parameter = tensor.requires_grad, isinstance(tensor, nn.Parameter)
    local, state = in_order(local, order), vars(tensor)
    if pg is not None and stored_layout(layout, pg):
        meta = meta_for(local, stored_layout(layout, pg), pg, order, compute)
        contents = wrap(local, meta, ShardedParameter if is_parameter else ShardedTensor)
    else:
        contents = _torch.make_subclass(_replica_class(tensor), local)
    with _torch.no_torch_function():
        _torch.swap_contents(tensor, contents)
        for name in ("_meta", "_local"):
            state.pop(name, None)
        state.update(vars(contents), _declared=(pg, layout, compute))
        if "_gradient_hook" in state:
            state.pop("_gradient_hook").remove()
        tensor.requires_grad_(requires_grad)


def set_requires_grad(tensor: ShardedTensor, requires_grad: bool) -> None:
    """A leaf's gradient is laid out like the leaf, whatever backward made of it."""
    with _torch.no_torch_function():
        torch.Tensor.requires_grad_(tensor, requires_grad)
        tensor._made_without_gradients = False
        if requires_grad and tensor.is_leaf and "_gradient_hook" not in vars(tensor):
            hook = partial(_conform_gradient, boundaries.gradient_layout(tensor), tensor._meta.pg)
            vars(tensor)["_gradient_hook"] = tensor.register_hook(hook)


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


@_torch.hidden_from_compiler
def _conform_gradient(layout: Layout, pg: ProcessGroup, grad: torch.Tensor | None) -> Any:
    return None if grad is None or grad.is_sparse else boundaries.conform(grad, layout, pg)


def set_data(tensor: SpecTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`. The tensor keeps its spec; a dim of a new size is cut evenly."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"a tensor's data has to be a tensor, not {type(value).__name__}")
    pg, layout, compute = placement(tensor)
    if value.shape != tensor.shape:
        layout = _fitted(layout, value.shape) if value.ndim == tensor.ndim else WHOLE
        tensor._declared = pg, layout, compute
    with torch.no_grad(), _torch.no_torch_function():
        if pg is None or not isinstance(tensor, ShardedTensor):
            whole = boundaries.full_tensor(value) if isinstance(value, ShardedTensor) else value
            _torch.set_data(tensor, whole)
        elif value.shape != tensor.shape:
            _take_value(tensor, value, pg, layout, compute)
        else:  # keeps the tensor's place in graphs that already use it
            moved: Any = boundaries.conform(value, stored_layout(layout, pg), pg)
            local = in_order(moved._local, moved._meta.order)
            meta = meta_for(local, stored_layout(layout, pg), pg, moved._meta.order, compute)
            _torch.set_data(tensor, wrap(local, meta))
            tensor._meta, tensor._local = meta, local


def _fitted(layout: Layout, shape: Sequence[int]) -> Layout:
    return Layout.of(
        split
        if split.cut.size == shape[split.dim]
        else split._replace(cut=Cut.even(shape[split.dim], split.cut.parts))
        for split in layout.splits
    )
