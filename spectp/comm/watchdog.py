"""Tells which rank died, stalled or went another way, whatever the transport.

The first rank to give up tells the others why. A rank that waits too long asks who is behind, and
only those answer. A frozen rank cannot, so its neighbours report that it has not passed the
question on. The messages travel as `gossip.py` describes.

On a GPU it is the device that waits, and the script sits in some later call that reads a result.
No exception can reach it there, so a thread prints the cause and ends the process, as torch does.
"""

import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist

from spectp import _torch, call_stack, devices
from spectp.comm.call_log import CallLog
from spectp.comm.gossip import Gossip, Message
from spectp.comm.rendezvous import Rendezvous
from spectp.errors import CANNOT_SAVE_HERE, EVERY_RANK, RankError, different_calls, listed_ranks

POLL_SECONDS = 0.2
_ANSWER_SECONDS = 1.0
_IDLE_SECONDS = 1.0  # after which a rank's calls are compared with its neighbours'
_DEVICE_GRACE_SECONDS = 3.0  # for a device to finish what a rank sent it before leaving


class _Expected(NamedTuple):
    """The latest collective on a connection that was queued on the device."""

    ranks: Sequence[int]
    seconds: float
    doing: object
    device: torch.device
    event: Any
    since: float


def lags_behind(awaited: Mapping[str, int], entered: Mapping[str, int]) -> bool:
    """Whether one rank's `awaited` has a collective that another's `entered` lacks."""
    return any(entered.get(name, number) < number for name, number in awaited.items())


