"""The mesh of ranks, with its tensor, context and data axes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist

from spectp import _torch, settings
from spectp.comm.axis import Axis
from spectp.comm.torch_transport import Channel
from spectp.comm.world import World
from spectp.errors import ShardError
from spectp.spec.mesh import CP, DP, GRID, TP, Mesh

_WORLD = "world"
GROUPS: dict[str, "ProcessGroup"] = {}  # by `key`


class ProcessGroup:
    """All ranks, as `dp_degree` replicas of `cp_degree` groups of `tp_degree` tensor ranks.

    Tensor ranks split the weights, and context ranks the sequence. By default the tensor axis takes
    all ranks that are left. `depth` arranges it as depth x q x q, for 2.5D. `transport="torch"`
    turns shared memory off. `timeout` is how many seconds to wait for a stalled rank (default:
    SPECTP_TIMEOUT, or 600). Every rank must create the group.
    """

    def __init__(
        self,
        tp_degree: int | None = None,
        dp_degree: int | None = None,
        depth: int | None = None,
        transport: str = "auto",
        *,
        timeout: float | None = None,
        cp_degree: int = 1,
    ) -> None:
        if transport not in ("auto", "torch"):
            raise ShardError(f"transport must be 'auto' or 'torch', not {transport!r}")
        self._transport, self._timeout = transport, settings.timeout_seconds(timeout)
        self._axes: dict[str, Axis] = {}
        with _torch.no_dispatch_modes():  # connecting needs real tensors, even in a lazy context
            world = World.current()
            self._world: World | None = world
            self._rank = world.rank
            self.mesh = _mesh(world.size, tp_degree, dp_degree, depth, cp_degree)
            for name in (_WORLD, TP, DP, CP, self.mesh.replica_axis, *(GRID if depth else ())):
                self.axis(name)
            self.agreed_axis(DP)
        GROUPS[self.key] = self

    @property
    def key(self) -> str:
        """The group's name in compiled graphs. It is the same in every process and every run."""
        mesh = self.mesh
        return (
            f"{mesh.tp}x{mesh.cp}x{mesh.dp} depth={mesh.depth} {self._transport} {self._timeout:g}s"
        )

    @classmethod
    def simulated(cls, mesh: Mesh, rank: int = 0) -> "ProcessGroup":
        """One rank of a group that does not exist. On meta tensors, it counts traffic."""
        group = cls.__new__(cls)
        group._transport, group._timeout, group._world = "auto", 0.0, None
        group._rank, group.mesh, group._axes = rank, mesh, {}
        return group

    @classmethod
    def from_device_mesh(cls, device_mesh: Any, transport: str = "auto") -> "ProcessGroup":
        """The group for a DeviceMesh of shape (tensor,) or (data, tensor), ranks in order."""
        ranks = device_mesh.mesh
        if ranks.ndim > 2 or ranks.flatten().tolist() != list(range(dist.get_world_size())):
            raise ShardError(
                "the DeviceMesh must hold every rank, in order, with shape (tensor,) or "
                f"(data, tensor); this one is {ranks.tolist()}"
            )
        return cls(tp_degree=ranks.shape[-1], transport=transport)

    def with_depth(self, depth: int) -> "ProcessGroup":
        """The same ranks, arranged for 2.5D."""
        if self._world is None:
            return self.simulated(replace(self.mesh, depth=depth), self._rank)
        options: Any = {"timeout": self._timeout, "cp_degree": self.mesh.cp}
        return ProcessGroup(self.mesh.tp, None, depth, self._transport, **options)

    def axis(self, name: str) -> Axis:
        if name not in self._axes:
            self._axes[name] = self._connect(name, Channel.MAIN)
        return self._axes[name]

    def agreed_axis(self, name: str) -> Axis:
        """For collectives whose order and sizes the ranks have settled, and so do not compare."""
        if (key := f"{name}, agreed") not in self._axes:
            self._axes[key] = self._connect(name, Channel.AGREED)
        return self._axes[key]

    def _connect(self, name: str, channel: Channel) -> Axis:
        everyone = tuple(range(self.mesh.size))

        def line(rank: int) -> tuple[int, ...]:
            return everyone if name == _WORLD else self.mesh.peers(name, rank)

        if self._world is None:
            return Axis(name, line(self._rank), self._rank)
        transport = "torch" if channel is Channel.BACKGROUND else self._transport
        lines = sorted({line(rank) for rank in everyone})
        return self._world.axis(name, lines, transport, self._timeout, channel)

    @property
    def everyone(self) -> Axis:
        return self.axis(_WORLD)

    @property
    def replica(self) -> Axis:
        """The tensor and context ranks that compute one batch together, as one process would."""
        return self.axis(self.mesh.replica_axis)

    def device_groups(self) -> dict[str, str]:
        """torch's name for each connected axis along which devices talk to each other directly."""
        is_direct = self._world is not None and self.mesh.size > 1 and self._world.backend != "gloo"
        axes = self._axes.items() if is_direct else ()
        return {name: axis.group.group_name for name, axis in axes if axis.group is not None}

    def background(self) -> Axis:
        """All ranks again, for a second thread to talk over while the first goes on."""
        return self._connect(_WORLD, Channel.BACKGROUND)

    def spare(self) -> Axis:
        """All ranks again, for when they were interrupted, each in a different place."""
        is_alone = self._world is None or self.mesh.size == 1
        return self.everyone if is_alone else self._world.spare_axis(_WORLD, self._timeout)  # type: ignore[union-attr]

    def rank(self) -> int:
        return self._rank

    def coordinate(self, axis: str) -> int:
        """This rank's place along `axis`. Unlike `axis()`, this never has to connect."""
        return self.mesh.coordinate(axis, self._rank)

    def world_size(self) -> int:
        return self.mesh.size

    def tp_local_rank(self) -> int:
        return self.axis(TP).rank

    def tp_world_size(self) -> int:
        return self.mesh.tp

    def tp_process_group(self) -> dist.ProcessGroup | None:
        return self._torch_group(TP)

    def cp_local_rank(self) -> int:
        return self.axis(CP).rank

    def cp_world_size(self) -> int:
        return self.mesh.cp

    def cp_process_group(self) -> dist.ProcessGroup | None:
        return self._torch_group(CP)

    def dp_local_rank(self) -> int:
        return self.axis(DP).rank

    def dp_world_size(self) -> int:
        return self.mesh.dp

    def dp_process_group(self) -> dist.ProcessGroup | None:
        return self._torch_group(DP)

    def transport(self, axis: str = TP) -> str:
        """How CPU tensors travel along `axis`: "shared memory", "torch", or "none" on one rank."""
        along = self.axis(axis)
        return "none" if along.size == 1 else along.transport().name

    def _torch_group(self, name: str) -> dist.ProcessGroup | None:
        return self.axis(name).group or (self._world.lone_group() if self._world else None)

    def _identity(self) -> tuple[object, ...]:
        return self._world, self._rank, self.mesh, self._transport, self._timeout

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessGroup) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self._rank, self.mesh.tp))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ProcessGroup":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        make = partial(ProcessGroup, cp_degree=self.mesh.cp)
        return make, (self.mesh.tp, self.mesh.dp, self.mesh.depth, self._transport)

    def __repr__(self) -> str:
        depth = f", depth={self.mesh.depth}" if self.mesh.depth else ""
        context = f", cp_degree={self.mesh.cp}" if self.mesh.cp > 1 else ""
        return f"ProcessGroup(tp_degree={self.mesh.tp}, dp_degree={self.mesh.dp}{depth}{context})"


def _mesh(size: int, tp: int | None, dp: int | None, depth: int | None, cp: int) -> Mesh:
    given = Mesh(1 if tp is None else tp, 1 if dp is None else dp, cp=cp)
    if size % given.size or (tp and dp and given.size != size):
        names = (("tp_degree", tp), ("cp_degree", cp > 1 and cp), ("dp_degree", dp))
        asked = " x ".join(f"{name}={degree}" for name, degree in names if degree)
        divisors = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
        raise ShardError(
            f"{asked} does not divide the world of {size} rank(s) exactly. Choose degrees from "
            f"{divisors} whose product is {size}, or start more ranks with "
            "torchrun --nproc-per-node"
        )
    tp = tp or size // given.size
    return Mesh(tp, size // (tp * cp), depth, cp)
