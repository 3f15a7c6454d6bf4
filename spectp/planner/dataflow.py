"""Reads a trace and finds the regions that can stay split. It sees no names, only ops and rules.

A product with a weight opens a region: the weight's output dim is a *source*, and its atoms label
the result. Labels flow on (see `units`) until a product with another weight sums over them, which
closes the region. Other parameter dims that meet the labels on the way, such as biases and that
closing weight's input, are *followers*: they are cut to match.

A source *fails* if an op needs its output whole. What was decided downstream of it is then wrong,
so the trace is read again without it, until no more fail.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.planner import movement
from spectp.planner.factors import FactorSpace
from spectp.planner.trace import Event, Trace, Value
from spectp.planner.units import WHOLE_UNIT, Units, first_along, varying
from spectp.tensor.rules import Rule

_MAX_PASSES = 8
_NEEDS_ONLY_SHAPE = ("sym_size", "_assert")
_MADE_LIKE = ("new_empty", "new_zeros", "new_ones", "new_full")


class ParamDim(NamedTuple):
    name: str
    dim: int


class Constraint(NamedTuple):
    follower: ParamDim
    indices: Tensor  # the follower's index at each position
    labels: Tensor  # and the region's label there
    source: ParamDim


@dataclass(frozen=True)
class Flow:
    """What the planner knows about one value."""

    labels: Tensor | None = None
    source: ParamDim | None = None  # of the labels; without labels, of the region it came out of
    indices: dict[ParamDim, Tensor] = field(default_factory=dict)  # for would-be followers
    is_weight: bool = False  # it depends on parameters alone
    learned: bool = False  # it depends on some parameter
    closings: int = 0  # how many regions lie behind it
    normalized: bool = False  # it was scaled by a statistic of its whole region


@dataclass
class Analysis:
    """One pass over a trace. `failed` gives, for each source that is ruled out, the reason."""

    parts: int
    shapes: dict[str, tuple[int, ...]]
    failed: dict[ParamDim, str]
    units: Units = field(default_factory=Units)
    sources: dict[ParamDim, Tensor] = field(default_factory=dict)
    constraints: list[Constraint] = field(default_factory=list)
    ties: list[tuple[ParamDim, ParamDim]] = field(default_factory=list)
    closed: set[ParamDim] = field(default_factory=set)
    reached: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)  # weights that are looked up by row
    matrices: dict[str, tuple[int, int]] = field(default_factory=dict)  # (input dim, output dim)
    feeds_heads: set[str] = field(default_factory=set)  # weights whose output meets a region
    _flows: dict[int, Flow] = field(default_factory=dict)
    _grids: list[Tensor] = field(default_factory=list)  # labels that vary along several dims
    _attending: set[ParamDim] = field(default_factory=set)
    _causes: dict[ParamDim, str] = field(default_factory=dict)

    def read(self, trace: Trace) -> None:
        """Follows the labels through every event, and then notes the sources that have failed."""
        for event in trace.events:
            if event.is_idle:
                continue
            flows = [self._flow(value, trace) for value in event.inputs]
            if any(flow.learned for flow in flows):
                results = self._through(event, flows)
                self._flows.update(
                    zip((value.id for value in event.outputs), results, strict=False)
                )
        for labels in self._grids:
            self._cut_along_one_dim(self.units.present(labels))
        for source, atoms in self.sources.items():
            units = self.units.find(atoms)
            whole = int((units == WHOLE_UNIT).sum())
            # Fetching some rows of a fused output, such as shared keys, takes more collectives
            # than gathering it all. That pays only where the rest stays split for a long scan.
            is_worthwhile = source in self.closed and source not in self._attending
            if whole >= (len(units) / 2 if is_worthwhile else 1) or len(units.unique()) < 2:
                self.failed.setdefault(
                    source, self._causes.get(source, "it is tied to an output that is needed whole")
                )

    def _cut_along_one_dim(self, units: Tensor) -> None:
        """Joins units that lie in a grid, such as heads in groups, into its rows or its columns.

        Units are assigned in order. Unless that gives each rank whole rows, the view would gather.
        """
        counts = {dim: units.unique(dim=dim).shape[dim] for dim in varying(units)}
        if len(counts) < 2 or counts[min(counts)] % self.parts == 0 or WHOLE_UNIT in units:
            return
        evenest = min(counts, key=lambda dim: -(-counts[dim] // self.parts) / counts[dim])
        self.units.join(units, first_along(units, [dim for dim in counts if dim != evenest]))

    def _flow(self, value: Value, trace: Trace) -> Flow:
        """What is known of `value` now. A parameter's flow is made when it is first used."""
        if value.id in trace.parameters and value.id not in self._flows:
            name, ndim = trace.parameters[value.id], len(value.shape)
            self.reached.add(name)
            indices = {
                ParamDim(name, dim): torch.arange(size).view(
                    [-1 if d == dim else 1 for d in range(ndim)]
                )
                for dim, size in enumerate(value.shape)
                if size > 1
            }
            self._flows[value.id] = Flow(indices=indices, is_weight=True, learned=True)
        flow = self._flows.get(value.id, Flow())
        if flow.labels is None:
            return flow
        labels = self.units.present(flow.labels)
        alive = flow.source not in self.failed and (labels.numel() > 1 or int(labels) != WHOLE_UNIT)
        return replace(flow, labels=labels) if alive else replace(flow, labels=None, source=None)

    def _need_whole(self, flow: Flow, cause: str) -> Flow:
        if flow.labels is None or flow.source is None:
            return flow
        self._causes.setdefault(flow.source, cause)
        self.units.join(flow.labels, torch.tensor(WHOLE_UNIT))
        return replace(flow, labels=None, source=None)

    def _through(self, event: Event, flows: list[Flow]) -> Sequence[Flow]:
        """The flows of an event's outputs, given those of its inputs."""
        name, rule = event.name, event.rule
        plain = Flow(learned=True, closings=max(flow.closings for flow in flows))
        if not event.outputs or name.startswith(_NEEDS_ONLY_SHAPE) or event.op is F.cross_entropy:
            return []
        if name.startswith(_MADE_LIKE):
            labels = movement.lined_up(event, flows[0].labels)
            return [] if labels is None else [replace(flows[0], labels=labels, indices={})]
        if movement.is_movement(event):
            cause = f"{name} needs its output whole"
            return self._moved(event, self._join_along(flows[0], movement.whole_dims(event), cause))
        if not isinstance(rule, Rule) or not rule.fits([value.shape for value in event.inputs]):
            for flow in flows:
                self._need_whole(flow, f"{name or event.op} needs its output whole")
            return [plain] * len(event.outputs)
        if rule.joins is not None and (joined := self._joined(event, flows, rule.joins)):
            return [joined]
        if name == "embedding":
            self.tables.update(key.name for key in flows[0].indices)
        return self._by_rule(event, rule, flows, plain)

    def _moved(self, event: Event, flow: Flow) -> list[Flow]:
        nothing = [None] * len(event.outputs)
        labels = nothing if flow.labels is None else movement.move(event, flow.labels)
        self._grids += [one for one in labels if one is not None and len(varying(one)) > 1]
        moved = {key: movement.move(event, indices) for key, indices in flow.indices.items()}
        return [
            replace(flow, labels=one, indices={k: v[i] for k, v in moved.items() if _varies(v[i])})  # type: ignore[misc]
            for i, one in enumerate(labels)
        ]

    def _joined(self, event: Event, flows: list[Flow], dim: int) -> Flow | None:
        kept = [(f, v.shape) for f, v in zip(flows, event.inputs, strict=True) if 0 not in v.shape]
        pieces = [flow.labels for flow, _ in kept if flow.labels is not None]
        if len(pieces) < len(kept) or not any(piece.shape[dim] > 1 for piece in pieces):
            return None
        self._tie_sources([flow for flow, _ in kept])
        return replace(kept[0][0], labels=movement.join(pieces, [s[dim] for _, s in kept], dim))

    def _tie_sources(self, flows: list[Flow]) -> None:
        sources = [flow.source for flow in flows if flow.source is not None]
        self.ties += [(sources[0], other) for other in sources[1:] if other != sources[0]]

    def _by_rule(self, event: Event, rule: Rule, flows: list[Flow], plain: Flow) -> list[Flow]:
        """`_through`, for an op whose Rule relates the dims of its operands."""
        name = event.name or getattr(event.op, "__name__", "an op")
        space = FactorSpace(rule, event)
        sources = {flow.source.name for flow in flows if flow.source and flow.labels is not None}
        flows = [self._enter(space, index, flow, name) for index, flow in enumerate(flows)]
        operands = [flow for index, flow in enumerate(flows) if index != rule.addend]
        weights = [flow for flow in operands if flow.is_weight and flow.indices]
        if rule.product and weights and len(operands) > 1:
            # If both operands are weights, the left one is learned data, such as position vectors.
            result = self._weighted(space, flows, weights[-1], plain)
        else:
            result = self._combined(space, flows, plain, name)
            if result.labels is not None:
                self.feeds_heads |= sources
        return [
            _leaving(space, result, index)
            for index in range(min(len(rule.outputs), len(event.outputs)))
        ]

    def _enter(self, space: FactorSpace, index: int, flow: Flow, name: str) -> Flow:
        """The flow over the op's factors, after joining what the op needs on one rank."""
        whole = [dim for dim, factor in enumerate(space.rule.inputs[index]) if factor is None]
        flow = self._join_along(flow, whole, f"{name} needs its output whole")
        for dim, factor in enumerate(space.rule.inputs[index]):
            if flow.labels is not None and flow.labels.shape[dim] > space.groups.get(factor, inf):
                grouped = flow.labels.unflatten(dim, (space.groups[factor], -1))
                self.units.join(grouped, first_along(grouped, [dim + 1]))
        kept = {k: v for k, v in flow.indices.items() if not set(varying(v)) & set(whole)}
        return replace(
            flow,
            labels=None if flow.labels is None else space.enter(flow.labels, index),
            indices={key: space.enter(indices, index) for key, indices in kept.items()},
        )

    def _join_along(self, flow: Flow, dims: Sequence[int], cause: str) -> Flow:
        if flow.labels is None or not set(dims) & set(varying(flow.labels)):
            return flow
        self.units.join(flow.labels, first_along(flow.labels, dims))
        labels = self.units.present(flow.labels)
        return replace(flow, labels=labels) if labels.numel() > 1 else self._need_whole(flow, cause)

    def _follow(self, flow: Flow, others: Sequence[Flow]) -> None:
        if flow.labels is not None and flow.source is not None:
            for key, indices in (item for other in others for item in other.indices.items()):
                if set(varying(indices)) & set(varying(flow.labels)):
                    self.constraints.append(Constraint(key, indices, flow.labels, flow.source))

    def _weighted(self, space: FactorSpace, flows: list[Flow], weight: Flow, plain: Flow) -> Flow:
        """A product of activations and one weight closes a region, passes one on, or opens one."""
        position = next(index for index, flow in enumerate(flows) if flow is weight)
        own = space.only_in(position)
        summed = [key for key, v in weight.indices.items() if set(varying(v)) & set(space.summed)]
        outputs = [key for key, v in weight.indices.items() if set(varying(v)) <= own]
        if summed and outputs and summed[0].name == outputs[0].name:
            self.matrices.setdefault(outputs[0].name, (summed[0].dim, outputs[0].dim))
        flow = next((flow for flow in flows if flow.labels is not None), Flow())
        if flow.labels is not None and (opener := flow.source) is not None:
            if not set(varying(flow.labels)) <= set(space.summed):
                flow = self._join_along(flow, space.summed, "a product needs its output whole")
                self._follow(flow, flows)
                return replace(flow, indices={})
            if not flow.normalized:
                self._follow(flow, [weight])
                self.closed.add(opener)
                return replace(plain, source=flow.source, closings=plain.closings + 1)
            self._need_whole(flow, "its output is normalised as a whole")
        batched = [k for k in weight.indices if k not in summed and not space.rule.groups]
        source = next((key for key in outputs + batched if key not in self.failed), None)
        if source is None:
            return plain
        if source not in self.sources:
            self.sources[source] = self.units.new_atoms(self.shapes[source.name][source.dim])
        result = replace(plain, labels=self.sources[source][weight.indices[source]], source=source)
        self._follow(result, [flow for flow in flows if flow is not weight])
        return result

    def _combined(self, space: FactorSpace, flows: list[Flow], plain: Flow, name: str) -> Flow:
        """Handles any other op, by joining the labels that it combines."""
        attends = space.rule.product or "attention" in name
        if "attention" in name or "softmax" in name:
            self._attending.update(flow.source for flow in flows if flow.source)
        if space.rule.product:
            flows = [self._batch_only(space, flow, name) for flow in flows]
        if name in ("add", "add_"):
            flows = self._without_residuals(space.event, flows)
        if name.rstrip("_") in ("add", "mul", "addcmul"):
            flows = self._without_modulations(space.event, flows)
        if space.event.in_place and flows[0].labels is None:
            flows = [
                self._need_whole(flow, f"{name} writes its output to a whole tensor")
                for flow in flows
            ]
        labelled = sorted(
            (f for f in flows if f.labels is not None), key=lambda f: -_count(f.labels)
        )
        if not labelled:
            return self._unlabelled(space, flows, plain, name)
        result = replace(labelled[0], closings=plain.closings, indices={})
        for other in labelled[1:]:
            result = self._merged(result, other, attends)
        if result.labels is not None and set(varying(result.labels)) <= set(space.summed):
            return replace(plain, normalized=True)
        result = self._join_along(result, space.summed, f"{name} needs its output whole")
        self._follow(result, flows)
        return replace(result, normalized=not attends and any(flow.normalized for flow in flows))

    def _unlabelled(self, space: FactorSpace, flows: list[Flow], plain: Flow, name: str) -> Flow:
        """The flow out of an op that no region reaches. It may still count as a weight."""
        picks = name in ("index", "index_select") and len(space.event.outputs[0].shape) > 2
        learned = [flow for flow in flows if flow.learned]
        indices = {key: value for flow in learned for key, value in flow.indices.items()}
        if space.rule.product or not all(flow.indices or flow.is_weight for flow in learned):
            indices = flows[0].indices if name in ("index", "index_select") else {}
        shapes = [v.shape for f, v in zip(flows, space.event.inputs, strict=True) if f.is_weight]
        masked = len(shapes) == len(learned) and space.event.outputs[0].shape in shapes
        scaled = masked or all(flow.is_weight for flow in flows)
        return replace(
            plain,
            source=learned[0].source if len(learned) == 1 else None,
            indices={k: v for k, v in indices.items() if not set(varying(v)) & set(space.summed)},
            is_weight=scaled or (picks and flows[0].is_weight),
            normalized=not space.summed and all(flow.normalized for flow in learned),
        )

    def _batch_only(self, space: FactorSpace, flow: Flow, name: str) -> Flow:
        """In a product of activations, labels on a batch dim are heads, and heads stay whole."""
        dims = [] if flow.labels is None else varying(flow.labels)
        others = [dim for dim in dims if dim not in space.shared or dim in space.summed]
        joined = others if len(others) < len(dims) else space.summed
        return self._join_along(flow, joined, f"{name} needs its output whole")

    def _merged(self, finer: Flow, other: Flow, attends: bool) -> Flow:
        """Joins the units of two flows that an op combines. `finer` has at least as many."""
        if (
            finer.labels is None
            or other.labels is None
            or finer.source is None
            or other.source is None
        ):
            return finer
        few = _count(other.labels) < min(self.parts, _count(finer.labels))
        if few and attends and other.source.name != finer.source.name:
            self._need_whole(other, "it has fewer key/value heads than there are ranks")
            return finer
        self._tie_sources([finer, other])
        self.units.join(finer.labels, other.labels)
        joined = replace(finer, labels=self.units.present(finer.labels))
        return (
            joined
            if _varies(joined.labels)
            else self._need_whole(joined, "its output is mixed as a whole")
        )

    def _without_residuals(self, event: Event, flows: list[Flow]) -> list[Flow]:
        """Keeps the residual stream whole: a region ends where its result is added to it."""
        if len(flows) != 2 or event.inputs[0].shape != event.inputs[1].shape:
            return flows
        flows = [*flows]
        for index in (0, 1):
            flow, other = flows[index], flows[1 - index]
            if flow.labels is None:
                continue
            by_feature = varying(flow.labels) == [flow.labels.ndim - 1]
            is_whole = other.labels is None and other.learned and not other.is_weight
            comes_back = flow.source in self.closed and other.closings > flow.closings
            if is_whole and other.source is not None and self._is_bottleneck(other.source):
                self.feeds_heads.add(other.source.name)
                self.failed[other.source] = "it is the narrow side of a low-rank adapter"
            elif (is_whole and by_feature) or comes_back:
                flows[index] = self._need_whole(flow, "its output joins a residual stream")
        return flows

    def _without_modulations(self, event: Event, flows: list[Flow]) -> list[Flow]:
        """Gathers a scale or shift of the features, so that the tensor it acts on stays whole."""
        full = event.outputs[0].shape
        pairs = list(zip(flows, event.inputs, strict=True))
        if not any(
            flow.labels is None and flow.learned and not flow.is_weight and value.shape == full
            for flow, value in pairs
            if not flow.indices
        ):
            return flows

        def modulates(flow: Flow, shape: tuple[int, ...]) -> bool:
            dims = [] if flow.labels is None else varying(flow.labels)
            scales_features = event.name.startswith("mul") and dims == [len(full) - 1]
            return len(dims) == 1 and (prod(shape) < prod(full) or scales_features)

        return [
            self._need_whole(flow, "its output modulates a whole tensor")
            if modulates(flow, value.shape)
            else flow
            for flow, value in pairs
        ]

    def _is_bottleneck(self, source: ParamDim) -> bool:
        shape, dims = self.shapes[source.name], self.matrices.get(source.name)
        return dims is not None and 2 * shape[source.dim] < shape[dims[0]]


def _leaving(space: FactorSpace, flow: Flow, index: int) -> Flow:
    labels = None if flow.labels is None else space.leave(flow.labels, index)
    indices = {key: space.leave(value, index) for key, value in flow.indices.items()}
    return replace(flow, labels=labels, indices=indices)


def _varies(labels: Tensor | None) -> bool:
    return labels is not None and labels.numel() > 1


def _count(labels: Tensor | None) -> int:
    return 0 if labels is None else len(labels.unique())


def analyse(trace: Trace, shapes: dict[str, tuple[int, ...]], parts: int) -> Analysis:
    failed: dict[ParamDim, str] = {}
    feeds_heads: set[str] = set()
    for _ in range(_MAX_PASSES):
        known = len(failed)
        analysis = Analysis(parts, shapes, failed, feeds_heads=feeds_heads)
        analysis.read(trace)
        if len(failed) == known:
            break
    return analysis
