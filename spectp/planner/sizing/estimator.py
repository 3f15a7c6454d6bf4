"""What one rank holds and receives in a step, for any layout of one model."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.comm.buckets import BUCKET_ELEMENTS
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.layers.sequences import cut_sequences
from spectp.planner.make import make_plan
from spectp.planner.meta_kernels import real_kernels
from spectp.planner.plan import Plan
from spectp.planner.simulation import lay_out_on_meta
from spectp.planner.sizing.footprint import ExpertLayers, Footprint, Meter
from spectp.planner.sizing.layer_sampling import by_parameter
from spectp.planner.sizing.timing import Hardware, Pass, Transfer, Work, step_seconds
from spectp.spec.mesh import CP, Mesh

_ADAM_MOMENTS = 2
_ADAM_PASSES = 16  # over a parameter's bytes, reads and writes together
_TO_THE_HOST, _IN_THE_HOST = 20e9, 40e9  # bytes a second, for each rank that offloads
_UNEVEN_LOAD = 0.25  # how many more rows than the mean the busiest expert rank is taken to get
_MOST_TENSOR_RANKS, _MOST_CONTEXT_RANKS = 16, 64  # in a search: each pair takes a trace


class Degrees(NamedTuple):
    tensor: int
    context: int
    data: int
    zero_stage: int
    expert: int = 1


class Estimate(NamedTuple):
    """In bytes, for the fullest rank. The parts peak at different times, so `peak` is no sum."""

    layout: Degrees
    weights: int
    gradients: int
    optimizer: int
    activations: int
    peak: int
    traffic: int
    host: int  # what offloading keeps in host memory, which the others then leave out
    seconds: float  # of a step

    @property
    def cost(self) -> tuple[float, int, int]:
        """The sort key. A data axis multiplies the samples of a step."""
        return self.seconds / self.layout.data, self.layout.zero_stage, self.peak


class _Weights(NamedTuple):
    """The bytes of the weights on the fullest tensor rank."""

    stored: float
    trained: float
    largest: float
    largest_trained: float
    largest_unpacked: float  # of a quantised weight, as floats


class _Group(NamedTuple):
    """Weights that ZeRO shards over the same `ranks`, at a `stage`."""

    whole: _Weights
    ranks: int
    stage: int
    widening: int  # how many times as large a master weight is as the one that ops compute with

    @property
    def masters(self) -> float:
        """The trained weights, as the optimizer has them. Their gradients are as large."""
        return self.whole.trained * self.widening

    @property
    def weights(self) -> float:
        """Below stage 3, a rank keeps a whole half-precision copy beside its master weights."""
        whole = self.whole
        if self.widening == 1:
            return whole.stored * self.share(3)
        copies = whole.trained * (0 < self.stage < 3)
        return (
            (whole.stored - whole.trained) * self.share(3) + self.masters * self.share(1) + copies
        )

    def share(self, stage: int) -> float:
        """A rank's share of the state that ZeRO shards from the given stage on."""
        return 1 / self.ranks if self.stage >= stage else 1

    @property
    def buffers(self) -> float:
        """Under ZeRO, a whole gradient and a whole weight or two."""
        whole, stage = self.whole, self.stage * (self.ranks > 1)
        return whole.largest_trained * self.widening * (stage >= 2) + 2 * whole.largest * (
            stage == 3
        )

    def transfers(self, trains: bool, stride: int) -> list[Transfer]:
        """Only the gathering of updated master weights cannot overlap."""
        whole, stage = self.whole, self.stage
        gathers = whole.stored if stage == 3 else whole.trained * (stage > 0)
        parts: list[tuple[float, Pass | None]] = [
            (gathers, "forward" if stage == 3 or self.widening > 1 else None),
            (gathers * (trains and stage == 3), "backward"),
            (self.masters * (1 if stage >= 2 else 2), "backward"),
        ]
        others = (self.ranks - 1) / self.ranks
        return [
            Transfer(size * others, size / 4 / BUCKET_ELEMENTS, self.ranks, stride, beside)
            for size, beside in parts
        ]


