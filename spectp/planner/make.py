"""Makes a plan from a mode and the user's overrides. Nothing here changes the model."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from spectp.deferred.materialize import refuse_lazy_memory_ties
from spectp.deferred.subclasses import is_foreign
from spectp.deferred.tensors import refuse_inside_lazy_context
from spectp.errors import ShardError, expect
from spectp.planner.auto import plan_by_dataflow
from spectp.planner.draft import Draft
from spectp.planner.plan import Plan
from spectp.planner.quantized import as_floats, fitted_to_blocks
from spectp.quantized.finding import Found, quantized_weights, warn_of_unknown
from spectp.spec.mesh import Mesh
from spectp.spec.specs import ComputePattern, ComputeSpec
from spectp.tensor.aliasing import held_tensors, memory_ties

MODES = ("auto", "row", "col", "2.5d")
Overrides = Plan | Mapping[str, Any] | str | os.PathLike[str] | None


def check_arguments(module: nn.Module, mode: str, compute_spec: ComputeSpec | None) -> None:
    expect(module, nn.Module, "expected an nn.Module")
    refuse_inside_lazy_context()
    if mode not in MODES:
        raise ShardError(f"unknown mode {mode!r}: choose one of {', '.join(map(repr, MODES))}")
    if not isinstance(compute_spec, ComputeSpec | None):
        raise ShardError(
            f"compute_spec must be a ComputeSpec, not {compute_spec!r}; pass pg= and mode= by name"
        )
    for name, parameter in module.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise ShardError(f"{name!r} has no shape yet: run the model once before splitting it")


def make_plan(
    module: nn.Module,
    tp_degree: int,
    compute_spec: ComputeSpec | None = None,
    *,
    mode: str = "auto",
    depth: int | None = None,
    recursive: bool = True,
    example_inputs: object = None,
    plan: Overrides = None,
    sequence_parallel: bool = False,
) -> Plan:
    """Makes the plan that `init_module` would follow, in one process. The model is not changed.

    Args:
        module: The model, which may be lazy.
        tp_degree: The number of tensor ranks to plan for.
        compute_spec: As for `init_module`.
        mode: "auto", "row", "col" or "2.5d".
        depth: The depth of the grid, for "2.5d". By default 1.
        recursive: Whether to plan for the parameters of submodules too.
        example_inputs: A tensor, tuple or dict on which the planner can follow the dataflow.
        plan: A Plan or its file, or overrides such as `{"*.fc1": "col"}`.
        sequence_parallel: Whether the tensor ranks also split the sequence between layers.

    Returns:
        The plan, which can be printed, saved, or passed to `init_module`.

    Raises:
        ShardError: An argument does not fit the model.

    Example:
        >>> spectp.make_plan(model, tp_degree=8).save("plan.json")
    """
    check_arguments(module, mode, compute_spec)
    if isinstance(plan, str | os.PathLike):
        plan = Plan.load(plan)
    expect(plan, Mapping | None, "plan must be a Plan, a dict or a path")
    on_grid = mode == "2.5d"
    mesh = Mesh(tp_degree, 1, (1 if depth is None else depth) if on_grid else None)
    compute = _compute_spec(compute_spec, mode, mesh, sequence_parallel)
    quantized = list(quantized_weights(module, recursive))
    refuse_lazy_memory_ties(module)
    ties = memory_ties(held_tensors(module))
    with as_floats(module, quantized):
        draft = Draft(module, mesh, recursive)
        if isinstance(plan, Plan):
            made = _fitted(plan, draft, compute if compute_spec or sequence_parallel else None)
        else:
            if mode in ("row", "col"):
                for sub in draft.modules.values():
                    draft.apply_mode(sub, mode)
            else:
                quiet = bool(plan) or tp_degree == 1
                plan_by_dataflow(draft, example_inputs, on_grid, quiet, quantized)
            draft.keep_whole(one.module for one in quantized if one.format is None)
            draft.keep_tied(ties)
            draft.override(plan or {})
            draft.align()
            made = draft.finish(compute, verbatim=mode != "auto")
    if split := next((name for name in ties if name in made and made.layout(name).effective), None):
        raise ShardError(
            f"{split!r} shares memory with {ties[split]!r}, and splitting would untie them: leave "
            "it whole in plan=, or use one Parameter in both places"
        )
    # An integer matrix that the user has split is a plain tensor, and no format's codes.
    quantized = [one for one in quantized if not _is_split_as_plain(one, made)]
    if tp_degree > 1:
        warn_of_unknown(quantized)
    return fitted_to_blocks(made, quantized)


def _is_split_as_plain(found: Found, plan: Plan) -> bool:
    is_plain = found.format is None and not is_foreign(found.weight) and found.name in plan
    is_matrix = is_plain and plan[found.name].shape == found.weight.shape  # and not packed
    return is_matrix and bool(plan.layout(found.name))


def _compute_spec(
    given: ComputeSpec | None, mode: str, mesh: Mesh, sequence_parallel: bool
) -> ComputeSpec:
    pattern = {None: ComputePattern.TP1D, 1: ComputePattern.TP2D}.get(
        mesh.depth, ComputePattern.TP2P5D
    )
    compute = given or ComputeSpec(pattern)
    fitting = {pattern, ComputePattern.TP2P5D} if mesh.depth else {pattern}
    if compute.pattern not in fitting:
        raise ShardError(
            f"compute_spec says {compute.pattern.name}, which contradicts mode={mode!r} "
            f"({pattern.name} on this group): leave compute_spec out, or change the mode"
        )
    if sequence_parallel and (mesh.depth or compute.output_replicate):
        raise ShardError("sequence_parallel goes with neither mode='2.5d' nor output_replicate")
    return replace(compute, sequence_parallel=True) if sequence_parallel else compute


def _fitted(plan: Plan, draft: Draft, compute: ComputeSpec | None) -> Plan:
    """Checks that a given plan fits the model. `compute`, if given, replaces its ComputeSpecs."""
    again = "make a plan for this model and group with spectp.make_plan"
    if plan.tp_degree != draft.mesh.tp:
        raise ShardError(
            f"the plan is for {plan.tp_degree} tensor ranks, not {draft.mesh.tp}: {again}"
        )
    for name, entry in plan.items():
        if name not in draft.parameters:
            raise ShardError(f"plan entry {name!r} matches no parameter of the model: {again}")
        if entry.shape != draft.parameters[name].shape:
            shape = tuple(draft.parameters[name].shape)
            raise ShardError(
                f"plan entry {name!r} has shape {entry.shape}, the parameter {shape}: {again}"
            )
        plan.layout(name)
    for name in draft.parameters:
        if name not in plan:
            raise ShardError(f"the plan has no entry for parameter {name!r}: {again}")
    if compute is None:
        return plan
    entries = dict(plan)
    for name, entry in plan.items():
        if entry.compute is not None:
            gathers = entry.compute.output_replicate or compute.output_replicate
            entries[name] = replace(entry, compute=replace(compute, output_replicate=gathers))
    return replace(plan, entries=entries)
