"""Splits a model in place."""

import zlib
from functools import partial
from typing import Any

from torch import nn

from spectp import backends, devices
from spectp.comm.agreement import dissenters, failing_together
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.deferred.tensors import DeferredTensor, refuse_inside_lazy_context
from spectp.errors import RankError, ShardError, expect
from spectp.ops.products import register_optional_ops
from spectp.plan.plan import Plan
from spectp.planner.make import Overrides, make_plan
from spectp.quantized.converting import with_parts
from spectp.quantized.finding import stored_tensors
from spectp.runtime.guards import install_hooks
from spectp.runtime.placing import place_parameters
from spectp.settings import guards_enabled
from spectp.spec.mesh import DP
from spectp.spec.specs import ComputeSpec
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.keys import RECIPES
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.wrapper import layout_of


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
    with failing_together(pg.everyone, "init_module", ShardError):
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
    devices.settle(module)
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


def agree_on_kernels(module: nn.Module, pg: ProcessGroup) -> None:
    exchange = partial(pg.everyone.exchange_json, "the speed of kernels")
    made = [weight for weight in module.parameters() if not isinstance(weight, DeferredTensor)]
    if backends.choose_kernels(made, map(local_tensor, stored_tensors(made)), exchange):
        RECIPES.clear()


def _refuse_data_split(parameters: dict[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if any(layout_of(tensor).on(DP) for tensor in stored_tensors([parameter])):
            raise ShardError(
                f"{name!r} is split on the data axis: call init_module before ShardedModel"
            )


def check_same_everywhere(module: nn.Module, pg: ProcessGroup, specs: dict[str, Any]) -> None:
    """Raises on every rank unless all have the same tensors, with the same specs."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    lines = [f"{name}: {list(t.shape)}, {t.dtype}, {specs.get(name, '')}" for name, t in tensors]
    everyone = pg.everyone
    own_sum = zlib.crc32("\n".join(lines).encode()).to_bytes(4, "big")
    sums = everyone.exchange("compare models", own_sum)
    if others := dissenters(everyone, sums):
        listed = everyone.exchange_json("compare models", lines)
        rank = next(rank for rank, crc in enumerate(sums) if crc != sums[0])
        pairs = zip([*listed[0], "nothing more"], [*listed[rank], "nothing more"], strict=False)
        first, other = next(pair for pair in pairs if pair[0] != pair[1])
        raise RankError(
            f"the model or its plan differs between rank 0 and {others}.\n  rank 0: {first}\n"
            f"  rank {rank}: {other}\nBuild the same model and pass the same "
            "arguments on every rank"
        )
