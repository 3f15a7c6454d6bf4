"""Shares a host's cores out among its ranks, and keeps each rank within one NUMA node.

Linux puts memory on the node of the thread that first writes to it. So the shards, which are made
later, lie beside the cores that read them.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

NODES, ALLOWED = Path("/sys/devices/system/node"), Path("/sys/fs/cgroup/cpuset.cpus.effective")
_PINNING = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _listed(file: Path) -> set[int]:
    """The cores in a file that says, for example, "0-3,8"."""
    spans = (part.split("-") for part in file.read_text().strip().split(",") if part)
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}


def _nodes() -> list[set[int]]:
    """Each node's cores, as far as the container may use them."""
    nodes = [_listed(file) for file in NODES.glob("node*/cpulist")]
    with suppress(OSError):
        nodes = [cores & _listed(ALLOWED) for cores in nodes]
    return sorted(filter(None, nodes), key=min)


def _stay_on_own_node(place: int, neighbours: Sequence[set[int]]) -> int | None:
    """Returns how many cores this rank has there; None if it is left where it is."""
    nodes, count = _nodes(), len(neighbours)
    is_pinned = _PINNING & os.environ.keys() or any(
        one != set().union(*nodes) for one in neighbours
    )
    if len(nodes) < 2 or count < 2 or is_pinned:
        return None
    firsts = [rank * len(nodes) // count for rank in range(count + 1)]
    cores = set().union(*nodes[firsts[place] : max(firsts[place] + 1, firsts[place + 1])])
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has ended
            os.sched_setaffinity(int(thread), cores)
    return len(cores) // firsts.count(firsts[place])


def share_cores(place: int, neighbours: Sequence[set[int]], may_pin: bool) -> int:
    """`neighbours` has the usable cores of each rank on this host. Returns this one's number."""
    cores, own = len(usable_cores()), _stay_on_own_node(place, neighbours) if may_pin else None
    own = len(set().union(*neighbours)) // len(neighbours) if own is None else own
    # Ranks that each start a thread on every core only get in each other's way.
    is_chosen = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys()
    if not is_chosen and torch.get_num_threads() in (cores, cores // 2):
        torch.set_num_threads(min(torch.get_num_threads(), max(1, own)))
    return own
