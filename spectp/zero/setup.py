"""The one way into the engine: it lays a model's parameters out, in place, and manages them."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from spectp import devices
from spectp.comm.agreement import new_serial
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.deferred.materialize import refuse_lazy_memory_ties
from spectp.errors import ShardError, expect
from spectp.quantized.converting import with_parts
from spectp.quantized.finding import quantized_weights, stored_tensors, warn_of_unknown
from spectp.tensor.aliasing import held_tensors
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import Placements, group_of_tensors, placement
from spectp.tensor.wrapper import layout_of
from spectp.zero import all_gather
from spectp.zero.engine import Engine
from spectp.zero.experts import layer as expert_layers
from spectp.zero.experts.finding import find_experts
from spectp.zero.interrupted_steps import STEPS, watch_loads
from spectp.zero.model_state import ModelState, model_state, remove_hooks
from spectp.zero.optimizer_step import watch_optimizers
from spectp.zero.param_state import ZeroSettings, is_sharded
from spectp.zero.placing import agree_on_kernels, check_same_everywhere, place_parameters
from spectp.zero.storage import mark_memory_ties, mark_offloaded, storage_layouts


def zero_settings(
    stage: int, compute_dtype: torch.dtype | None = None, offload: bool = False
) -> ZeroSettings:
    """Checks a user's arguments."""
    if type(stage) is not int or not 0 <= stage <= 3:
        raise ShardError(f"zero_stage must be 0, 1, 2 or 3, not {stage!r}")
    is_float = isinstance(compute_dtype, torch.dtype) and compute_dtype.is_floating_point
    if compute_dtype is not None and not is_float:
        raise ShardError(f"compute_dtype must be a floating point dtype, not {compute_dtype!r}")
    if type(offload) is not bool:
        raise ShardError(f"offload must be True or False, not {offload!r}")
    return ZeroSettings(stage, compute_dtype, offload=offload)


def data_group(parameters: Iterable[Tensor], pg: ProcessGroup | None) -> ProcessGroup:
    """The group given, else the model's, else every rank on the data axis."""
    expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
    own = group_of_tensors(parameters)
    if own is not None and pg is not None and not own.mesh.has_replicas_like(pg.mesh):
        raise ShardError(f"the model is on {own}, not on {pg}: use one group for both")
    if own is not None and (pg is None or pg.mesh.depth != own.mesh.depth):
        return own  # it may be the same ranks as a grid
    return pg or ProcessGroup(tp_degree=1)


def refuse_independent(
    module: nn.Module, pg: ProcessGroup, compute_dtype: torch.dtype | None, offload: bool
) -> None:
    """Raises unless `zero_stage=None` is possible."""
    if pg.mesh.ep > 1 and find_experts(module):
        raise ShardError(
            "zero_stage=None leaves the data ranks independent, but with ep_degree they share "
            "their experts: pass a stage, or leave ep_degree out"
        )
    has_split = any(layout_of(t).is_data_parallel for t in stored_tensors(module.parameters()))
    if has_split or compute_dtype is not None or offload:
        raise ShardError(
            "zero_stage=None leaves the data ranks independent, which rules out ZeRO's shards, "
            "a compute_dtype and offload: pass a stage, or start from a model that is not set up"
        )


def _at_least_as_before(module: nn.Module, settings: ZeroSettings) -> ZeroSettings:
    """A second call, or one on a module around a model, never lowers the stage."""
    earlier = [state.settings for state in map(model_state, module.modules()) if state]
    earlier += [state.settings for state in map(Engine.state_of, module.parameters()) if state]
    stage = max(one.stage for one in (settings, *earlier))
    dtype = next((one.compute_dtype for one in (settings, *earlier) if one.compute_dtype), None)
    bucket = all_gather.SMALL_ELEMENTS if stage == 3 else settings.bucket_elements
    offload = any(one.offload for one in (settings, *earlier))
    return replace(
        settings, stage=stage, compute_dtype=dtype, offload=offload, bucket_elements=bucket
    )


def set_up(
    module: nn.Module,
    pg: ProcessGroup,
    placements: Placements,
    settings: ZeroSettings | None,
    equal_over: Axis | None,
    recursive: bool = True,
) -> None:
    """A collective. `placements` has the tensor layouts, to which `settings` add ZeRO's.

    The ranks of `equal_over` get the first one's values. Without `settings`, the engine leaves the
    model alone.
    """
    STEPS.abort_ended_steps()
    watch_optimizers()
    watch_loads(module)
    mark_memory_ties(held_tensors(module))
    experts = find_experts(module) if pg.mesh.ep > 1 and recursive else []
    shares = expert_layers.place_experts(experts, placements, pg)
    placements = with_parts(module, placements, pg, recursive)
    named: dict[Tensor, str] = {p: name for name, p in module.named_parameters(recurse=recursive)}
    if settings is not None:
        settings = replace(_at_least_as_before(module, settings), has_experts=bool(experts))
        mark_offloaded(named, settings)
        planned = {tensor: layout for tensor, (layout, _) in placements.items()}
        for tensor, layout in storage_layouts(named, planned, pg, settings).items():
            placements[tensor] = layout, placements.get(tensor, placement(tensor)[1:])[1]
    if any(parameter.device.type == devices.kind() for parameter in named):
        pg.connect_devices()
    place_parameters(module, placements, pg, equal_over, recursive)
    has_shards = any(map(is_sharded, stored_tensors(named)))
    if settings is not None and settings.stage == 3 and has_shards:
        weights = quantized_weights(module, recursive)
        warn_of_unknown(one for one in weights if not isinstance(one.weight, SpecParameter))
    if pg.replica.size > 1 or has_shards:
        agree_on_kernels(module, pg)
    for sub in module.modules() if recursive else [module]:
        remove_hooks(sub)
        expert_layers.remove(sub)
    for parameter in named:
        if isinstance(parameter, SpecParameter):
            parameter._is_independent = settings is None
        if settings is None:
            Engine.release(parameter)
    has_peers = pg.mesh.degree(pg.mesh.data_axes.reduce) > 1
    if settings is not None and (has_peers or settings.casts_or_offloads):
        Engine.of(pg).manage(named, settings)
        state = ModelState(module, pg, settings, serial := new_serial(pg.everyone))
        expert_layers.install(experts, shares, pg, serial)
        state.install(module)
        state.serve(module)


def set_up_data_axes(
    module: nn.Module, pg: ProcessGroup | None, settings: ZeroSettings, synchronize: bool = True
) -> ProcessGroup:
    """`set_up` for a model that keeps the tensor layouts it has. Returns its group."""
    expect(module, nn.Module, "expected an nn.Module")
    pg = data_group(module.parameters(), pg)
    refuse_lazy_memory_ties(module)
    check_same_everywhere(module, pg, {}, settings)
    devices.match_module(module)
    adopt_all(module.modules())
    placements: Placements = {
        parameter: (placement(parameter)[1].unsharded, placement(parameter)[2])
        for parameter in module.parameters()
        if isinstance(parameter, SpecParameter)
    }
    set_up(module, pg, placements, settings, pg.everyone if synchronize else None)
    return pg