class Watchdog:
    """One rank's knowledge of the others. Transports consult it whenever a wait is long."""

    def __init__(self, met: Rendezvous, ranks: Sequence[int]) -> None:
        self.rank = dist.get_rank()
        self.entered: dict[str, int] = {}  # collectives begun, by connection
        # Likewise, the last that the device or its backward thread waits for. Until that has
        # ended, this rank can neither read from the device nor, in backward, handle a signal.
        self.awaited: dict[str, int] = {}
        # The last slow collective: its connection, its number and its description.
        self._waiting = "", 0, ""
        self._expected: dict[str, _Expected] = {}
        self._excused: tuple[str, int] | None = None  # the collective that a compiling rank delays
        self._gone: dict[int, None] = {}  # in the order in which they went
        self._alarm: str | None = None
        self._answers: dict[int, tuple[float, Message]] = {}  # with the time of arrival
        self._silent: dict[int, float] = {}
        self._logs: dict[str, CallLog] = {}
        self._their_calls: dict[tuple[str, int], Message] = {}  # that are yet to be compared
        self._gossip = Gossip(met, ranks, self.rank, self._receive)
        self._gossip.start()

    def has_failure(self, ranks: Sequence[int]) -> bool:
        """Whether waiting is pointless: one of `ranks` has died, or a rank raised an alarm."""
        return self._alarm is not None or any(rank in self._gone for rank in ranks)

    def raise_failure(self, doing: object) -> NoReturn:
        if self._alarm is not None:
            self.give_up(self._alarm, doing)
        self.give_up(
            f"rank {next(iter(self._gone))} died or exited while the others still needed it. Its "
            f"own output, or the system log if it ran out of memory, has the cause. {EVERY_RANK}",
            doing,
        )

    def give_up(self, cause: str, doing: object) -> NoReturn:
        """Raises here and on all other ranks. An earlier cause comes before this one."""
        self._gossip.broadcast({"alarm": self._alarm or cause})
        raise RankError(f"{self._alarm or cause} (this process was waiting in {doing})")

    def note_wait(self, connection: str, number: int, doing: object) -> None:
        """The host has begun to wait for a slow collective."""
        self._waiting = connection, number, str(doing)
        if _torch.in_backward() and devices.is_started():
            self.awaited[connection] = number

    def _ask(self, connection: str, finds_silent: bool = False) -> None:
        # Ranks that ask the same within half a second share one broadcast, and its answers.
        question = connection, self.entered[connection], finds_silent
        self._gossip.broadcast({"ask": question, "tick": int(2 * time.time())})

    def _answers_since(self, start: float = 0.0) -> dict[int, Message]:
        return {rank: one for rank, (at, one) in sorted(self._answers.items()) if at >= start}

    def check_stall(
        self, connection: str, ranks: Sequence[int], seconds: float, doing: object, patient: bool
    ) -> None:
        """Raises, unless some rank is compiling and the caller is `patient` enough for that."""
        start = time.monotonic()
        self._ask(connection, finds_silent=True)
        while self._alarm is None and time.monotonic() < start + _ANSWER_SECONDS:
            time.sleep(0.01)
        answers = self._answers_since(start - _ANSWER_SECONDS)
        compiling = [rank for rank, answer in answers.items() if answer["compiling"]]
        collective, excused = (connection, self.entered[connection]), self._excused
        self._excused = collective if compiling else None
        # A rank that has only just finished compiling gets one more timeout to arrive.
        if patient and (compiling or excused == collective):
            return
        others, awaited = [rank for rank in ranks if rank != self.rank], dict([collective])
        behind = [rank for rank, one in answers.items() if lags_behind(awaited, one["entered"])]
        silent = [rank for rank in others if self._silent.get(rank, 0) > start - _ANSWER_SECONDS]
        state = "is still compiling" if compiling else "stalled"
        self.give_up(
            f"{listed_ranks(compiling or sorted({*behind, *silent}) or others, ' and ')} {state}: "
            f"no sign of it in a collective for {seconds:g} s. If it is just slow, raise "
            f"ProcessGroup(timeout=) or SPECTP_TIMEOUT. {EVERY_RANK}",
            doing,
        )

    def check_deadlock(self) -> None:
        """Raises if this rank and another wait for each other on different connections."""
        connection, number, doing = self._waiting
        for rank, answer in self._answers_since().items():
            theirs, their_number, their_doing = answer["waiting"]
            is_behind = lags_behind({connection: number}, answer["entered"])
            if is_behind and lags_behind({theirs: their_number}, self.entered):
                self.give_up(different_calls({self.rank: doing, rank: their_doing}), doing)
        self._ask(connection)  # to be read on the next call

    def check_can_interrupt(self, connection: str, doing: object) -> None:
        """In a signal handler: raises if a rank that is missing waits for the interrupted code."""
        if any(lags_behind(one["awaited"], self.entered) for one in self._answers_since().values()):
            self.give_up(CANNOT_SAVE_HERE, doing)
        self._ask(connection)

    def _receive(self, message: Message) -> None:
        now = time.monotonic()
        if "gone" in message:
            self._gone = self._gone | {message["gone"]: None}  # another thread may be reading it
        elif "alarm" in message:
            self._alarm = self._alarm or message["alarm"]
        elif "ask" in message:
            self._answer(message["tick"], *message["ask"])
        elif "entered" in message:
            self._answers[message["rank"]] = now, message
        elif "silent" in message:
            self._silent[message["silent"]] = now
        else:
            self._their_calls[message["log"], message["rank"]] = message

    def _answer(self, tick: int, connection: str, number: int, finds_silent: bool) -> None:
        is_compiling = call_stack.any_thread_compiles()
        if is_compiling or lags_behind({connection: number}, self.entered):
            counts = {"entered": dict(self.entered), "awaited": dict(self.awaited)}
            answer = {"rank": self.rank, "waiting": self._waiting, "compiling": is_compiling}
            self._gossip.broadcast(answer | counts | {"tick": tick})
        if finds_silent:
            arguments = time.monotonic() - POLL_SECONDS, tick
            (timer := threading.Timer(_ANSWER_SECONDS / 2, self._report, arguments)).daemon = True
            timer.start()

    def _report(self, asked_at: float, tick: int) -> None:
        for rank in self._gossip.silent_since(asked_at):
            self._gossip.broadcast({"silent": rank, "tick": tick})

    def watch_calls(self, log: CallLog) -> None:
        """From now on, compares `log` with the neighbours' and checks on what `expect` is given."""
        if not self._logs:
            threading.Thread(target=self._watch_device, name="spectp-device", daemon=True).start()
        self._logs = self._logs | {log.name: log}

    def expect(self, connection: str, ranks: Sequence[int], seconds: float, doing: object) -> None:
        """The device has just been told to wait for a collective."""
        place = devices.own(), devices.event(), time.monotonic()
        self._expected[connection] = _Expected(ranks, seconds, doing, *place)

    def _watch_device(self) -> None:
        """The thread that compares call logs, and ends the process if its device is stuck."""
        last_change: dict[str, tuple[int, float | None]] = {}  # None once it has been reported
        while True:
            time.sleep(POLL_SECONDS)
            for name, log in self._logs.items():
                calls, since = last_change.get(name, (0, None))
                if log.summary.calls != calls:
                    last_change[name] = log.summary.calls, time.monotonic()
                elif since and time.monotonic() > since + _IDLE_SECONDS and not log.is_partial:
                    last_change[name] = calls, None
                    report = {"log": name, "rank": self.rank, "calls": log.latest()}
                    for rank in log.neighbours:
                        self._gossip.send(rank, report)
            self._compare_calls()
            for connection, expected in list(self._expected.items()):
                self._check_device(connection, expected)

    def _compare_calls(self) -> None:
        for name, rank in list(self._their_calls):
            log, theirs = self._logs.get(name), self._their_calls[name, rank]["calls"]
            if log is None or log.summary.calls < theirs[-1][0]:
                continue  # the neighbour is ahead, and compares what this rank reports
            del self._their_calls[name, rank]
            if not log.is_partial and (cause := log.difference_from(rank, theirs)):
                self._gossip.broadcast({"alarm": self._alarm or cause})

    def _check_device(self, connection: str, expected: _Expected) -> None:
        """Queries the device only after a timeout or an alarm, as a query breaks graph capture."""
        ranks, seconds, doing, device, event, since = expected
        if event is None or not (time.monotonic() > since + seconds or self.has_failure(ranks)):
            return
        devices.set_for_thread(device)
        deadline = time.monotonic() + _DEVICE_GRACE_SECONDS
        while not (is_done := event.query()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        if is_done:
            if self._expected[connection] is expected:
                self._expected[connection] = expected._replace(event=None)
            return
        try:
            if self.has_failure(ranks):
                self.raise_failure(doing)
            self.check_stall(connection, ranks, seconds, doing, patient=False)
        except RankError as error:
            print(f"spectp.RankError: {error}", file=sys.stderr, flush=True)
            os._exit(1)
