"""This process's connections to the other ranks, made once and shared by all ProcessGroups."""

import atexit
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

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

Ranks = tuple[int, ...]
_BACKEND_MARGIN_SECONDS = 10  # our timeout, which names the rank, must fire first


def _let_gloo_finish() -> None:
    """gloo's thread frees a collective's tensors after it reports the end, and needs the GIL for
    that. If Python has begun to shut down by then, the process aborts. Destroying the groups
    instead would wait for any collective that a dead rank has left unfinished.
    """
    time.sleep(0.1)


class World:
    """All of torch's ranks, or only the `members` of a sub-mesh, which need no others to connect.

    `rank` and the lines that `axis` takes count from 0 among the members.
    """

    _made: ClassVar[dict[Ranks | None, "World"]] = {}

    @classmethod
    def current(cls, members: Ranks | None = None) -> "World":
        start_distributed()
        default = dist.group.WORLD if dist.is_initialized() else None
        if members not in cls._made or cls._made[members].default is not default:
            cls._made[members] = World(default, members)
        return cls._made[members]

    def __init__(self, default: dist.ProcessGroup | None, members: Ranks | None) -> None:
        own_rank, count = (0, 1) if default is None else (default.rank(), default.size())
        self.default, self._is_part = default, members is not None
        self._members = members or tuple(range(count))
        self.rank, self.size = self._members.index(own_rank), len(self._members)
        self._links: dict[tuple[Ranks, float, Channel], TorchTransport] = {}
        self._memories: dict[tuple[Ranks, float], SharedMemory | None] = {}
        self._lone_group: dist.ProcessGroup | None = None
        self._spares: dict[float, Axis] = {}
        if self.size == 1:
            return
        self._control = control = self._new_group([range(self.size)], backend="gloo")
        self._watchdog = Watchdog(control)
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
        hosts: list[Any] = [None] * self.size
        own = socket.gethostname(), usable_cores(), devices.identity()
        dist.all_gather_object(hosts, own, group=control)
        # A script that has asked for NCCL may not have picked its device yet.
        is_chosen = "nccl" in dist.get_backend_config()
        identities = [device for _, _, device in hosts]
        self.backend = "cpu:gloo,cuda:nccl" if is_chosen else backend_for(identities)
        if self._is_part:  # the host's cores also belong to ranks that this sub-mesh cannot see
            self._spin = len(usable_cores()) >= count
        else:
            neighbours = [cores for host, cores, _ in hosts if host == own[0]]
            place = sum(host == own[0] for host, _, _ in hosts[: self.rank])
            self._spin = share_cores(place, neighbours, may_pin=not devices.count()) >= 1

    def _new_group(self, lines: Sequence[Sequence[int]], **options: Any) -> dist.ProcessGroup:
        """The torch group for this rank's line. All members must call this with the same lines."""
        listed = [[self._members[rank] for rank in line] for line in lines]
        if not self._is_part:
            return dist.new_subgroups_by_enumeration(listed, **options)[0]
        mine = next(line for line in listed if self._members[self.rank] in line)
        return dist.new_group(mine, use_local_synchronization=True, **options)

    def axis(
        self,
        name: str,
        lines: list[Ranks],
        transport: str,
        timeout: float,
        channel: Channel,
        may_diverge: bool,
    ) -> Axis:
        """Connects each of `lines`, which together hold every rank. All ranks must call this.

        Ranks that `may_diverge` take different branches, so their calls are always compared.
        """
        mine = tuple(self._members[r] for r in next(line for line in lines if self.rank in line))
        if len(mine) == 1:
            return Axis(name, mine, mine[0])
        key = mine, timeout, channel
        if key not in self._links:
            limit = timedelta(seconds=timeout + _BACKEND_MARGIN_SECONDS)
            group = self._new_group(lines, timeout=limit, backend=self.backend)
            self._links[key] = TorchTransport(group, self._watchdog, timeout, channel)
        link = self._links[key]
        link.compares_on_devices |= may_diverge
        cpu: Transport = link
        if transport == "auto":
            if (mine, timeout) not in self._memories:
                control = link.group
                if self.backend != "gloo":  # agree on the memory without waking NCCL
                    control = self._new_group(lines, backend="gloo")
                self._memories[mine, timeout] = SharedMemory.connect(
                    control, self._watchdog, timeout, self._spin
                )
            cpu = self._memories[mine, timeout] or link
        device: Transport = Staged(cpu) if self.backend == "gloo" else link
        return Axis(name, mine, self._members[self.rank], cpu, device, link.group)

    def spare_axis(self, name: str, timeout: float) -> Axis:
        """All ranks, over a connection that is made already and that nothing else uses."""
        if timeout not in self._spares:
            link = TorchTransport(self._control, self._watchdog, timeout, Channel.BACKGROUND)
            self._spares[timeout] = Axis(name, self._members, self._members[self.rank], link)
        return self._spares[timeout]

    def lone_group(self) -> dist.ProcessGroup | None:
        """A torch group of this rank alone. To torch, a group of None would mean every rank."""
        if self._lone_group is None and self.default is not None:
            self._lone_group = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        return self._lone_group
