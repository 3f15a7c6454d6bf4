"""What the ranks agree on through torch's store, before they have any other connection.

One server answers all of them, so a rank makes the same few requests however many ranks there are.
"""

import os
import secrets
import socket
import time
from typing import NamedTuple

import torch.distributed as dist

from spectp import devices
from spectp.comm import network
from spectp.errors import RankError

_RETRY_SECONDS = 0.002


class Rendezvous(NamedTuple):
    """What a rank knows once all have arrived."""

    store: dist.Store  # a part that no earlier job has written to
    address: str  # at which the other ranks reach this one
    # Why the devices cannot talk to each other directly, or None if they can.
    device_problem: str | None

    @property
    def backend(self) -> str:
        """gloo alone if there is a `device_problem`, since NCCL and its like would fail on it."""
        kind = devices.kind()
        direct = dist.Backend.default_device_backend_map.get(kind or "")
        is_usable = self.device_problem is None and direct and dist.is_backend_available(direct)
        return f"cpu:gloo,{kind}:{direct}" if is_usable else "gloo"


def fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of `store` that no earlier job has written to.

    torchrun keeps its store over a restart, with the dead ranks' addresses in it, and its count of
    restarts may differ between hosts. So the first rank makes up a prefix, which goes down a binary
    tree. A parent sends it to the name that its child has just made up, until the child answers.
    """
    prefix = name = secrets.token_hex(8)
    if rank:
        store.set(f"spectp/name/{rank}", name)
        prefix = store.get(f"spectp/to/{name}").decode()
        store.set(f"{prefix}/{rank}", "")
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    for child in range(2 * rank + 1, min(size, 2 * rank + 3)):
        pause = _RETRY_SECONDS
        while not store.check([f"{prefix}/{child}"]):
            if time.monotonic() > deadline:
                raise RankError(f"rank {child} has not started: see its host's torchrun")
            store.set(f"spectp/to/{store.get(f'spectp/name/{child}').decode()}", prefix)
            time.sleep(pause := min(2 * pause, 1.0))
    return dist.PrefixStore(prefix, store)


def _get_if_set(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def _report_device(store: dist.Store, rank: int) -> None:
    if (identity := devices.identity()) is None:
        store.set("device problem", f"rank {rank} sees no GPU")
    elif (first := int(store.compare_set(f"device/{identity}", "", str(rank)))) != rank:
        low, high = sorted((first, rank))
        store.set("device problem", f"rank {low} and rank {high} share a GPU")


def meet(store: dist.Store, rank: int, size: int) -> Rendezvous:
    """A barrier of `size` ranks."""
    store = fresh_store(store, rank, size)
    if rank == 0:
        store.set("first host", socket.gethostname())
    route = network.route_to(os.environ.get("MASTER_ADDR") or store.get("first host").decode())
    if route is not None and not route.is_loopback:
        store.set("first address", route.target)
    _report_device(store, rank)
    if store.add("arrived", 1) == size:
        store.set("all have arrived", "")
    store.wait(["all have arrived"])
    # On the first host its own name may mean the loopback interface, which no other host reaches.
    if (route is None or route.is_loopback) and (first := _get_if_set(store, "first address")):
        route = network.route_to(first)
    return Rendezvous(store, network.own_address(route), _get_if_set(store, "device problem"))
