"""Messages between the ranks' watchdogs, which arrive whatever the ranks are doing.

A rank keeps an idle TCP connection to the ranks 1, 2, 4, ... places before and after it: 23 of
4,096. A broadcast is passed on by every rank that has not seen it yet, so it gets round those that
are dead or frozen. The kernel closes a connection when either process ends (a zombie included),
and the rank at the other end broadcasts that.
"""

import json
import os
import secrets
import selectors
import socket
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from spectp.comm.rendezvous import Rendezvous

Message = dict[str, Any]
_CONNECT_SECONDS = 30.0
_ACCEPT_SECONDS = 0.02
_GREETING_BYTES = 40
_MOST_REMEMBERED = 1 << 17  # broadcasts, of which a job's end makes one for each rank


def distances(size: int) -> list[int]:
    """The powers of two below `size`."""
    return [1 << power for power in range((size - 1).bit_length())]


def neighbours(place: int, size: int) -> set[int]:
    return {(place + sign * distance) % size for distance in distances(size) for sign in (1, -1)}


class Gossip:
    """`receive` gets each broadcast once, this rank's own too, and `{"gone": rank}` for a death."""

    def __init__(
        self, met: Rendezvous, ranks: Sequence[int], rank: int, receive: Callable[[Message], None]
    ) -> None:
        self._ranks, self._rank, self._receive = ranks, rank, receive
        self._places = {rank: place for place, rank in enumerate(ranks)}
        connections = _connect(met, self._places[rank], len(ranks))
        self._peers = {ranks[place]: peer for place, peer in connections.items()}
        self._heard_at = dict.fromkeys(self._peers, 0.0)
        self._seen: dict[str, None] = {}
        self._sending = threading.RLock()  # a signal handler may send too
        # A forked DataLoader worker would keep the connections of a dead rank open.
        os.register_at_fork(after_in_child=self._close)

    def start(self) -> None:
        threading.Thread(target=self._listen, name="spectp-watch", daemon=True).start()

    def _close(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def broadcast(self, message: Message) -> None:
        """Does nothing if an equal message has come by already."""
        with self._sending:
            if (line := json.dumps(message)) in self._seen:
                return
            self._seen[line] = None
            if len(self._seen) > _MOST_REMEMBERED:
                del self._seen[next(iter(self._seen))]
            self._write(list(self._peers), line)
        self._receive(message)

    def send(self, rank: int, message: Message) -> None:
        """Each hop covers the largest power of two that is left, the shorter way round."""
        size, own = len(self._ranks), self._places[self._rank]
        ahead = (self._places[rank] - own) % size
        sign, distance = (1, ahead) if 2 * ahead <= size else (-1, size - ahead)
        hop = self._ranks[(own + sign * distances(distance + 1)[-1]) % size]
        self._write([hop], json.dumps(message | {"to": rank}))

    def silent_since(self, start: float) -> list[int]:
        """The neighbours that have sent nothing since `start`, on the monotonic clock."""
        return [rank for rank, heard_at in self._heard_at.items() if heard_at < start]

    def _write(self, ranks: Sequence[int], line: str) -> None:
        with self._sending:
            for rank in ranks:
                with suppress(OSError, KeyError):
                    self._peers[rank].sendall(f"{line}\n".encode())

    def _listen(self) -> None:
        """The thread that reads the neighbours' messages, and passes them on."""
        selector = selectors.DefaultSelector()
        for rank, peer in self._peers.items():
            selector.register(peer, selectors.EVENT_READ, rank)
        unread = dict.fromkeys(self._peers, b"")
        while selector.get_map():
            for key, _ in selector.select():
                rank, data = key.data, b""
                with suppress(OSError):
                    data = self._peers[rank].recv(65536)
                self._heard_at[rank] = time.monotonic()
                if not data:
                    selector.unregister(key.fd)
                    self.broadcast({"gone": rank})
                *lines, unread[rank] = (unread[rank] + data).split(b"\n")
                for message in map(json.loads, lines):
                    if "to" not in message:
                        self.broadcast(message)
                    elif message["to"] == self._rank:
                        self._receive(message)
                    else:
                        self.send(message["to"], message)


def _call(place: int, address: str, port: int, token: str) -> socket.socket | None:
    with suppress(OSError):
        peer = socket.create_connection((address, port), _CONNECT_SECONDS)
        peer.sendall(f"{token}{place:8}".encode())
        return peer
    return None


def _accept(
    server: socket.socket, token: str, peers: dict[int, socket.socket], awaited: set[int]
) -> None:
    """Adds to `peers` until it has all of `awaited`, from which another thread may remove."""
    server.settimeout(_ACCEPT_SECONDS)
    while not awaited <= peers.keys():
        with suppress(OSError):
            peer, _ = server.accept()
            peer.settimeout(_CONNECT_SECONDS)
            if (greeting := peer.recv(_GREETING_BYTES)).startswith(token.encode()):
                peers[int(greeting[len(token) :])] = peer


def _connect(met: Rendezvous, place: int, size: int) -> dict[int, socket.socket]:
    """A rank calls its lower neighbours while it accepts the higher ones. Then its port closes."""
    store, token, wanted = met.store, secrets.token_hex(16), neighbours(place, size)
    lower = sorted(other for other in wanted if other < place)
    peers, awaited = dict[int, socket.socket](), wanted - {*lower}
    family = socket.AF_INET6 if ":" in met.address else socket.AF_INET
    with (
        socket.create_server((met.address, 0), family=family) as server,
        ThreadPoolExecutor(len(lower) + 1) as threads,
    ):
        accepting = threads.submit(_accept, server, token, peers, awaited)
        try:
            store.set(f"listens/{place}", json.dumps([*server.getsockname()[:2], token]))
            listed = [json.loads(store.get(f"listens/{other}")) for other in lower]
            calls = zip(lower, threads.map(lambda at: _call(place, *at), listed), strict=True)
            reached = {other: peer for other, peer in calls if peer is not None}
            store.set(f"reached/{place}", json.dumps(list(reached)))
            for other in list(awaited):
                if place not in json.loads(store.get(f"reached/{other}")):
                    awaited.remove(other)
            wait([accepting], _CONNECT_SECONDS)
        finally:
            awaited.clear()
    if len(peers := peers | reached) < len(wanted):
        warnings.warn("spectp cannot reach every rank: a dead one may go unnamed", stacklevel=2)
    for peer in peers.values():
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return peers
