"""This host's side of the network: its address, gloo's settings, and the limit on open files."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

_INTERFACE = "GLOO_SOCKET_IFNAME"


class Route(NamedTuple):
    """The addresses at both ends of the way to a host."""

    own: str
    target: str

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.target).is_loopback


def route_to(host: str) -> Route | None:
    """None if `host` is unknown or out of reach. No packet is sent."""
    with suppress(OSError):
        for family, *_, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)
                return Route(probe.getsockname()[0], str(target[0]))
    return None


def _addresses_by_interface() -> dict[str, list[str]]:
    families = socket.AF_INET, socket.AF_INET6
    return {
        name: [one.address for one in addresses if one.family in families]
        for name, addresses in psutil.net_if_addrs().items()
    }


def own_address(route: Route | None) -> str:
    """The address on the interface that the user has named for gloo, or else on `route`."""
    named = _addresses_by_interface().get(os.environ.get(_INTERFACE, "").partition(",")[0])
    return named[0] if named else route.own if route else "127.0.0.1"


@contextmanager
def gloo_settings(address: str) -> Iterator[None]:
    """A context for making torch groups, whose gloo reads its settings from the environment.

    By default gloo connects every pair of ranks at once, at the address of the host's name. Here
    it connects a pair when that is first used, on the interface that has `address`.
    """
    settings = {"TORCH_GLOO_LAZY_INIT": "1"}
    for name, addresses in _addresses_by_interface().items():
        if address in (one.partition("%")[0] for one in addresses):
            settings[_INTERFACE] = name
    added = {name: value for name, value in settings.items() if name not in os.environ}
    try:
        os.environ.update(added)
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def raise_file_limit() -> None:
    """Raises the soft limit to the hard one: torch's store and NCCL need a socket for each peer."""
    if sys.platform != "win32":
        import resource

        with suppress(OSError, ValueError):  # macOS reports a hard limit that it does not allow
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
