"""What the data ranks did last time, so that they can do it again without a vote for each step.

Their collectives fall into *stretches*, each of which ends in a vote at which all have arrived at
the same point: the end of a forward pass, say. All ranks have seen the same stretches, so all
expect the same next one. They then run its *errands* in order, and start the later ones early.

A rank that needs something else still runs them all, for the others' sake, and then calls a vote.
So a wrong guess costs time, and never a result. After one, a stretch must repeat more often before
it is expected again.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from spectp.comm.axis import Axis
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.errors import RankError
from spectp.spec.mesh import DP

_MOST_REMEMBERED, _MOST_PATIENCE, _MOST_REPEATS = 64, 16, 4


@dataclass(frozen=True)
class Errand:
    """One collective. `start` returns what its owner needs to wait for it."""

    name: Hashable
    start: Callable[[Axis], Any] = field(compare=False)
    # For one that may start before its turn: how much it holds meanwhile.
    early_elements: int | None = field(default=None, compare=False)
    is_ready: Callable[[], bool] = field(default=bool, compare=False)  # to run without being asked


@dataclass
class _Stretch:
    errands: list[Errand]
    times: int = 1  # in a row
    patience: int = 1  # how many make it expected


class Routine:
    def __init__(self, pg: ProcessGroup) -> None:
        self._axis, self._voting = pg.axis(DP, Channel.AGREED), pg.axis(DP)
        self._known: dict[Hashable, _Stretch] = {}  # by what came before it
        self._before: tuple[Hashable, int, int] = None, 0, 0
        self._done: list[Errand] | None = []  # None if this stretch is not one to repeat
        self._expected: _Stretch | None = None
        self.left: deque[Errand] = deque()
        self._early: deque[tuple[Errand, Any]] = deque()
        self._is_torn = False

    def forget(self) -> None:
        """A collective, for when there are new parameters. A stretch that has begun is kept."""
        if self._expected and self._voting.union("new parameters", [self.has_begun])[0]:
            return
        self.left.clear()
        self._known.clear()
        self._expected, self._done = None, []

    @property
    def has_begun(self) -> bool:
        return self._expected is not None and len(self.left) < len(self._expected.errands)

    def run_next(self) -> Any:
        if self._is_torn:
            raise RankError(
                "an earlier collective of the data ranks was interrupted, and they are out of "
                "step. Restart from a checkpoint"
            )
        self._is_torn = True
        errand = self.left.popleft()
        is_started = self._early and self._early[0][0] is errand
        started = self._early.popleft()[1] if is_started else errand.start(self._axis)
        if getattr(started, "is_under_way", False):
            self._start_early()
        self._is_torn = False
        return started

    def _start_early(self) -> None:
        held = sum(errand.early_elements or 0 for errand, _ in self._early)
        later = (errand for errand in self.left if errand.early_elements is not None)
        for index, errand in enumerate(later):
            if index >= len(self._early):
                held += errand.early_elements or 0
                if self._early and held > BUCKET_ELEMENTS:
                    return
                self._early.append((errand, errand.start(self._axis)))

    def note(self, errand: Errand | None) -> None:
        """What a vote has led to. None stands for something that must not be repeated blindly."""
        self.note_miss()
        if errand is None or self._done is None:
            self._done = None
        else:
            self._done.append(errand)

    def note_miss(self) -> None:
        if (stretch := self._expected) is not None and stretch.errands:
            stretch.times, stretch.patience = 0, min(2 * stretch.patience, _MOST_PATIENCE)
            self._done = None
        self._expected = None

    def end_stretch(self, ending: Hashable, counts_repeats: bool) -> None:
        """With `counts_repeats`, the second of two equal stretches has a sequel of its own."""
        errands = self._expected.errands if self._expected else self._done
        if errands is not None:
            stretch = self._known.setdefault(self._before, _Stretch(errands, 0))
            stretch.times = stretch.times + 1 if stretch.errands == errands else 1
            stretch.errands = errands
        last, repeats, empty = self._before
        if errands == []:
            self._before = last, repeats, min(empty + 1, _MOST_REMEMBERED)
        else:
            summary = ending, tuple(errands or ())
            repeats = min(repeats + 1, _MOST_REPEATS) if counts_repeats and summary == last else 0
            self._before = summary, repeats, 0
        if len(self._known) > _MOST_REMEMBERED:
            del self._known[next(iter(self._known))]
        found = self._known.get(self._before)
        self._expected = found if found and found.times >= found.patience else None
        self._done, self.left = [], deque(self._expected.errands if self._expected else ())
