"""Records the data ranks' collectives, so that they can be replayed without a vote for each.

The collectives fall into *phases*. Each ends in a vote at which all ranks have reached the same
point, such as the end of a forward pass. All ranks have seen the same phases, so all predict the
same next one. They then run its ops in order, and start later all-gathers early.

A rank that needs something else has a *trace miss*. It still runs all the ops, for the others'
sake, and then calls a vote. So a wrong prediction costs time, and never a result. After a miss, a
phase must repeat more often before it is predicted again.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from spectp.comm.axis import Axis
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.comm.torch_transport import Channel
from spectp.errors import RankError

_MOST_REMEMBERED = 2048  # each layer of experts ends up to six phases a step
_MOST_PATIENCE, _MOST_REPEATS = 16, 4


class Gathering(Protocol):
    """An all-gather that has been started."""

    is_under_way: bool

    def wait(self) -> list[Tensor]: ...


@dataclass(frozen=True)
class CommOp:
    """An all-gather of weights, or a reduction of gradients, for which `start` returns None."""

    name: Hashable
    start: Callable[[Channel], Gathering | None] = field(compare=False)
    # Only for an all-gather, which may be prefetched: the elements that it holds meanwhile.
    prefetch_elements: int | None = field(default=None, compare=False)
    # Only for a reduction: whether all its gradients have been computed.
    is_ready: Callable[[], bool] = field(default=bool, compare=False)

    @property
    def is_reduction(self) -> bool:
        return self.prefetch_elements is None


@dataclass
class _Phase:
    ops: list[CommOp]
    times: int = 1  # how often it has come in a row
    patience: int = 1  # how often it must, to be predicted


class PrefetchTrace:
    """The phases that have been recorded, and the ops that remain of the predicted one."""

    def __init__(self, voters: Axis) -> None:
        self._voters = voters
        self._phases: dict[Hashable, _Phase] = {}  # by what came before
        # The last phase with any ops, how often it repeated, and how many empty ones followed.
        self._before: tuple[Hashable, int, int] = None, 0, 0
        self._recorded: list[CommOp] | None = []  # None if this phase must not be replayed
        self._predicted: _Phase | None = None
        self.remaining: deque[CommOp] = deque()
        self._prefetched: deque[tuple[CommOp, Gathering | None]] = deque()
        self._was_interrupted = False

    def reset(self) -> None:
        """A collective, for when there are new parameters. A replay that has begun goes on."""
        if self._predicted and self._voters.union("new parameters", [self.is_replaying])[0]:
            return
        self.remaining.clear()
        self._phases.clear()
        self._predicted, self._recorded = None, []

    @property
    def is_replaying(self) -> bool:
        return self._predicted is not None and len(self.remaining) < len(self._predicted.ops)

    def run_next(self) -> Gathering | None:
        if self._was_interrupted:
            raise RankError(
                "an earlier collective of the data ranks was interrupted, and they are out of "
                "step. Restart from a checkpoint"
            )
        self._was_interrupted = True
        op = self.remaining.popleft()
        is_started = self._prefetched and self._prefetched[0][0] is op
        started = self._prefetched.popleft()[1] if is_started else op.start(Channel.AGREED)
        if started is not None and started.is_under_way:
            self._prefetch()
        self._was_interrupted = False
        return started

    def _prefetch(self) -> None:
        held = sum(op.prefetch_elements or 0 for op, _ in self._prefetched)
        for index, op in enumerate(op for op in self.remaining if not op.is_reduction):
            if index >= len(self._prefetched):
                held += op.prefetch_elements or 0
                if self._prefetched and held > BUCKET_ELEMENTS:
                    return
                self._prefetched.append((op, op.start(Channel.AGREED)))

    def record(self, op: CommOp | None) -> None:
        """Notes what a vote has led to. None stands for something that must not be replayed."""
        self.note_miss()
        if op is None or self._recorded is None:
            self._recorded = None
        else:
            self._recorded.append(op)

    def note_miss(self) -> None:
        if (phase := self._predicted) is not None and phase.ops:
            phase.times, phase.patience = 0, min(2 * phase.patience, _MOST_PATIENCE)
            self._recorded = None
        self._predicted = None

    def end_phase(self, ending: Hashable, counts_repeats: bool) -> None:
        """With `counts_repeats`, the second of two equal phases gets a prediction of its own."""
        ops = self._predicted.ops if self._predicted else self._recorded
        if ops is not None:
            phase = self._phases.setdefault(self._before, _Phase(ops, 0))
            phase.times = phase.times + 1 if phase.ops == ops else 1
            phase.ops = ops
        last, repeats, empty = self._before
        if ops == []:
            self._before = last, repeats, min(empty + 1, _MOST_REMEMBERED)
        else:
            summary = ending, tuple(ops or ())
            repeats = min(repeats + 1, _MOST_REPEATS) if counts_repeats and summary == last else 0
            self._before = summary, repeats, 0
        if len(self._phases) > _MOST_REMEMBERED:
            del self._phases[next(iter(self._phases))]
        found = self._phases.get(self._before)
        self._predicted = found if found and found.times >= found.patience else None
        self._recorded = []
        self.remaining = deque(self._predicted.ops if self._predicted else ())
