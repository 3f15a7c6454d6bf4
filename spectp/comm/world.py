"""This process's connections to the other ranks, made once and shared by all ProcessGroups."""

import atexit
import ctypes
import socket
import time
import zlib
from collections.abc import Sequence
from datetime import timedelta
from itertools import count
from typing import Any, ClassVar

import torch.distributed as dist

from spectp import devices, progress, settings
from spectp.comm import network, rendezvous
from spectp.comm.axis import Axis
from spectp.comm.call_log import CallLog
from spectp.comm.cores import share_cores, usable_cores
from spectp.comm.host_messages import HostMessages
from spectp.comm.launch import start_distributed
from spectp.comm.shared_memory import SharedMemory
from spectp.comm.staging import Staged
from spectp.comm.torch_transport import Channel, Line, TorchTransport
from spectp.comm.transport import Transport
from spectp.comm.watchdog import Watchdog

Ranks = tuple[int, ...]
_BACKEND_MARGIN_SECONDS = 10  # our timeout, which names the rank, must fire first
_NEVER = timedelta(days=365)
# Ranks may ask for these two at different moments, so their tags are not counted out.
_FIXED_TAGS = {Channel.BACKGROUND: 0, Channel.INTERRUPT: 1}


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
        own_rank, everyone = (0, 1) if default is None else (default.rank(), default.size())
        self.default, self._is_part = default, members is not None
        self._members = members or tuple(range(everyone))
        self.rank, self.size = self._members.index(own_rank), len(self._members)
        self._links: dict[tuple[Ranks, float, Channel], TorchTransport] = {}
        self._memories: dict[tuple[Ranks, float], SharedMemory | None] = {}
        self._logs_within: dict[Ranks, list[CallLog]] = {}
        self._side_axes: dict[tuple[float, Channel], Axis] = {}
        self._lone_group: dist.ProcessGroup | None = None
        self._address, self._tags = "", count(len(_FIXED_TAGS))
        if default is not None and self.size > 1:
            self._connect(default)

    def _connect(self, default: dist.ProcessGroup) -> None:
        """A collective. Chooses the backend, and starts the watchdog and the hosts' messages."""
        network.raise_file_limit()
        name = f"spectp {zlib.crc32(repr(self._members).encode())}"
        store = dist.PrefixStore(name, default.get_group_store())
        met = rendezvous.meet(store, self.rank, self.size)
        # A script that has asked for NCCL may not have picked its device yet.
        is_chosen = "nccl" in dist.get_backend_config()
        self.backend = "cpu:gloo,cuda:nccl" if is_chosen else met.backend
        self._device_problem = met.device_problem or "this build of torch lacks it"
        self._address, self.watchdog = met.address, Watchdog(met, self._members)
        group = self._new_group([range(self.size)], backend="gloo", timeout=_NEVER)
        self._messages = HostMessages(group)
        atexit.register(self._before_exit)
        timeout = settings.timeout_seconds(None)
        self.side_axis("world", timeout, Channel.INTERRUPT)  # others may ask how far this has got
        self._share_cores(self._setup_axis(range(self.size), timeout), default.size())

    def _share_cores(self, axis: Axis, everyone: int) -> None:
        host, mask = socket.gethostname(), sum(1 << core for core in usable_cores())
        hosts = axis.exchange_json("the hosts", [host, mask])
        if self._is_part:  # the host's cores also belong to ranks that this sub-mesh cannot see
            self._spin = len(usable_cores()) >= everyone
            return
        masks = [mask for name, mask in hosts if name == host]
        neighbours = [{n for n in range(mask.bit_length()) if mask >> n & 1} for mask in masks]
        place = sum(name == host for name, _ in hosts[: self.rank])
        self._spin = share_cores(place, neighbours, may_pin=not devices.count()) >= 1

    def _before_exit(self) -> None:
        if self.watchdog.has_failure(()):
            # Freeing a group would wait for the collectives that a dead rank has left unfinished.
            for link in self._links.values():
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(link.group))
        # gloo's thread frees a collective's tensors after it reports the end, and needs the GIL
        # for that. If Python has begun to shut down by then, the process aborts.
        time.sleep(0.1)

    def _new_group(self, lines: Sequence[Sequence[int]], **options: Any) -> dist.ProcessGroup:
        """The torch group for this rank's line. All members must call this with the same lines."""
        listed = [[self._members[rank] for rank in line] for line in lines]
        with network.gloo_settings(self._address):
            if not self._is_part:
                return dist.new_subgroups_by_enumeration(listed, **options)[0]
            mine = next(line for line in listed if self._members[self.rank] in line)
            return dist.new_group(mine, use_local_synchronization=True, **options)

    def _line(self, places: Sequence[int], tag: int) -> Line:
        return Line(tuple(self._members[at] for at in places), tuple(places), self._messages, tag)

    def _message_axis(self, name: str, line: Line, timeout: float, channel: Channel) -> Axis:
        link = TorchTransport(line, self.watchdog, timeout, channel)
        return Axis(name, line.ranks, self._members[self.rank], link)

    def _setup_axis(self, places: Sequence[int], timeout: float) -> Axis:
        """An axis for connecting, with a timeout that allows for how long that may take."""
        line = self._line(places, next(self._tags))
        return self._message_axis("setup", line, timeout + _BACKEND_MARGIN_SECONDS, Channel.MAIN)

    def side_axis(self, name: str, timeout: float, channel: Channel) -> Axis:
        """All ranks, for messages beside the main ones. It is connected already."""
        if (timeout, channel) not in self._side_axes:
            line = self._line(range(self.size), _FIXED_TAGS[channel])
            self._side_axes[timeout, channel] = self._message_axis(name, line, timeout, channel)
        return self._side_axes[timeout, channel]

    def _new_link(
        self, lines: list[Ranks], places: Ranks, timeout: float, channel: Channel
    ) -> TorchTransport:
        limit = timedelta(seconds=timeout + _BACKEND_MARGIN_SECONDS)
        group = self._new_group(lines, timeout=limit, backend=self.backend)
        line = self._line(places, next(self._tags))
        link = TorchTransport(line, self.watchdog, timeout, channel, group)
        # This opens the messages' sockets while the store, which has the addresses, is still up.
        self._setup_axis(places, timeout).exchange("connecting", b"")
        if self.backend != "gloo" and channel is Channel.MAIN:
            link.log = CallLog(line.name, line.ranks, self._members[self.rank])
            self.watchdog.watch_calls(link.log)
        return link

    def _update_logs(self, mine: Ranks) -> None:
        """Gives each line the logs of all links among its ranks. Its axes share that list."""
        self._logs_within.setdefault(mine, [])
        logged = [({*key[0]}, link.log) for key, link in self._links.items() if link.log]
        for line, logs in self._logs_within.items():
            logs[:] = [log for ranks, log in logged if ranks.issubset(line)]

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
        places = next(line for line in lines if self.rank in line)
        mine = tuple(self._members[place] for place in places)
        if len(mine) == 1:
            return Axis(name, mine, mine[0])
        if (key := (mine, timeout, channel)) not in self._links:
            self._links[key] = self._new_link(lines, places, timeout, channel)
            self._update_logs(mine)
        link = self._links[key]
        link.compares_on_devices |= may_diverge
        cpu: Transport = link
        if transport == "auto":
            if (mine, timeout) not in self._memories:
                self._memories[mine, timeout] = SharedMemory.connect(
                    self._setup_axis(places, timeout), self.watchdog, timeout, self._spin
                )
            cpu = self._memories[mine, timeout] or link
        device: Transport = Staged(cpu, self._device_problem) if self.backend == "gloo" else link
        way = "through the host" if self.backend == "gloo" else f"over {self.backend}"
        progress.logger.info("transport along %s: %s, and for devices %s", name, cpu.name, way)
        logs = self._logs_within[mine] if link.log else ()
        return Axis(name, mine, self._members[self.rank], cpu, device, link.group, logs)

    def lone_group(self) -> dist.ProcessGroup | None:
        """A torch group of this rank alone. To torch, a group of None would mean every rank."""
        if self._lone_group is None and self.default is not None:
            with network.gloo_settings(self._address):
                self._lone_group = dist.new_group([dist.get_rank()], use_local_synchronization=True)
        return self._lone_group
