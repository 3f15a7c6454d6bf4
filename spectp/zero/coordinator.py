"""Lets data ranks take different paths through a model, and still run the same collectives.

A rank that needs the others submits a *request*. In a *vote*, every rank announces its request and
all do what any has asked for. A rank keeps voting, and so serving the others, until its own is met:

    request            sent when                          met when
    WEIGHTS            an op reads a sharded bucket       at once: all ranks gather it
    EXPERTS            rows must go to experts, or back   it is the most urgent one that is left
    REDUCE             a bucket of gradients is full      all ranks are in backward
    END_OF_FORWARD     the model returns                  no rank needs others for a forward pass
    END_OF_GENERATION  `generate` returns                 no rank is in a forward pass
    END_OF_BACKWARD    backward ends, or a step syncs     all ranks send it
    BARRIER            before a trainer's own collective  all ranks send it

The coordinator also owns the prefetch trace, and so is in one of two states:

    state      a request is met by                  it ends
    voting     votes, whose ops are recorded        with the phase, if the next can be predicted
    replaying  the next ops of the predicted phase  with those ops, or at a trace miss
"""

import enum
import struct
import weakref
from typing import NamedTuple, Protocol

from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.errors import EVERY_RANK, RankError
from spectp.zero.prefetch import CommOp, Gathering, PrefetchTrace


class RequestKind(enum.IntEnum):
    WEIGHTS = enum.auto()
    EXPERTS = enum.auto()
    END_OF_FORWARD = enum.auto()
    END_OF_GENERATION = enum.auto()
    REDUCE = enum.auto()
    END_OF_BACKWARD = enum.auto()
    BARRIER = enum.auto()


class ExpertStep(enum.IntEnum):
    """The four all-to-alls of a layer of experts."""

    DISPATCH = enum.auto()
    COMBINE = enum.auto()
    COMBINE_BACKWARD = enum.auto()
    DISPATCH_BACKWARD = enum.auto()

    @property
    def is_reply(self) -> bool:
        """Whether it returns what the step before has sent, so that all ranks will ask for it."""
        return self in (ExpertStep.COMBINE, ExpertStep.DISPATCH_BACKWARD)


class Request(NamedTuple):
    """What one rank needs from the others. Its packed form is the rank's vote."""

    kind: int
    in_backward: bool
    # Which weights are needed, in which dtype, and whether a write has made their copy stale.
    model: int = 0
    bucket: int = 0
    dtype: int = 0
    was_written: bool = False
    kind_of_pass: int = 0  # at the end of a forward pass: a code for what will follow it
    # For EXPERTS: the model's layer of experts, the ExpertStep, and in backward the layer's call.
    layer: int = 0
    step: int = 0
    call: int = 0
    # The remaining fields report on the rank, and may differ between ranks on one path.
    may_have_drifted: bool = False  # some copies of weights have been written to
    missed_trace: bool = False
    has_gradients: bool = False  # some still wait to be reduced
    has_reduced: bool = False  # some have been sent in this backward pass
    rows: bytes = b""  # for EXPERTS: what a rank without rows must know of the others'

    @property
    def weights(self) -> tuple[int, int, int]:
        return self.model, self.bucket, self.dtype

    @property
    def exchange(self) -> tuple[int, int, int, int, int]:
        return self.kind, self.model, self.layer, self.step, self.call

    @property
    def urgency(self) -> tuple[int, ...]:
        """Orders EXPERTS requests, so that ranks which are behind go first and can catch up."""
        step = ExpertStep(self.step)
        place = self.layer if self.in_backward else -self.layer
        return step.is_reply, not self.in_backward, place, -step, self.call, self.model


_REQUEST = struct.Struct("B?IiB?BHBI????16s")
_PATH_FIELDS = Request._fields.index("may_have_drifted")
_NEEDS = {RequestKind.WEIGHTS, RequestKind.EXPERTS}
_IN_PASS = {*_NEEDS, RequestKind.END_OF_FORWARD}
_TRANSIENT = {*_IN_PASS, RequestKind.END_OF_GENERATION}  # such a rank will ask again


