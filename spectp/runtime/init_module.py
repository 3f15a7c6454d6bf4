"""Splits a model in place."""

from typing import Any

from torch import nn

from spectp import devices
from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.deferred.tensors import refuse_inside_lazy_context
from spectp.errors import ShardError, expect
from spectp.ops.products import register_optional_ops
from spectp.planner.make import Overrides, make_plan
from spectp.planner.plan import Plan
from spectp.quantized.converting import with_parts
from spectp.quantized.finding import stored_tensors
from spectp.runtime.guards import install_hooks
from spectp.settings import guards_enabled
from spectp.spec.specs import ComputeSpec
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import layout_of
from spectp.zero.placing import agree_on_kernels, check_same_everywhere, place_parameters


def init_module(
    module: nn.Module,
    compute_spec: ComputeSpec | None = None,
    *,
    pg: ProcessGroup | None = None,
    mode: str = "auto",
    recursive: bool = True,
    example_inputs: Any = None,
    plan: Overrides = None,
    sequence_parallel: bool = False,
    guards: bool | None = None,
) -> Plan:
    """Splits `module`'s parameters over the tensor ranks, in place, and returns the plan.

        model = BertForMaskedLM(config)
        init_module(model)

    Every rank must call it. `mode` is "auto", "row", "col" or "2.5d". `example_inputs` (a tensor,
    tuple or dict) lets the planner follow the dataflow; transformers models need none. `plan` is a
    Plan or its file, or overrides such as `{"*.fc1": "col", "head": "replicate"}`. `guards=False`
    (or SPECTP_GUARDS=0) drops the checks that ranks have the same weights, inputs and random state.
    """
    refuse_inside_lazy_context()
    register_optional_ops()
    expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
    own = group_of_tensors(module.parameters()) if isinstance(module, nn.Module) else None
    pg = pg or own or ProcessGroup()
    guards = guards_enabled(guards)
    with propagate_errors(pg.everyone, "init_module", ShardError):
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
        parameters = dict(module.named_parameters(recurse=recursive))
        _refuse_data_split(parameters)
    check_same_everywhere(module, pg, {name: (e.spec, e.compute) for name, e in made.items()})
    if made.depth is not None and made.depth != pg.mesh.depth:
        pg = pg.with_depth(made.depth)
    devices.match_module(module)
    adopt_all(module.modules() if recursive else [module])
    placements: Any = {
        parameter: (made.layout(name), made[name].compute)
        for name, parameter in parameters.items()
        if isinstance(parameter, SpecParameter) or made.layout(name)
    }
    placements = with_parts(module, placements, pg, recursive)
    place_parameters(module, placements, pg, pg.everyone if guards else None)
    if pg.replica.size > 1:
        agree_on_kernels(module, pg)
    install_hooks(module, pg, guards)
    return made


def _refuse_data_split(parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if any(layout_of(tensor).zero_split for tensor in stored_tensors([parameter])):
            raise ShardError(
                f"{name!r} is split on the data axis: call init_module before ShardedModel"
            )
