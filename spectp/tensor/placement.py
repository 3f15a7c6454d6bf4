"""Creates SpecTensors, and changes the spec or the data of one in place."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.mesh import ROW
from spectp.spec.specs import ComputeSpec
from spectp.tensor import bare_shards, boundaries
from spectp.tensor.meta import Meta, TensorSpec, in_order
from spectp.tensor.offload import is_offloaded, offloaded, pinned
from spectp.tensor.redistribute import owning, shard_of
from spectp.tensor.wrapper import CLASSES, Sharded, is_lazy, layout_of, meta_for, order_of, wrap

Placement = tuple[ProcessGroup | None, Layout, ComputeSpec | None]
# The attributes in which a tensor's placement and data are kept.
LAYOUT_ATTRIBUTES = frozenset({"_meta", "_local", "_declared", "_viewed"})
NOWHERE: Placement = (None, WHOLE, None)
Placements = dict[torch.Tensor, tuple[Layout, ComputeSpec | None]]  # of several, on one group


def stored_layout(layout: Layout, pg: ProcessGroup) -> Layout:
    """Drops the splits over one rank, unless ops must still be seen.

    On a grid with q = 1 they split the batch over depth, and a compute dtype casts the weight.
    """
    lone_block = pg.mesh.tp > 1 and ROW in layout.axes and pg.mesh.side == 1
    return layout if lone_block or layout.is_data_parallel else layout.effective


def placement(tensor: torch.Tensor) -> Placement:
    declared = getattr(tensor, "_declared", NOWHERE)
    if isinstance(tensor, Sharded) and declared[0] is None:
        return tensor._meta.pg, tensor._meta.layout, tensor._meta.compute
    return declared


def is_tied_by_memory(tensor: torch.Tensor) -> bool:
    return getattr(tensor, "_is_tied_by_memory", False)


def group_of_tensors(tensors: Iterable[torch.Tensor]) -> ProcessGroup | None:
    return next((pg for pg, _, _ in map(placement, tensors) if pg is not None), None)


def as_spec_tensor(tensor: torch.Tensor, spec: TensorSpec | None) -> Any:
    if spec is None:
        kind = CLASSES["SpecTensor"]
        return tensor if isinstance(tensor, kind) else tensor.as_subclass(kind)
    layout = spec.dist_spec.resolve(tensor.shape, spec.pg.mesh)
    result = boundaries.redistribute(tensor, stored_layout(layout, spec.pg), spec.pg)
    return _declare(result.view_as(result) if result is tensor else result, spec, layout)


def from_shard(local: torch.Tensor, spec: TensorSpec, shape: Sequence[int]) -> Any:
    layout = spec.dist_spec.resolve(shape, spec.pg.mesh)
    expected = layout.local_shape(shape, spec.pg.mesh, spec.pg.rank())
    if local.shape != expected:
        raise ShardError(
            f"under {spec.dist_spec}, rank {spec.pg.rank()}'s shard of a tensor of shape "
            f"{tuple(shape)} has shape {expected}, not {tuple(local.shape)}"
        )
    return _declare(
        bare_shards.from_shard(local, stored_layout(layout, spec.pg), spec.pg), spec, layout
    )


def _declare(tensor: torch.Tensor, spec: TensorSpec, layout: Layout) -> Any:
    if isinstance(tensor, Sharded):
        tensor._meta = tensor._meta.replace(compute=spec.compute_spec or tensor._meta.compute)
        return tensor
    replica = tensor.as_subclass(CLASSES["SpecTensor"])
    replica._declared = spec.pg, layout, spec.compute_spec
    return replica


def as_parameter(data: torch.Tensor, requires_grad: bool, spec: TensorSpec | None) -> Any:
    plain = not isinstance(data, Sharded)
    parameter = _torch.make_subclass(
        CLASSES["SpecParameter"], data.detach() if plain else torch.empty(0)
    )
    pg, layout, compute = placement(data)
    if spec is not None:
        pg, compute = spec.pg, spec.compute_spec
        layout = spec.dist_spec.resolve(data.shape, pg.mesh)
    if pg is not None:
        _take_value(parameter, data, pg, layout, compute)
    return parameter.requires_grad_(requires_grad)


def duplicate(tensor: torch.Tensor) -> Any:
    with torch.no_grad():
        value = boundaries.full_tensor(tensor) if is_lazy(tensor) else tensor.clone()
    clone = _torch.make_subclass(_class_for(tensor), torch.empty(0))
    pg, layout, compute = placement(tensor)
    install(clone, boundaries.local_tensor(value), pg, layout, compute, order_of(value))
    if is_offloaded(value):
        set_data(clone, offloaded(value, value.device))
    return clone.requires_grad_(tensor.requires_grad)


def set_layout(
    tensor: torch.Tensor, pg: ProcessGroup, layout: Layout, compute: ComputeSpec | None
) -> None:
    """Lays `tensor` out anew, in place. A plain parameter becomes a SpecParameter."""
    if not tensor.is_leaf or is_lazy(tensor):
        raise ShardError(
            "only a leaf tensor's spec can be set in place; use redistribute(), which autograd sees"
        )
    if not stored_layout(layout, pg) and not isinstance(tensor, Sharded):
        tensor.__class__ = _class_for(tensor)
        tensor._declared = pg, layout, compute  # type: ignore[attr-defined]
        return
    grad = tensor.grad
    _take_value(tensor, tensor, pg, layout, compute)
    if grad is not None:
        # A whole gradient may be a data rank's own, which only the engine can shard.
        layout = stored_layout(layout if layout_of(grad).is_data_parallel else layout.unsharded, pg)
        tensor.grad = boundaries.redistribute(grad.detach(), layout, pg)


def _take_value(
    tensor: Any, value: Any, pg: ProcessGroup, layout: Layout, compute: ComputeSpec | None
) -> None:
    with torch.no_grad(), _torch.no_torch_function():
        local = shard_of(value, stored_layout(layout, pg), pg).detach()
        if layout_of(value) != stored_layout(layout, pg) and not is_tied_by_memory(tensor):
            local = owning(local, value)
        install(tensor, local, pg, layout, compute, order_of(value))


def _class_for(tensor: torch.Tensor, prefix: str = "Spec") -> Any:
    return CLASSES[prefix + ("Parameter" if isinstance(tensor, nn.Parameter) else "Tensor")]


def _pinned_if_offloaded(tensor: torch.Tensor, local: torch.Tensor, meta: Meta) -> torch.Tensor:
    """`local`, in pinned host memory if `tensor` keeps its shard there."""
    may_offload = meta.is_on_device and meta.layout.is_data_parallel
    return pinned(local) if may_offload and getattr(tensor, "_offloads", False) else local


def install(
    tensor: Any,
    local: torch.Tensor,
    pg: ProcessGroup | None,
    layout: Layout,
    compute: ComputeSpec | None,
    order: tuple[int, ...] | None = None,
) -> None:
    """Turns `tensor`, whatever it was, into the tensor whose shard is `local`."""
    requires_grad, local, state = tensor.requires_grad, in_order(local, order), vars(tensor)
    if pg is not None and stored_layout(layout, pg):
        meta = meta_for(local, stored_layout(layout, pg), pg, order, compute)
        local = _pinned_if_offloaded(tensor, local, meta)
        contents = wrap(local, meta, _class_for(tensor, "Sharded"))
    else:
        contents = _torch.make_subclass(_class_for(tensor), local)
    with _torch.no_torch_function():
        _torch.swap_contents(tensor, contents)
        for name in LAYOUT_ATTRIBUTES:
            state.pop(name, None)
        state.update(vars(contents), _declared=(pg, layout, compute))
        boundaries.unhook_leaf(tensor)
        tensor.requires_grad_(requires_grad)


def can_have_gradient(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def set_data(tensor: Any, value: torch.Tensor) -> None:
    """`tensor.data = value`. The tensor keeps its spec; a dim of a new size is cut evenly."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"a tensor's data has to be a tensor, not {type(value).__name__}")
    pg, layout, compute = placement(tensor)
    if value.shape != tensor.shape:
        layout = _fitted(layout, value.shape) if value.ndim == tensor.ndim else WHOLE
        tensor._declared = pg, layout, compute
    with torch.no_grad(), _torch.no_torch_function():
        if pg is None or not isinstance(tensor, Sharded):
            whole = boundaries.full_tensor(value) if isinstance(value, Sharded) else value
            _torch.set_data(tensor, whole)
        elif value.shape != tensor.shape:
            _take_value(tensor, value, pg, layout, compute)
        else:  # keeps the tensor's place in graphs that already use it
            moved: Any = boundaries.redistribute(value, stored_layout(layout, pg), pg)
            local = in_order(moved._local, moved._meta.order)
            meta = meta_for(local, stored_layout(layout, pg), pg, moved._meta.order, compute)
            meta = meta.replace(device=moved._meta.device)
            local = _pinned_if_offloaded(tensor, local, meta)
            _torch.set_data(tensor, wrap(local, meta))
            tensor._meta, tensor._local = meta, local


def _fitted(layout: Layout, shape: Sequence[int]) -> Layout:
    return Layout.of(
        split
        if split.cut.size == shape[split.dim]
        else split._replace(cut=Cut.even(shape[split.dim], split.cut.parts))
        for split in layout.splits
    )
