"""Conversion to and from PyTorch's DTensor, without copies where both cut a dim alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from spectp.comm.device_mesh import NAMES, names_by_position, read_device_mesh
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, expect
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import DP, DP_SHARD
from spectp.spec.specs import spec_of
from spectp.tensor.bare_shards import to_shard
from spectp.tensor.classes import SpecTensor
from spectp.tensor.meta import TensorSpec, dense_strides
from spectp.tensor.placement import placement

if TYPE_CHECKING:  # Importing DTensor takes a second.
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

_meshes: dict[tuple[ProcessGroup, str], DeviceMesh] = {}


def _chunked(size: int, parts: int) -> Cut:
    """DTensor's split: full chunks first, then what is left."""
    step = -(-size // parts)
    return Cut.from_segments([[max(0, min(step, size - rank * step)) for rank in range(parts)]])


def _read(device_mesh: DeviceMesh) -> tuple[ProcessGroup, list[str]]:
    """The group, and its axis for each dim. Dims with unknown names are read by position."""
    names = device_mesh.mesh_dim_names
    names = names if names and set(names) <= set(NAMES) else names_by_position(device_mesh)
    pg = ProcessGroup.on_mesh(read_device_mesh(device_mesh, names))
    return pg, [DP if name == DP_SHARD and pg.mesh.dp_replicate == 1 else name for name in names]


def to_dtensor(tensor: torch.Tensor, device_mesh: DeviceMesh | None = None) -> DTensor:
    """Converts a tensor to a DTensor with the same value and split dims. It is differentiable.

    Args:
        tensor: A sharded or plain tensor. Uneven shards are split again, in DTensor's way.
        device_mesh: It is read as by `ProcessGroup.from_device_mesh`. By default one is made.

    Returns:
        The DTensor.

    Raises:
        ShardError: The tensor has segments or is on a 2.5D grid, which DTensor cannot express.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh

    own, layout, _ = placement(tensor)
    if not dist.is_initialized() and device_mesh is None:
        raise ShardError("a DTensor needs torch.distributed: start the script with torchrun")
    pg = own or (ProcessGroup() if device_mesh is None else _read(device_mesh)[0])
    if device_mesh is None:
        if pg.mesh.cp > 1 or pg.mesh.members:
            raise ShardError(f"spectp makes no DeviceMesh for {pg}: pass one as device_mesh=")
        key = pg, tensor.device.type
        if key not in _meshes:
            _meshes[key] = init_device_mesh(key[1], (pg.mesh.dp, pg.mesh.tp)[pg.mesh.dp == 1 :])
        device_mesh = _meshes[key]
    described, axes = _read(device_mesh)
    if not described.mesh.has_replicas_like(pg.mesh):
        raise ShardError(f"the DeviceMesh describes {described}, but the tensor is on {pg}")
    segmented = any(cut.repeat * len(cut.segments) > 1 for _, _, cut in layout.splits)
    if segmented or layout.effective.axes - {*axes} or len(layout.dims) < len(layout.splits):
        raise ShardError(
            f"DTensor cannot express {spec_of(layout, tensor.ndim, pg.mesh)}: redistribute "
            "the tensor to one plain split a mesh axis first"
        )
    layout = Layout.of(s._replace(cut=_chunked(s.cut.size, s.cut.parts)) for s in layout.splits)
    placements = [Shard(split.dim) if split else Replicate() for split in map(layout.on, axes)]
    local = to_shard(tensor, layout.effective, pg)
    return DTensor.from_local(
        local.contiguous(),
        device_mesh,
        placements,
        shape=tensor.shape,
        stride=dense_strides(tensor.shape),
    )


def from_dtensor(dtensor: DTensor, pg: ProcessGroup | None = None) -> SpecTensor:
    """Converts a DTensor to a SpecTensor with the same shards. It is differentiable.

    Args:
        dtensor: The DTensor. If it is a partial sum, it is reduced first.
        pg: The result's group. By default the one that the DTensor's mesh describes.

    Returns:
        The SpecTensor.

    Raises:
        ShardError: The DTensor splits one dim twice, or its mesh does not fit `pg`.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    expect(dtensor, DTensor, "expected a DTensor")
    own, axes = _read(dtensor.device_mesh)
    if pg is not None and not pg.mesh.has_replicas_like(own.mesh):
        raise ShardError(f"the DTensor's mesh is {own}, not {pg}")
    pg, placements = pg or own, [Replicate() if p.is_partial() else p for p in dtensor.placements]
    layout = Layout.of(
        Split(axis, one.dim, _chunked(dtensor.shape[one.dim], pg.mesh.degree(axis)))
        for axis, one in zip(axes, placements, strict=True)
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
