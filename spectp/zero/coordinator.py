"""Lets data ranks take different paths through a model, and still meet in the same collectives.

A rank that needs the others, for a weight or to average gradients, calls a *vote*. Each rank says
what it needs, and all do what any has asked for. At the end of a pass a rank keeps voting, and so
serving the others, until they have ended too.

Once steps repeat, the ranks follow a `Routine` instead, and vote only at the end of each pass.
"""

import enum
import struct
import weakref
from functools import cache
from typing import Any, NamedTuple, Protocol

from spectp.comm.process_group import ProcessGroup
from spectp.errors import EVERY_RANK, RankError
from spectp.spec.mesh import DP
from spectp.zero.prefetch import Errand, Routine


class Need(enum.IntEnum):
    WEIGHTS = enum.auto()
    END_OF_FORWARD = enum.auto()
    AVERAGING = enum.auto()
    END_OF_BACKWARD = enum.auto()
    MEETING = enum.auto()  # before any other collective of the data ranks


class Vote(NamedTuple):
    need: int
    in_backward: bool
    # The weights that are needed.
    model: int = 0
    bundle: int = 0
    was_written: bool = False
    kind_of_pass: int = 0  # at the end of a forward pass: whatever tells what will follow
    # The negotiator fills these in.
    has_strayed: bool = False  # from the routine
    has_gradients: bool = False  # that wait to be averaged
    has_averaged: bool = False  # in this backward pass


class Lender(Protocol):
    def errand(self, bundle: int, in_backward: bool) -> Errand: ...


class Averager:
    """The reducer's side. Without one, nothing is ever averaged."""

    has_gradients = has_averaged = has_strayed = has_failed_in_routine = False
    may_offer = False  # is this rank in a backward pass, as it runs the routine?

    def leave_routine(self, have_any_strayed: bool) -> None: ...

    def average(self, votes: list[Vote]) -> None: ...


_PASSING = {Need.WEIGHTS, Need.END_OF_FORWARD}  # a rank that has these will vote anew
_VOTE = struct.Struct("B?Ii?B???")


def weights_name(model: int, bundle: int, in_backward: bool) -> tuple[Any, ...]:
    return Need.WEIGHTS, model, bundle, in_backward


class Negotiator:
    def __init__(self, pg: ProcessGroup) -> None:
        self._axis, self.routine = pg.axis(DP), Routine(pg)
        self.lenders: weakref.WeakValueDictionary[int, Lender] = weakref.WeakValueDictionary()
        self.averager, self._has_strayed = Averager(), False

    def obtain(self, mine: Vote) -> Any:
        """Returns once this rank has what it needs; with the weights, if it was those."""
        self.averager.may_offer = mine.in_backward
        found = self._by_routine(mine) if self.routine.left else None
        return self._by_votes(mine) if found is None else found

    def _by_routine(self, mine: Vote) -> Any:
        """None if the routine does not have it. All its errands have been run then."""
        left, wanted = self.routine.left, weights_name(mine.model, mine.bundle, mine.in_backward)
        is_usual = not (mine.was_written or self.averager.has_failed_in_routine)
        if is_usual and mine.need == Need.AVERAGING and any(map(_averages, left)):
            while left and left[0].is_ready():
                self.routine.run_next()
            return True  # the rest has its turn later
        while left:
            errand, started = left[0], self.routine.run_next()
            if is_usual and mine.need == Need.WEIGHTS and errand.name == wanted:
                return started
            if not _averages(errand):
                self._has_strayed = True
                started.wholes()
        return None

    def _vote(self, mine: Vote) -> list[Vote]:
        averager = self.averager
        mine = mine._replace(
            has_gradients=mine.need == Need.END_OF_BACKWARD and averager.has_gradients,
            has_strayed=self._has_strayed or averager.has_strayed,
            has_averaged=averager.has_averaged,
        )
        found = self._axis.exchange("a vote of the data ranks", _VOTE.pack(*mine))
        votes, self._has_strayed = [Vote(*_VOTE.unpack(one)) for one in found], False
        averager.leave_routine(has_strayed := any(vote.has_strayed for vote in votes))
        if has_strayed:
            self.routine.note_miss()
        if len({vote[:6] for vote in votes}) > 1:
            self.routine.note(None)
        return votes

    def _lend(self, mine: Vote, votes: list[Vote]) -> Any:
        wishes, weights = {(vote.need, vote.model, vote.bundle) for vote in votes}, None
        if len(wishes) > 1 and any(vote.was_written for vote in votes):
            raise RankError(
                "a ZeRO-3 parameter was written to in the middle of a pass, and only some data "
                "ranks have noticed. Write to it on all of them, or between passes"
            )
        for _, model, bundle in sorted(wish for wish in wishes if wish[0] == Need.WEIGHTS):
            if model not in self.lenders:
                raise RankError("another data rank runs a ZeRO-3 model that this one lacks")
            errand = self.lenders[model].errand(bundle, mine.in_backward)
            self.routine.note(None if any(vote.was_written for vote in votes) else errand)
            (copy := errand.start(self._axis)).wholes()
            if (mine.need, mine.model, mine.bundle) == (Need.WEIGHTS, model, bundle):
                weights = copy
        return weights

    def _by_votes(self, mine: Vote) -> Any:
        while True:
            votes = self._vote(mine)
            needs, weights = {vote.need for vote in votes}, self._lend(mine, votes)
            if Need.MEETING in needs and len(needs) > 1 and not needs & _PASSING:
                raise RankError(f"only some data ranks have run a backward pass. {EVERY_RANK}")
            # A rank that is still in forward may call zero_grad() before its backward.
            is_last = needs == {Need.END_OF_BACKWARD}
            averages = is_last or (Need.AVERAGING in needs and all(v.in_backward for v in votes))
            if averages:
                self.averager.average(votes)
            if len(needs) == 1 and not needs & {Need.WEIGHTS, Need.AVERAGING}:
                ending = mine.need, max(vote.kind_of_pass for vote in votes)
                self.routine.end_stretch(ending, counts_repeats=not is_last)
            if {
                Need.WEIGHTS: True,
                Need.END_OF_FORWARD: all(v.in_backward for v in votes if v.need == Need.WEIGHTS),
                Need.AVERAGING: averages,
                Need.END_OF_BACKWARD: is_last,
                Need.MEETING: needs == {Need.MEETING},
            }[Need(mine.need)]:
                return weights


def _averages(errand: Errand) -> bool:
    return errand.early_elements is None


negotiator_for = cache(Negotiator)
