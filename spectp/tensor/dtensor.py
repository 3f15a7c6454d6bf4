"""Conversion to and from PyTorch's DTensor, without copies where both cut a dim alike."""

from typing import Any

import torch
import torch.distributed as dist

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, expect
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import DP, TP
from spectp.spec.specs import spec_of
from spectp.tensor.bare_shards import to_shard
from spectp.tensor.classes import SpecTensor
from spectp.tensor.meta import TensorSpec, dense_strides
from spectp.tensor.placement import placement

_meshes: dict[tuple[ProcessGroup, str], Any] = {}


def _chunked(size: int, parts: int) -> Cut:
    """DTensor's split: full chunks first, then what is left."""
    step = -(-size // parts)
    return Cut.from_segments([[max(0, min(step, size - rank * step)) for rank in range(parts)]])


def _axes(device_mesh: Any) -> tuple[str, ...]:
    return (DP, TP)[-device_mesh.ndim :]


def to_dtensor(tensor: torch.Tensor, device_mesh: Any = None) -> Any:
    """The DTensor with the same value and split dims. Differentiable.

    `device_mesh` has shape (tensor,) or (data, tensor); by default one is made. Uneven sizes are
    recut the way DTensor has them. Segmented dims and grids have no DTensor form, and raise.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    own, layout, _ = placement(tensor)
    if not dist.is_initialized() and device_mesh is None:
        raise ShardError("a DTensor needs torch.distributed: start the script with torchrun")
    pg = own or (
        ProcessGroup() if device_mesh is None else ProcessGroup.from_device_mesh(device_mesh)
    )
    if pg.mesh.cp > 1:
        raise ShardError(f"{pg} has a context axis, for which spectp makes no DeviceMesh")
    if device_mesh is None:
        key = pg, tensor.device.type
        if key not in _meshes:
            _meshes[key] = init_device_mesh(key[1], (pg.mesh.dp, pg.mesh.tp)[pg.mesh.dp == 1 :])
        device_mesh = _meshes[key]
    if ProcessGroup.from_device_mesh(device_mesh).mesh.tp != pg.mesh.tp:
        raise ShardError(
            f"the DeviceMesh has shape {tuple(device_mesh.shape)}, but the tensor is on {pg}"
        )
    segmented = any(cut.repeat * len(cut.segments) > 1 for _, _, cut in layout.splits)
    if segmented or layout.axes - {DP, TP} or len(layout.dims) < len(layout.splits):
        raise ShardError(
            f"DTensor cannot express {spec_of(layout, tensor.ndim, pg.mesh)}: redistribute "
            "the tensor to one plain split a mesh axis first"
        )
    layout = Layout.of(s._replace(cut=_chunked(s.cut.size, s.cut.parts)) for s in layout.splits)
    placements = [
        Shard(split.dim) if split else Replicate() for split in map(layout.on, _axes(device_mesh))
    ]
    local = to_shard(tensor, layout.effective, pg)
    return DTensor.from_local(
        local.contiguous(),
        device_mesh,
        placements,
        shape=tensor.shape,
        stride=dense_strides(tensor.shape),
    )


def from_dtensor(dtensor: Any, pg: ProcessGroup | None = None) -> SpecTensor:
    """The SpecTensor with the same value and shards. Partial values are reduced. Differentiable."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    expect(dtensor, DTensor, "expected a DTensor")
    own = ProcessGroup.from_device_mesh(dtensor.device_mesh)
    if pg is not None and pg.mesh.tp != own.mesh.tp:
        raise ShardError(f"the DTensor's mesh is {own}, not {pg}")
    pg, placements = pg or own, [Replicate() if p.is_partial() else p for p in dtensor.placements]
    layout = Layout.of(
        Split(axis, one.dim, _chunked(dtensor.shape[one.dim], pg.mesh.span(axis)[1]))
        for axis, one in zip(_axes(dtensor.device_mesh), placements, strict=True)
        if type(one) is Shard
    )
    if len(layout.dims) < len(layout.splits) or any(
        type(p) not in (Shard, Replicate) for p in placements
    ):
        raise ShardError(
            f"spectp cannot take {dtensor.placements}: redistribute it to Shards of distinct dims"
        )
    spec = TensorSpec(pg, spec_of(layout, dtensor.ndim, pg.mesh))
    return SpecTensor.from_local(
        dtensor.redistribute(placements=placements).to_local(), spec, dtensor.shape
    )
