"""Lets data ranks take different paths through a model, and still meet in the same collectives.

A rank that needs the others, for a weight or to average gradients, calls a *vote*. Each rank says
what it needs, and all do what any has asked for. At the end of a pass a rank keeps voting, and so
serving the others, until they have ended too.
"""

import enum
import struct
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol

from spectp.comm.process_group import ProcessGroup
from spectp.errors import EVERY_RANK, RankError
from spectp.spec.mesh import DP


class Need(enum.IntEnum):
    WEIGHTS = enum.auto()
    END_OF_FORWARD = enum.auto()
    AVERAGING = enum.auto()
    END_OF_BACKWARD = enum.auto()
    MEETING = enum.auto()  # before any other collective of the data ranks


class Vote(NamedTuple):
    need: int
    in_backward: bool
    # The rest describes the weights that are needed.
    model: int = 0
    bundle: int = 0
    following: int = -1  # what this rank needed next, last time
    is_prefetched: bool = False
    was_written: bool = False


class Lender(Protocol):
    def bring(self, bundle: int, votes: list[Vote]) -> Any: ...


_PASSING = {Need.WEIGHTS, Need.END_OF_FORWARD}  # a rank that has these will vote anew
_VOTE = struct.Struct("B?Iii??")


class Negotiator:
    def __init__(self, pg: ProcessGroup) -> None:
        self._axis = pg.axis(DP)
        self.lenders: weakref.WeakValueDictionary[int, Lender] = weakref.WeakValueDictionary()
        self.average: Callable[[bool], None] = lambda is_last: None

    def obtain(self, mine: Vote) -> Any:
        """Votes until this rank has what it needs. Returns the weights, if it was those."""
        while True:
            found = self._axis.exchange("a vote of the data ranks", _VOTE.pack(*mine))
            votes = [Vote(*_VOTE.unpack(one)) for one in found]
            needs, weights = {vote.need for vote in votes}, None
            borrowers = [vote for vote in votes if vote.need == Need.WEIGHTS]
            for model, bundle in sorted({(vote.model, vote.bundle) for vote in borrowers}):
                if model not in self.lenders:
                    raise RankError("another data rank runs a ZeRO-3 model that this one lacks")
                if (mine.need, mine.model, mine.bundle) == (Need.WEIGHTS, model, bundle):
                    weights = self.lenders[model].bring(bundle, votes)
                else:
                    self.lenders[model].bring(bundle, votes)
            if Need.MEETING in needs and len(needs) > 1 and not needs & _PASSING:
                raise RankError(f"only some data ranks have run a backward pass. {EVERY_RANK}")
            # A rank that is still in forward may call zero_grad() before its backward.
            is_last = needs == {Need.END_OF_BACKWARD}
            averages = is_last or (Need.AVERAGING in needs and all(v.in_backward for v in votes))
            if averages:
                self.average(is_last)
            if {
                Need.WEIGHTS: True,
                Need.END_OF_FORWARD: all(vote.in_backward for vote in borrowers),
                Need.AVERAGING: averages,
                Need.END_OF_BACKWARD: is_last,
                Need.MEETING: needs == {Need.MEETING},
            }[Need(mine.need)]:
                return weights


negotiator_for = cache(Negotiator)
