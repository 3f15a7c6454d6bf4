"""Reads a torch DeviceMesh as one of our meshes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch.distributed as dist

from spectp.errors import ShardError, expect
from spectp.spec.mesh import CP, DP, DP_REPLICATE, DP_SHARD, TP, Mesh

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

NAMES = DP, DP_REPLICATE, DP_SHARD, CP, TP  # from the outermost dim to the innermost


def names_by_position(device_mesh: "DeviceMesh") -> tuple[str, ...]:
    if device_mesh.ndim > 2:
        raise ShardError(
            "a DeviceMesh without known dim names must have shape (tensor,) or (data, tensor), "
            f"not {tuple(device_mesh.shape)}: give it mesh_dim_names from {NAMES}"
        )
    return (DP, TP)[-device_mesh.ndim :]


def read_device_mesh(device_mesh: "DeviceMesh", names: Sequence[str] | None = None) -> Mesh:
    """The mesh whose axes are `device_mesh`'s dims, by `names` if given and else by their own."""
    expect(device_mesh, dist.DeviceMesh, "expected a torch DeviceMesh")
    names = names or device_mesh.mesh_dim_names or names_by_position(device_mesh)
    if unknown := [name for name in names if name not in NAMES]:
        raise ShardError(
            f"spectp does not know the DeviceMesh dim {unknown[0]!r}. Name the dims from {NAMES}, "
            "or pass a sub-mesh without that dim, such as device_mesh['tp']"
        )
    if DP in names and {DP_REPLICATE, DP_SHARD} & set(names):
        raise ShardError(
            f"the DeviceMesh has dims {tuple(names)}, but 'dp' is the product of 'dp_replicate' "
            "and 'dp_shard': name either it or them"
        )
    grid = device_mesh.mesh.permute([names.index(name) for name in NAMES if name in names])
    ranks = grid.flatten().tolist()
    # torch numbers the ranks of a group in ascending order, and our axes must agree with it.
    if ranks != sorted(ranks):
        raise ShardError(
            f"the DeviceMesh has dims {tuple(names)} and ranks {device_mesh.mesh.tolist()!s:.200}: "
            f"order its dims as in {NAMES}, with ascending ranks"
        )
    if dist.get_rank() not in ranks:
        raise ShardError(
            f"rank {dist.get_rank()} is not in this DeviceMesh: call from_device_mesh only on the "
            f"ranks {ranks!s:.200}"
        )
    sizes = dict.fromkeys(NAMES, 1) | dict(zip(names, device_mesh.mesh.shape, strict=True))
    members = None if len(ranks) == dist.get_world_size() else tuple(ranks)
    data_ranks = sizes[DP] * sizes[DP_REPLICATE] * sizes[DP_SHARD]
    return Mesh(sizes[TP], data_ranks, None, sizes[CP], sizes[DP_REPLICATE], members)