@dataclass(eq=False)
class Estimator:
    """`model` is on the meta device, and `more` says for how many more some of its layers stand."""

    model: nn.Module
    more: dict[nn.Module, int]
    inputs: dict[str, Any]
    trains: bool
    on_gpu: bool
    packed: dict[int, float]  # by placeholder id: quantised size over float size
    plan_options: dict[str, Any]
    experts: ExpertLayers
    hardware: Hardware
    widening: int = 1  # as in `_Group`
    offloads: bool = False

    def __post_init__(self) -> None:
        self._plan, self._weights = cache(self._make_plan), cache(self._weigh)
        self.footprint = cache(self._measure)

    def _make_plan(self, tensor: int) -> Plan:
        return make_plan(self.model, tensor, **self.plan_options)

    def _weigh(self, tensor: int, of_experts: bool) -> _Weights:
        """Omitted layers count with the mean share, as uneven shares rotate over the ranks."""
        plan, more, largest = self._plan(tensor), by_parameter(self.more), [0] * 3
        stored = trained = torch.zeros(tensor).double()
        for name, parameter in self.model.named_parameters():
            if (id(parameter) in self.experts.weights) != of_experts:
                continue
            floats = torch.tensor(plan.bytes_by_rank(name)).double()
            own = floats * self.packed.get(id(parameter), 1)
            total = own + more.get(id(parameter), 0) * own.mean()
            is_trained = self.trains and parameter.requires_grad
            stored, trained = stored + total, trained + total * is_trained
            sizes = own, own * is_trained, floats * (id(parameter) in self.packed)
            largest = [
                max(most, int(size.max())) for most, size in zip(largest, sizes, strict=True)
            ]
        return _Weights(float(stored.max()), float(trained.max()), *largest)

    def _measure(self, tensor: int, context: int) -> Footprint:
        """Traces one step of the first rank, with so many tensor and context ranks."""
        plan = self._plan(tensor)
        pg = ProcessGroup.simulated(Mesh(tensor, 1, plan.depth, context))
        lay_out_on_meta(self.model, plan, pg)
        meter = Meter(self.model, self.more, self.experts)
        inputs = _torch.tree_map_only(Tensor, meter.on_meta, self.inputs)

        def forward() -> Any:
            output = self.model(**inputs)
            return _loss(output) if self.trains else output

        try:
            for module in self.model.modules():
                cut_sequences(module, pg)
            with real_kernels(self.on_gpu), torch.set_grad_enabled(self.trains):
                return meter.measure(forward, self.trains)
        except (NotImplementedError, RuntimeError) as error:
            raise ShardError(
                f"this model cannot be run without its data ({error!r:.200}). `spectp plan` with "
                "only --tp still counts its weights"
            ) from error
        finally:
            for module in self.model.modules():
                cut_sequences(module, None)

    def _groups(self, layout: Degrees) -> tuple[_Group, _Group]:
        """The ordinary weights, and a rank's experts."""
        ranks, stage, count = layout.data * layout.context, layout.zero_stage, layout.expert
        dense, experts = (self._weights(layout.tensor, flag) for flag in (False, True))
        if stage == 1 and (self.offloads or self.widening > 1):  # its gradients are sharded too
            stage = 2
        own = _Weights._make(size / count for size in experts)
        settings = stage, self.widening
        return _Group(dense, ranks, *settings), _Group(own, ranks // count, *settings)

    def _routing(self, layout: Degrees) -> tuple[float, float]:
        """The memory and the traffic that sending rows to their experts adds."""
        tensor, context, _, _, count = layout
        if count == 1:
            return 0, 0
        *_, routed, kept = self.footprint(tensor, context)
        total = sum(nbytes * layers for nbytes, layers in routed) / context
        # Each tensor rank sends a slice of the rows, there and back, and they gather those once.
        sent = 2 * (count - 1) / count / tensor + (tensor - 1) / tensor
        largest = max((nbytes for nbytes, _ in routed), default=0) / context
        return 2 * largest / tensor + _UNEVEN_LOAD * kept, total * sent * (1 + self.trains)

    def _transfers(self, layout: Degrees, routed_bytes: float) -> list[Transfer]:
        """All that a rank receives in a step: for ZeRO, for the experts, and for the traced ops."""
        tensor, context, _, _, expert = layout
        footprint, (dense, experts) = self.footprint(tensor, context), self._groups(layout)
        found = dense.transfers(self.trains, tensor) + experts.transfers(
            self.trains, tensor * expert
        )
        exchanges = sum(layers for _, layers in footprint.routed) * 2 * (1 + self.trains)
        found.append(Transfer(routed_bytes, exchanges, expert, tensor, is_all_to_all=True))
        for (axis, in_backward), nbytes in footprint.effort.received.items():
            sizes = nbytes, footprint.effort.collectives[axis, in_backward]
            found.append(
                Transfer(*sizes, context, tensor, is_all_to_all=True)
                if axis == CP
                else Transfer(*sizes, tensor, 1, "backward" if in_backward else None)
            )
        return found

    def _seconds(self, layout: Degrees, transfers: list[Transfer], stepped: float) -> float:
        effort, by_optimizer = self.footprint(*layout[:2]).effort, _ADAM_PASSES * stepped
        on_host = (2 * stepped / _TO_THE_HOST + by_optimizer / _IN_THE_HOST) * self.offloads
        by_optimizer *= not self.offloads
        work = Work(effort.flops, effort.moved, by_optimizer, transfers, self.trains)
        return step_seconds(work, self.hardware) + on_host

    def estimate(self, layout: Degrees) -> Estimate:
        """Adds the weights, gradients, optimizer state and buffers to the traced activations."""
        footprint, groups = self.footprint(*layout[:2]), self._groups(layout)
        weights = sum(
            one.whole.stored * one.share(3) if self.offloads else one.weights for one in groups
        )
        gradients = sum(one.masters * one.share(2) for one in groups)
        stepped = sum(one.masters * one.share(1) for one in groups)
        state, (rows, routed) = _ADAM_MOMENTS * stepped, self._routing(layout)
        reduced = sum(one.masters for one in groups if one.ranks > 1 and one.stage < 3)
        buffers = 2 * min(reduced, 4 * BUCKET_ELEMENTS) + max(one.buffers for one in groups) + rows
        kept = (
            [0.0] * 2 if self.offloads else [groups[0].share(2), groups[1].share(2) / layout.expert]
        )
        in_pass = footprint.peak(*(share * self.widening for share in kept)) + buffers
        in_pass += max(one.whole.largest_unpacked for one in groups)
        # A GPU's optimizer updates all tensors at once, and the CPU's one by one.
        largest = max(one.whole.largest_trained * one.share(1) for one in groups) * self.widening
        peak = weights + state + max(in_pass, gradients + (stepped if self.on_gpu else 2 * largest))
        host = (stepped + gradients + state) * self.offloads
        if self.offloads:  # the largest gradient, a shard on its way, and the buckets that leave
            leaving = max(one.whole.largest_trained for one in groups) + largest
            leaving += min(stepped, 4 * BUCKET_ELEMENTS)
            gradients, state, peak = 0, 0, weights + in_pass + leaving
        transfers = self._transfers(layout, routed)
        traffic = sum(one.nbytes for one in transfers)
        sizes = weights, gradients, state, footprint.peak(), peak, traffic, host
        return Estimate._make(
            [layout, *map(round, sizes), self._seconds(layout, transfers, stepped)]
        )

    def layouts(self, devices: int, tensor_ranks: int | None) -> list[Degrees]:
        divisors = [count for count in range(1, devices + 1) if devices % count == 0]
        tensors = [count for count in divisors if count <= _MOST_TENSOR_RANKS]
        stages = (0, 1, 2, 3) if self.trains else (0, 3)
        return [
            Degrees(tensor, replica // tensor, devices // replica, stage, expert)
            for replica in divisors
            for tensor in ([tensor_ranks] if tensor_ranks else tensors)
            if replica % tensor == 0 and replica // tensor <= _MOST_CONTEXT_RANKS
            for stage in (stages if tensor < devices else [0])
            for expert in divisors
            if devices // tensor % expert == 0 and expert <= self.experts.most
        ]


def _loss(output: object) -> Tensor:
    """The first output that needs gradients, as a scalar. A model's own loss comes first."""
    leaves = _torch.tree_leaves(output)
    first = next(leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad)
    return first.square().mean() if first.ndim else first
