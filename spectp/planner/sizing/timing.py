"""How long a step takes under a layout: its arithmetic, plus the traffic that is not hidden."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import torch

# The shares of the data sheets' peaks that large kernels and collectives are taken to reach.
_OF_ARITHMETIC, _OF_MEMORY, _OF_LINKS = 0.5, 0.7, 0.8
_SECONDS_A_COLLECTIVE = {False: 1e-5, True: 1e-4}  # by whether it leaves the host
_COPYING = 4  # reads and writes of each byte that travels
_HIDDEN = 0.8  # of traffic that can overlap, as measured on the benchmarks' slow link


Pass = Literal["forward", "backward"]


class Hardware(NamedTuple):
    """Peak rates, in FLOPs or bytes a second."""

    half_flops: float
    float_flops: float
    memory_speed: float
    link: float  # from a device to the others of its host
    network: float  # from a host to the others
    per_host: int
    memory: int | None = None


PRESETS = {
    "h200": Hardware(989e12, 67e12, 4.8e12, 450e9, 400e9, 8, 141 * 10**9),
    "h100": Hardware(989e12, 67e12, 3.35e12, 450e9, 400e9, 8, 80 * 10**9),
    "a100": Hardware(312e12, 19.5e12, 2.0e12, 300e9, 200e9, 8, 80 * 10**9),
    "l40s": Hardware(362e12, 92e12, 864e9, 32e9, 12.5e9, 8, 48 * 10**9),
    "a10": Hardware(125e12, 31e12, 600e9, 32e9, 12.5e9, 4, 24 * 10**9),
    "rtx4090": Hardware(165e12, 83e12, 1.0e12, 32e9, 1.25e9, 4, 24 * 10**9),
    "t4": Hardware(65e12, 8.1e12, 320e9, 16e9, 6.25e9, 4, 16 * 10**9),
    "cpu": Hardware(0.14e12, 0.14e12, 10e9, 5e9, 1.25e9, 1024),  # one core a rank
}


class Transfer(NamedTuple):
    """A step's traffic along one axis, whose `ranks` lie `stride` apart."""

    nbytes: float
    collectives: float
    ranks: int
    stride: int
    beside: Pass | None = None  # the pass whose computing can hide it
    is_all_to_all: bool = False


class Work(NamedTuple):
    flops: Mapping[torch.dtype, float]
    moved: float  # the bytes that the passes' kernels read and write
    moved_by_optimizer: float
    transfers: list[Transfer]
    trains: bool


def _transfer_seconds(one: Transfer, hardware: Hardware) -> float:
    if one.ranks == 1:
        return 0.0
    seconds, span = one.nbytes / hardware.link, one.ranks * one.stride
    if leaves_host := hardware.per_host % span != 0:
        # A ring crosses a host's link once, and the host has a ring for each of `stride` ranks.
        senders = hardware.per_host if one.is_all_to_all else min(one.stride, hardware.per_host)
        seconds = max(seconds, one.nbytes * senders / hardware.network)
    return seconds / _OF_LINKS + one.collectives * _SECONDS_A_COLLECTIVE[leaves_host]


def step_seconds(work: Work, hardware: Hardware) -> float:
    """The time for arithmetic and memory traffic, plus that of the transfers not hidden by it."""
    # What travels is copied into a buffer and out of one.
    moved = work.moved + _COPYING * sum(one.nbytes for one in work.transfers)
    memory_speed = hardware.memory_speed * _OF_MEMORY
    computing = moved / memory_speed
    for dtype, flops in work.flops.items():
        peak = hardware.half_flops if dtype.itemsize < 4 else hardware.float_flops
        computing += flops / peak / _OF_ARITHMETIC
    seconds = computing + work.moved_by_optimizer / memory_speed
    shares = {"forward": 1 / 3, "backward": 2 / 3} if work.trains else {"forward": 1.0}
    for beside in (None, "forward", "backward"):
        wire = sum(
            _transfer_seconds(one, hardware) for one in work.transfers if one.beside == beside
        )
        seconds += wire - _HIDDEN * min(wire, computing * shares.get(beside or "", 0))
    return seconds
