"""The mesh of ranks, with its tensor, context, expert and data axes."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from spectp import _torch, devices, settings
from spectp.comm.axis import Axis
from spectp.comm.device_mesh import read_device_mesh
from spectp.comm.torch_transport import Channel, TorchTransport
from spectp.comm.watchdog import lags_behind
from spectp.comm.world import World
from spectp.errors import CANNOT_SAVE_HERE, RankError, ShardError
from spectp.spec.mesh import CP, DP, EP, EXPERT_AXES, GRID, TP, Mesh, Role, role_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_WORLD = "world"
GROUPS: dict[str, "ProcessGroup"] = {}  # by `key`


class ProcessGroup:
    """Arranges all ranks as a mesh of data x context x tensor ranks. Every rank must create it.

    Args:
        tp_degree: How many neighbouring ranks split each weight. By default, all that the other
            degrees leave, or 1 if `dp_replicate_degree` or `ep_degree` is given without
            `dp_degree`.
        dp_degree: How many replicas compute batches of their own. By default, all that are left.
        depth: Arranges the tensor ranks as depth x q x q, for 2.5D.
        transport: "auto", or "torch" to do without shared memory.
        timeout: How many seconds to wait for a stalled rank. By default SPECTP_TIMEOUT, or 600.
        cp_degree: How many tensor groups split each sequence.
        dp_replicate_degree: How many copies of the ZeRO state there are (hybrid sharding). It
            divides `dp_degree`, and adds no ranks.
        ep_degree: How many of the data x context ranks share one set of a model's experts. It
            divides their number in one copy of the ZeRO state, and adds no ranks.

    Raises:
        ShardError: The degrees do not fit the number of ranks.

    Example:
        >>> pg = spectp.ProcessGroup(tp_degree=2, cp_degree=2)  # on 8 ranks, dp_degree is 2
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
        dp_replicate_degree: int = 1,
        ep_degree: int = 1,
    ) -> None:
        _check_transport(transport)
        timeout = settings.timeout_seconds(timeout)
        with _torch.no_dispatch_modes():
            size = World.current().size
        mesh = _mesh(size, tp_degree, dp_degree, depth, cp_degree, dp_replicate_degree, ep_degree)
        self._start(mesh, transport, timeout)

    def _start(self, mesh: Mesh, transport: str, timeout: float) -> None:
        self.mesh, self._transport, self._timeout = mesh, transport, timeout
        self._axes: dict[str, Axis] = {}
        with _torch.no_dispatch_modes():  # connecting needs real tensors, even in a lazy context
            world = World.current(mesh.members)
            self._world: World | None = world
            self._rank = world.rank
            for name in (_WORLD, TP, DP, CP, mesh.replica_axis, *(GRID if mesh.depth else ())):
                self.axis(name)
            for name in (*mesh.data_axes, *((EP, *EXPERT_AXES) if mesh.ep > 1 else ())):
                self.axis(name), self.axis(name, Channel.AGREED)
        GROUPS[self.key] = self

    @classmethod
    def on_mesh(
        cls, mesh: Mesh, transport: str = "auto", timeout: float | None = None
    ) -> "ProcessGroup":
        """Makes the group of a Mesh.

        :meta private:
        """
        _check_transport(transport)
        group = cls.__new__(cls)
        group._start(mesh, transport, settings.timeout_seconds(timeout))
        return group

    @property
    def key(self) -> str:
        """The group's name in compiled graphs. It is the same on all its ranks, in every run.

        :meta private:
        """
        return f"{self.mesh} {self._transport} {self._timeout:g}s"

    @classmethod
    def simulated(cls, mesh: Mesh, rank: int = 0) -> "ProcessGroup":
        """One rank of a group that does not exist. On meta tensors, it counts traffic.

        :meta private:
        """
        group = cls.__new__(cls)
        group._transport, group._timeout, group._world = "auto", 0.0, None
        group._rank, group.mesh, group._axes = rank, mesh, {}
        return group

    @classmethod
    def from_device_mesh(cls, device_mesh: "DeviceMesh", transport: str = "auto") -> "ProcessGroup":
        """Makes the group that a torch DeviceMesh describes. Every rank in it must call this.

        Args:
            device_mesh: Its dims are named from "dp" (or "dp_replicate" and "dp_shard"), "cp" and
                "tp", in that order. Without names its shape is (tensor,) or (data, tensor). It
                may hold only some ranks; `rank()` and `world_size()` then count those.
            transport: As for `ProcessGroup`.

        Returns:
            The group of the mesh's ranks.

        Raises:
            ShardError: A dim has another name, or the dims or ranks are in another order.

        Example:
            >>> mesh = init_device_mesh("cuda", (2, 4), mesh_dim_names=("dp", "tp"))
            >>> pg = spectp.ProcessGroup.from_device_mesh(mesh)
        """
        return cls.on_mesh(read_device_mesh(device_mesh), transport)

    def with_depth(self, depth: int) -> "ProcessGroup":
        """The same ranks, arranged for 2.5D.

        :meta private:
        """
        mesh = replace(self.mesh, depth=depth)
        if self._world is None:
            return self.simulated(mesh, self._rank)
        return self.on_mesh(mesh, self._transport, self._timeout)

    def axis(self, name: str, channel: Channel | None = None) -> Axis:
        """The collectives along one axis, on the main channel unless another is given.

        :meta private:
        """
        key = name if channel in (None, Channel.MAIN) else f"{name}, {channel}"
        if key not in self._axes:
            self._axes[key] = self._connect(name, channel or Channel.MAIN)
        return self._axes[key]

    def _connect(self, name: str, channel: Channel) -> Axis:
        mesh = self.mesh
        lines = [tuple(range(mesh.size))] if name == _WORLD else mesh.lines(name)
        if self._world is None:
            return Axis(name, next(line for line in lines if self._rank in line), self._rank)
        may_diverge = role_of(name) is Role.DATA and mesh.dp > 1
        return self._world.axis(name, lines, self._transport, self._timeout, channel, may_diverge)

    @property
    def everyone(self) -> Axis:
        """The collectives over all ranks.

        :meta private:
        """
        return self.axis(_WORLD)

    @property
    def replica(self) -> Axis:
        """The tensor and context ranks that compute one batch together, as one process would.

        :meta private:
        """
        return self.axis(self.mesh.replica_axis)

    def device_groups(self) -> dict[str, str]:
        """torch's name for each connected axis along which devices talk to each other directly.

        :meta private:
        """
        is_direct = self._world is not None and self.mesh.size > 1 and self._world.backend != "gloo"
        axes = self._axes.items() if is_direct else ()
        return {name: axis.group.group_name for name, axis in axes if axis.group is not None}

    def connect_devices(self) -> None:
        """A collective. Makes NCCL's communicators for the axes that a step uses.

        :meta private:
        """
        probe = torch.empty(0, device=devices.own())
        for name in self.device_groups():
            link = self._axes[name].transport(probe)
            if name != _WORLD and isinstance(link, TorchTransport):
                link.order.run(name, link.connect_devices)

    def side_axis(self, channel: Channel) -> Axis:
        """All ranks, for the messages of a second thread or of a signal handler.

        :meta private:
        """
        if self._world is None or self.mesh.size == 1:
            return self.everyone
        return self._world.side_axis(_WORLD, self._timeout, channel)

    def refuse_waiting_devices(self) -> None:
        """In a signal handler: raises on all ranks if a device waits for interrupted code.

        :meta private:
        """
        if self._world is None or not self.device_groups():
            return
        watchdog, axis = self._world.watchdog, self.side_axis(Channel.INTERRUPT)
        found = axis.exchange_json("an interruption", dict(watchdog.awaited))
        is_behind = any(lags_behind(one, watchdog.entered) for one in found)
        if axis.union("an interruption", [is_behind])[0]:
            raise RankError(CANNOT_SAVE_HERE)

    def rank(self) -> int:
        """Returns this rank's number in the group, counted from 0."""
        return self._rank

    def coordinate(self, axis: str) -> int:
        """This rank's place along `axis`. Unlike `axis()`, this never has to connect.

        :meta private:
        """
        return self.mesh.coordinate(axis, self._rank)

    def world_size(self) -> int:
        """Returns the number of ranks in the group."""
        return self.mesh.size

    def tp_local_rank(self) -> int:
        """Returns this rank's position along the tensor axis, counted from 0."""
        return self.axis(TP).rank

    def tp_world_size(self) -> int:
        """Returns the number of ranks along the tensor axis."""
        return self.mesh.tp

    def tp_process_group(self) -> dist.ProcessGroup | None:
        """Returns torch's group for this rank's tensor axis, or None without torch.distributed."""
        return self._torch_group(TP)

    def cp_local_rank(self) -> int:
        """Returns this rank's position along the context axis, counted from 0."""
        return self.axis(CP).rank

    def cp_world_size(self) -> int:
        """Returns the number of ranks along the context axis."""
        return self.mesh.cp

    def cp_process_group(self) -> dist.ProcessGroup | None:
        """Returns torch's group for this rank's context axis, or None without torch.distributed."""
        return self._torch_group(CP)

    def dp_local_rank(self) -> int:
        """Returns this rank's position along the data axis, counted from 0."""
        return self.axis(DP).rank

    def dp_world_size(self) -> int:
        """Returns the number of ranks along the data axis."""
        return self.mesh.dp

    def dp_process_group(self) -> dist.ProcessGroup | None:
        """Returns torch's group for this rank's data axis, or None without torch.distributed."""
        return self._torch_group(DP)

    def ep_local_rank(self) -> int:
        """Returns this rank's position along the expert axis, counted from 0."""
        return self.coordinate(EP)

    def ep_world_size(self) -> int:
        """Returns the number of ranks along the expert axis."""
        return self.mesh.ep

    def ep_process_group(self) -> dist.ProcessGroup | None:
        """Returns torch's group for this rank's expert axis, or None without torch.distributed."""
        return self._torch_group(EP)

    def transport(self, axis: str = TP) -> str:
        """Tells how CPU tensors travel along an axis.

        Args:
            axis: "tp", "cp" or "dp".

        Returns:
            "shared memory", "torch" for torch.distributed, or "none" if the axis has one rank.
        """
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
        return ProcessGroup.on_mesh, (self.mesh, self._transport, self._timeout or None)

    def __repr__(self) -> str:
        mesh = self.mesh
        shown = f"tp_degree={mesh.tp}, dp_degree={mesh.dp}"
        shown += f", depth={mesh.depth}" * bool(mesh.depth)
        shown += f", cp_degree={mesh.cp}" * (mesh.cp > 1)
        shown += f", dp_replicate_degree={mesh.dp_replicate}" * (mesh.dp_replicate > 1)
        shown += f", ep_degree={mesh.ep}" * (mesh.ep > 1)
        return f"ProcessGroup({shown})" + (f" on ranks {mesh.members}" if mesh.members else "")


def _check_transport(transport: str) -> None:
    if transport not in ("auto", "torch"):
        raise ShardError(f"transport must be 'auto' or 'torch', not {transport!r}")


def _mesh(
    size: int, tp: int | None, dp: int | None, depth: int | None, cp: int, copies: int, ep: int
) -> Mesh:
    tp = 1 if tp is None and dp is None and (copies, ep) != (1, 1) else tp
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
    return Mesh(tp, size // (tp * cp), depth, cp, copies, ep=ep)