class WeightSource(Protocol):
    def gather_op(self, bucket: int, dtype: int, in_backward: bool) -> CommOp:
        """Its name is (model, bucket, dtype, in_backward)."""

    def free(self) -> None: ...


class ExpertSource(Protocol):
    def serve(self, request: Request, votes: list[Request]) -> None:
        """Takes part in the exchange that `request` begins, with no rows of this rank's own."""


class GradientSource(Protocol):
    """What the coordinator needs of the `Reducer`."""

    missed_trace: bool
    has_reduced: bool
    failed_in_replay: bool

    def has_gradients(self) -> bool: ...

    def leave_replay(self, any_missed: bool) -> None: ...

    def reduce(self, votes: list[Request]) -> None: ...


class Coordinator:
    """Orders all the data ranks' collectives within a pass. One engine has one."""

    gradients: GradientSource  # set by the engine

    def __init__(self, pg: ProcessGroup) -> None:
        self._voters = pg.axis(pg.mesh.data_axes.reduce)
        self._trace, self._missed_trace = PrefetchTrace(self._voters), False
        self._models = weakref.WeakValueDictionary[int, WeightSource]()
        self._layers = weakref.WeakValueDictionary[tuple[int, int], ExpertSource]()
        self.is_serving_experts = False
        self.in_backward = False  # whether the request being served comes from a backward pass

    def add_model(self, serial: int, source: WeightSource) -> None:
        self._models[serial] = source

    def add_experts(self, serial: int, layer: int, source: ExpertSource) -> None:
        self._layers[serial, layer] = source

    @property
    def has_experts(self) -> bool:
        return bool(self._layers)

    @property
    def is_replaying(self) -> bool:
        return self._trace.is_replaying

    def record(self, op: CommOp | None) -> None:
        self._trace.record(op)

    def reset_trace(self) -> None:
        self._trace.reset()

    def gather(self, request: Request) -> Gathering:
        """Meets a request for WEIGHTS."""
        found = self._replay(request) or self._vote_until_met(request)[0]
        assert found is not None
        return found

    def reduce(self) -> None:
        """Starts to reduce the gradients that are ready."""
        self.in_backward, remaining = True, self._trace.remaining
        if not self.gradients.failed_in_replay and any(op.is_reduction for op in remaining):
            while remaining and remaining[0].is_ready():
                self._trace.run_next()
        else:
            self.wait_for(Request(RequestKind.REDUCE, True))

    def wait_for(self, request: Request) -> list[Request]:
        """Serves the other ranks until `request` is met. Returns the last vote."""
        self._replay(request)
        return self._vote_until_met(request)[1]

    def _replay(self, mine: Request) -> Gathering | None:
        """Runs the predicted ops up to the weights that are needed, or else all of them."""
        self.in_backward = mine.in_backward
        may_hit = not (mine.was_written or self.gradients.failed_in_replay)
        wanted = (*mine.weights, mine.in_backward) if mine.kind == RequestKind.WEIGHTS else None
        while self._trace.remaining:
            name, started = self._trace.remaining[0].name, self._trace.run_next()
            if started is not None:
                if may_hit and name == wanted:
                    return started
                self._missed_trace = True
                started.wait()
        return None

    def _vote(self, mine: Request) -> list[Request]:
        """A collective. Sends this rank's request, and returns every rank's."""
        gradients = self.gradients
        mine = mine._replace(
            has_gradients=mine.kind == RequestKind.END_OF_BACKWARD and gradients.has_gradients(),
            missed_trace=self._missed_trace or gradients.missed_trace,
            has_reduced=gradients.has_reduced,
        )
        found = self._voters.exchange("a vote of the data ranks", _REQUEST.pack(*mine))
        votes, self._missed_trace = [Request(*_REQUEST.unpack(one)) for one in found], False
        gradients.leave_replay(any_missed := any(vote.missed_trace for vote in votes))
        if any_missed:
            self._trace.note_miss()
        if len({vote[:_PATH_FIELDS] for vote in votes}) > 1:
            self._trace.record(None)
        return votes

    def _serve_weights(self, mine: Request, votes: list[Request]) -> Gathering | None:
        """Gathers each bucket that any rank has asked for. Returns this rank's own, if it asked."""
        was_written, own = any(vote.was_written for vote in votes), None
        if was_written and len({(vote.kind, *vote.weights) for vote in votes}) > 1:
            raise RankError(
                "a ZeRO-3 parameter was written to in the middle of a pass, and only some data "
                "ranks have noticed. Write to it on all of them, or between passes"
            )
        for weights in sorted({one.weights for one in votes if one.kind == RequestKind.WEIGHTS}):
            if (source := self._models.get(weights[0])) is None:
                raise RankError("another data rank runs a ZeRO-3 model that this one lacks")
            op = source.gather_op(*weights[1:], mine.in_backward)
            self._trace.record(None if was_written else op)
            started = op.start(Channel.MAIN)
            assert started is not None
            started.wait()
            if mine.kind == RequestKind.WEIGHTS and mine.weights == weights:
                own = started
        return own

    def _serve_experts(self, mine: Request, votes: list[Request]) -> bool:
        """Returns whether it is the turn of this rank's request, which the caller then runs."""
        chosen = max((v for v in votes if v.kind == RequestKind.EXPERTS), key=lambda v: v.urgency)
        is_unanimous = all(vote.exchange == chosen.exchange for vote in votes)
        if ExpertStep(chosen.step).is_reply and not is_unanimous:
            raise RankError(
                "only some ranks have finished a layer of experts: it has failed on the others, or "
                "their backward pass asks for other gradients. Restart from a checkpoint"
            )
        if is_unanimous:
            self._trace.end_phase((chosen.model, chosen.layer, chosen.step), counts_repeats=False)
        if mine.exchange == chosen.exchange:
            return True
        if (source := self._layers.get((chosen.model, chosen.layer))) is None:
            raise RankError("another data rank runs a model with experts that this one lacks")
        before, self.is_serving_experts = self.is_serving_experts, True
        try:
            source.serve(chosen, votes)
        finally:
            self.is_serving_experts, self.in_backward = before, mine.in_backward
        for model in self._models.values():  # this rank may be outside any pass that would do so
            model.free()
        self._replay(mine)
        return False

    def _vote_until_met(self, mine: Request) -> tuple[Gathering | None, list[Request]]:
        """Votes, and does what the votes ask for, until `mine` is met as the table above says.

        Returns the gathered weights, if those were requested, and the last votes.
        """
        kind = RequestKind
        while True:
            votes = self._vote(mine)
            kinds, weights = {vote.kind for vote in votes}, self._serve_weights(mine, votes)
            if kind.BARRIER in kinds and len(kinds) > 1 and not kinds & _TRANSIENT:
                raise RankError(f"only some data ranks have run a backward pass. {EVERY_RANK}")
            # A rank that is still in forward may call zero_grad() before its backward.
            is_last = kinds == {kind.END_OF_BACKWARD}
            reduces = is_last or (kind.REDUCE in kinds and all(v.in_backward for v in votes))
            if reduces:
                self.gradients.reduce(votes)
            if len(kinds) == 1 and not kinds & {*_NEEDS, kind.REDUCE}:
                ending = mine.kind, max(vote.kind_of_pass for vote in votes)
                self._trace.end_phase(ending, counts_repeats=not is_last)
            # A rank that has just been served may be on its way to the same experts.
            is_idle = not reduces and kind.WEIGHTS not in kinds
            has_turn = kind.EXPERTS in kinds and is_idle and self._serve_experts(mine, votes)
            if {
                kind.WEIGHTS: True,
                kind.EXPERTS: has_turn,
                kind.END_OF_FORWARD: all(v.in_backward for v in votes if v.kind in _NEEDS),
                kind.END_OF_GENERATION: all(v.in_backward for v in votes if v.kind in _IN_PASS),
                kind.REDUCE: reduces,
                kind.END_OF_BACKWARD: is_last,
                kind.BARRIER: kinds == {kind.BARRIER},
            }[kind(mine.kind)]:
                return weights, votes
