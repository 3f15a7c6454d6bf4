"""This process's connections to the other ranks, made once and shared by all ProcessGroups."""

import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from spectp import devices
from spectp.comm.axis import Axis
from spectp.comm.cores import share_cores, usable_cores
from spectp.comm.launch import backend_for, start_distributed
from spectp.comm.shared_memory import SharedMemory
from spectp.comm.staging import Staged
from spectp.comm.torch_transport import Channel, TorchTransport
from spectp.comm.transport import Transport
from spectp.comm.watchdog import Watchdog
from spectp.spec.mesh import DP

Ranks = tuple[int, ...]
_BACKEND_MARGIN_SECONDS = 10  # our timeout, which names the rank, must fire first


class World:
    _current: "World | None" = None

    @classmethod
    def current(cls) -> "World":
        start_distributed()
        default = dist.group.WORLD if dist.is_initialized() else None
        if cls._current is None or cls._current.default is not default:
            cls._current = World(default)
        return cls._current

    def __init__(self, default: dist.ProcessGroup | None) -> None:
        self.default = default
        self.rank, self.size = (0, 1) if default is None else (default.rank(), default.size())
        self._links: dict[tuple[Ranks, float, Channel], TorchTransport] = {}
        self._memories: dict[tuple[Ranks, float], SharedMemory | None] = {}
        self._lone_group: dist.ProcessGroup | None = None
        self._spares: dict[float, Axis] = {}
        if self.size > 1:
            self._control = control = dist.new_group(backend="gloo")
            self._watchdog = Watchdog(control)
            hosts: list[Any] = [None] * self.size
            own = socket.gethostname(), usable_cores(), devices.identity()
            dist.all_gather_object(hosts, own, group=control)
            # A script that has asked for NCCL may not have picked its device yet.
            is_chosen = "nccl" in dist.get_backend_config()
            identities = [device for _, _, device in hosts]
            self.backend = "cpu:gloo,cuda:nccl" if is_chosen else backend_for(identities)
            neighbours = [cores for host, cores, _ in hosts if host == own[0]]
            place = sum(host == own[0] for host, _, _ in hosts[: self.rank])
            self._spin = share_cores(place, neighbours, may_pin=not devices.count()) >= 1

    def axis(
        self,
        name: str,
        lines: list[Ranks],
        transport: str,
        timeout: float,
        channel: Channel = Channel.MAIN,
    ) -> Axis:
        """Connects each of `lines`, which together hold every rank. All ranks must call this."""
        mine = next(line for line in lines if self.rank in line)
        if len(mine) == 1:
            return Axis(name, mine, self.rank)
        key = mine, timeout, channel
        if key not in self._links:
            limit = timedelta(seconds=timeout + _BACKEND_MARGIN_SECONDS)
            group, _ = dist.new_subgroups_by_enumeration(
                [list(line) for line in lines], timeout=limit, backend=self.backend
            )
            self._links[key] = TorchTransport(group, self._watchdog, timeout, channel)
        link = self._links[key]
        link.compares_on_devices |= name == DP  # data ranks may take different branches
        cpu: Transport = link
        if transport == "auto":
            if (mine, timeout) not in self._memories:
                control = link.group
                if self.backend != "gloo":  # agree on the memory without waking NCCL
                    control, _ = dist.new_subgroups_by_enumeration(
                        [list(line) for line in lines], backend="gloo"
                    )
                self._memories[mine, timeout] = SharedMemory.connect(
                    control, self._watchdog, timeout, self._spin
                )
            cpu = self._memories[mine, timeout] or link
        device: Transport = Staged(cpu) if self.backend == "gloo" else link
        return Axis(name, mine, self.rank, cpu, device, link.group)

    def spare_axis(self, name: str, timeout: float) -> Axis:
        """All ranks, over a connection that is made already and that nothing else uses."""
        if timeout not in self._spares:
            link = TorchTransport(self._control, self._watchdog, timeout, Channel.BACKGROUND)
            self._spares[timeout] = Axis(name, tuple(range(self.size)), self.rank, link)
        return self._spares[timeout]

    def lone_group(self) -> dist.ProcessGroup | None:
        """This rank by itself. To torch, None would mean every rank."""
        if self._lone_group is None and self.default is not None:
            self._lone_group = dist.new_group([self.rank], use_local_synchronization=True)
        return self._lone_group
