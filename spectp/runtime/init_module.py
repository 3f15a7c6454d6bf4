"""Sets a model up on every axis of the mesh, in place."""

import torch
from torch import nn

from spectp import devices, progress
from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.deferred.tensors import refuse_inside_lazy_context
from spectp.errors import ShardError, expect
from spectp.ops.grouped import register_optional_ops
from spectp.planner.make import Overrides, make_plan
from spectp.planner.plan import Plan
from spectp.runtime.guards import install_hooks
from spectp.settings import guards_enabled
from spectp.spec.mesh import DP
from spectp.spec.specs import ComputeSpec
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import Placements, group_of_tensors
from spectp.zero.experts.finding import requiring_experts
from spectp.zero.placing import check_same_everywhere
from spectp.zero.setup import refuse_independent, set_up, zero_settings
from spectp.zero.wrapper_module import Wrapper


def default_group(zero_stage: int | None) -> ProcessGroup:
    """All ranks on the data axis if a ZeRO stage is asked for, and else on the tensor axis."""
    return ProcessGroup(tp_degree=1 if zero_stage else None)


def init_module(
    module: nn.Module,
    compute_spec: ComputeSpec | None = None,
    *,
    pg: ProcessGroup | None = None,
    zero_stage: int | None = 0,
    compute_dtype: torch.dtype | None = None,
    offload: bool = False,
    mode: str = "auto",
    recursive: bool = True,
    example_inputs: object = None,
    plan: Overrides = None,
    sequence_parallel: bool = False,
    guards: bool | None = None,
) -> Plan:
    """Sets `module` up, in place, on the tensor, context and data ranks. Every rank must call it.

    Any stock optimizer then trains it, whether it was made before this call or after.

    Args:
        module: The model. Its parameters stay the same objects.
        compute_spec: How ops on the split weights compute.
        pg: The mesh. By default the model's own. If it has none, all ranks are tensor ranks, or
            data ranks if `zero_stage` is above 0.
        zero_stage: What the data and context ranks shard: nothing (0), optimizer state (1),
            gradients too (2), or parameters too (3). Every stage averages gradients. None leaves
            the data ranks independent. A model that has a higher stage already keeps it.
        compute_dtype: The dtype, such as torch.bfloat16, in which weights travel and compute. They
            are stored, and their gradients summed, in their own.
        offload: Whether master weights, gradients and optimizer state live in pinned host memory,
            and step there. The GPU keeps only the weights that ops compute with.
        mode: "auto", "row", "col" or "2.5d".
        recursive: Whether to split the parameters of submodules too.
        example_inputs: A tensor, tuple or dict on which the planner can follow the dataflow.
            Models of transformers and diffusers need none.
        plan: A Plan or its file, or overrides such as `{"*.fc1": "col", "head": "replicate"}`.
        sequence_parallel: Whether the tensor ranks also split the sequence between layers.
        guards: False drops the checks that the ranks of a tensor group have the same weights,
            inputs and random state. SPECTP_GUARDS=0 does the same.

    Returns:
        The plan for the tensor ranks.

    Raises:
        ShardError: An argument does not fit the model or the mesh. Nothing was changed.
        RankError: The ranks have different models or arguments.

    Example:
        >>> pg = spectp.ProcessGroup(tp_degree=2)  # on 8 ranks, that leaves 4 data ranks
        >>> spectp.init_module(model, pg=pg, zero_stage=3, compute_dtype=torch.bfloat16)
    """
    refuse_inside_lazy_context()
    register_optional_ops()
    expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
    module = module.module if isinstance(module, Wrapper) else module
    own = group_of_tensors(module.parameters()) if isinstance(module, nn.Module) else None
    pg = pg or own or default_group(zero_stage)
    guards = guards_enabled(guards)
    with propagate_errors(pg.everyone, "init_module", ShardError), progress.clock("planning"):
        settings = None if zero_stage is None else zero_settings(zero_stage, compute_dtype, offload)
        made = make_plan(
            module,
            pg.tp_world_size(),
            compute_spec,
            mode=mode,
            depth=pg.mesh.depth,
            recursive=recursive,
            example_inputs=example_inputs,
            plan=plan,
            sequence_parallel=sequence_parallel,
        )
        with requiring_experts([module], pg):
            if settings is None:
                refuse_independent(module, pg, compute_dtype, offload)
    specs = {name: (entry.spec, entry.compute) for name, entry in made.items()}
    check_same_everywhere(module, pg, specs, settings)
    if made.depth is not None and made.depth != pg.mesh.depth:
        pg = pg.with_depth(made.depth)
    devices.match_module(module)
    adopt_all(module.modules() if recursive else [module])
    placements: Placements = {
        parameter: (made.layout(name), made[name].compute)
        for name, parameter in module.named_parameters(recurse=recursive)
        if isinstance(parameter, SpecParameter) or made.layout(name)
    }
    if settings is None:
        equal_over = pg.replica if guards else None
    else:
        equal_over = pg.everyone if guards else pg.axis(DP)
    set_up(module, pg, placements, settings, equal_over, recursive)
    install_hooks(module, pg, guards)
    progress.logger.info("%s is on %s, with %s:\n%s", type(module).__name__, pg, settings, made)
    return made
