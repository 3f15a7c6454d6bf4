"""Tells which rank died or stalled, whatever the transport.

Every pair of ranks keeps one idle TCP connection. The kernel closes it when either process ends
(a zombie included), which a background thread notices at once. Over the same connections, the first
rank to give up tells the others why, and a rank that waits too long asks how far the others got.

On a GPU it is the device that waits, and the script sits in some later call that reads a result.
No exception can reach it there, so a thread prints the cause and ends the process, as torch does.
"""

import json
import os
import secrets
import selectors
import socket
import sys
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from spectp import _torch
from spectp.errors import EVERY_RANK, RankError

POLL_SECONDS = 0.2
_ANSWER_SECONDS = 1.0
_CONNECT_SECONDS = 30.0
_GREETING_BYTES = 40
_DEVICE_GRACE_SECONDS = 3.0  # for a device to finish what a rank sent it before leaving


class _Expected(NamedTuple):
    """The latest collective on a connection that was queued on the device."""

    ranks: Sequence[int]
    seconds: float
    doing: object
    event: Any
    since: float


class Watchdog:
    def __init__(self, control: dist.ProcessGroup) -> None:
        self.rank = dist.get_rank()
        self.entered: dict[str, int] = {}  # collectives begun, by connection
        # The last slow collective: its connection, number and description.
        self.waiting = "", 0, ""
        self._expected: dict[str, _Expected] = {}
        self._excused: tuple[str, int] | None = None  # the collective that a compiling rank delays
        self._gone: list[int] = []
        self._alarm: str | None = None
        self._answers: dict[int, dict[str, Any]] = {}
        self._sending = threading.RLock()  # a signal handler may send too
        self._peers = _connect_all(control)
        # A forked DataLoader worker would keep the connections of a dead rank open.
        os.register_at_fork(after_in_child=self.close)
        threading.Thread(target=self._listen, name="spectp-watch", daemon=True).start()

    def close(self) -> None:
        for peer in self._peers.values():
            peer.close()

    def has_news(self, ranks: Sequence[int]) -> bool:
        """Whether waiting is pointless: one of `ranks` has died, or a rank raised an alarm."""
        return self._alarm is not None or any(rank in self._gone for rank in ranks)

    def raise_news(self, doing: object) -> NoReturn:
        if self._alarm is not None:
            self.give_up(self._alarm, doing)
        self.give_up(
            f"rank {self._gone[0]} died or exited while the others still needed it. Its own "
            f"output, or the system log if it ran out of memory, has the cause. {EVERY_RANK}",
            doing,
        )

    def check_stall(
        self, connection: str, ranks: Sequence[int], seconds: float, doing: str, patient: bool
    ) -> None:
        """Raises, unless some rank is compiling and the caller is `patient` enough for that."""
        others = [rank for rank in ranks if rank != self.rank]
        self._answers.clear()
        self._send(list(self._peers), {"ask": True})
        deadline = time.monotonic() + _ANSWER_SECONDS
        while len(self._answers) < len(self._peers) and time.monotonic() < deadline:
            time.sleep(0.01)
        answers = dict(self._answers)
        compiling = [rank for rank, answer in answers.items() if answer["compiling"]]
        collective, excused = (connection, self.entered[connection]), self._excused
        self._excused = collective if compiling else None
        # A rank that has only just finished compiling gets one more timeout to arrive.
        if patient and (compiling or excused == collective):
            return
        entered = {rank: answer["entered"].get(connection, 0) for rank, answer in answers.items()}
        behind = [rank for rank in others if entered.get(rank, -1) < self.entered[connection]]
        state = "is still compiling" if compiling else "stalled"
        self.give_up(
            f"{' and '.join(f'rank {rank}' for rank in compiling or behind or others)} {state}: "
            f"no sign of it in a collective for {seconds:g} s. If it is just slow, raise "
            f"ProcessGroup(timeout=) or SPECTP_TIMEOUT. {EVERY_RANK}",
            doing,
        )

    def check_deadlock(self, ranks: Sequence[int]) -> None:
        """Raises if this rank and another wait for each other on different connections."""
        connection, number, doing = self.waiting
        for rank, answer in list(self._answers.items()):
            theirs, their_number, their_doing = answer["waiting"]
            is_behind = rank in ranks and answer["entered"].get(connection, 0) < number
            if is_behind and self.entered.get(theirs, their_number) < their_number:
                self.give_up(
                    "mismatched collectives: the ranks are not doing the same thing.\n"
                    f"  rank {self.rank}: {doing}\n  rank {rank}: {their_doing}\n{EVERY_RANK}",
                    doing,
                )
        self._send(ranks, {"ask": True})  # to be read on the next call

    def expect(
        self, connection: str, ranks: Sequence[int], seconds: float, doing: object, event: Any
    ) -> None:
        """The device has been given a collective, and will reach `event` after it."""
        if not self._expected:
            threading.Thread(target=self._watch_device, name="spectp-device", daemon=True).start()
        self._expected[connection] = _Expected(ranks, seconds, doing, event, time.monotonic())

    def _watch_device(self) -> None:
        """Queries the device only after a timeout or an alarm, as a query would break graph
        capture.
        """
        while True:
            time.sleep(POLL_SECONDS)
            for connection, (ranks, seconds, doing, event, since) in list(self._expected.items()):
                is_late = time.monotonic() > since + seconds
                if event is None or not (is_late or self.has_news(ranks)):
                    continue
                deadline = time.monotonic() + _DEVICE_GRACE_SECONDS
                while not (is_done := event.query()) and time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
                if not is_done:
                    self._end_process(connection, ranks, seconds, doing)
                if (latest := self._expected[connection]).event is event:
                    self._expected[connection] = latest._replace(event=None)

    def _end_process(
        self, connection: str, ranks: Sequence[int], seconds: float, doing: Any
    ) -> None:
        try:
            if self.has_news(ranks):
                self.raise_news(doing)
            self.check_stall(connection, ranks, seconds, doing, patient=False)
        except RankError as error:
            print(f"spectp.RankError: {error}", file=sys.stderr, flush=True)
            os._exit(1)

    def give_up(self, cause: str, doing: object) -> NoReturn:
        """Raises here and on all other ranks. An earlier cause comes before this one."""
        self._alarm = cause = self._alarm or cause
        self._send(list(self._peers), {"alarm": cause})
        raise RankError(f"{cause} (this process was waiting in {doing})")

    def _send(self, ranks: Sequence[int], message: dict[str, Any]) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            for rank in ranks:
                with suppress(OSError, KeyError):
                    self._peers[rank].sendall(line)

    def _listen(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, peer in self._peers.items():
            selector.register(peer, selectors.EVENT_READ, rank)
        unread = dict.fromkeys(self._peers, b"")
        while selector.get_map():
            for key, _ in selector.select():
                rank, data = key.data, b""
                with suppress(OSError):
                    data = self._peers[rank].recv(65536)
                if not data:
                    selector.unregister(key.fd)
                    self._gone.append(rank)
                *lines, unread[rank] = (unread[rank] + data).split(b"\n")
                for line in lines:
                    self._receive(rank, json.loads(line))

    def _receive(self, rank: int, message: dict[str, Any]) -> None:
        if "ask" in message:
            answer = {"waiting": self.waiting, "entered": dict(self.entered)}
            self._send([rank], answer | {"compiling": _torch.any_thread_compiles()})
        elif "entered" in message:
            self._answers[rank] = message
        elif self._alarm is None:
            self._alarm = message["alarm"]


def _own_address() -> tuple[socket.AddressFamily, str]:
    """The address at which the rendezvous host sees this one. No packet is sent."""
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    with suppress(OSError):
        family, *_, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            return family, probe.getsockname()[0]
    return socket.AF_INET, "127.0.0.1"


def _connect_all(control: dist.ProcessGroup) -> dict[int, socket.socket]:
    """Each rank calls those below it. The port closes as soon as all have called."""
    rank, world = control.rank(), control.size()
    family, address = _own_address()
    token = secrets.token_hex(16)
    peers: dict[int, socket.socket] = {}
    with socket.create_server((address, 0), family=family, backlog=world) as server:
        listed: list[Any] = [None] * world
        dist.all_gather_object(listed, (server.getsockname()[:2], token), group=control)
        for other in range(rank):
            with suppress(OSError):
                peer = socket.create_connection(listed[other][0], _CONNECT_SECONDS)
                peer.sendall(f"{listed[other][1]}{rank:8}".encode())
                peers[other] = peer
        called: list[Any] = [None] * world
        dist.all_gather_object(called, set(peers), group=control)
        expected = len(peers) + sum(rank in ranks for ranks in called)
        server.settimeout(_CONNECT_SECONDS)
        while len(peers) < expected:
            peer, _ = server.accept()
            peer.settimeout(_CONNECT_SECONDS)
            greeting = b""
            with suppress(OSError):
                greeting = peer.recv(_GREETING_BYTES)
            if greeting.startswith(token.encode()):
                peers[int(greeting[len(token) :])] = peer
            else:
                peer.close()
    if len(peers) < world - 1:
        warnings.warn("spectp cannot reach every rank: a dead one may go unnamed", stacklevel=2)
    return {dist.get_global_rank(control, other): peer for other, peer in peers.items()}
