"""Fills a draft from the model's dataflow; without a trace, layer by layer."""

from statistics import median_low
from typing import Any

import torch
from torch import nn

from spectp.errors import warn_once
from spectp.layers.modes import modes_of
from spectp.planner.balance import Choice, choose_cuts
from spectp.planner.dataflow import Analysis, ParamDim, analyse
from spectp.planner.draft import Decision, Draft
from spectp.planner.exploring import Exploration, build_of, explore
from spectp.planner.plan import UNREACHED
from spectp.planner.quantized import block_sizes, size_ratios
from spectp.planner.trace import Trace
from spectp.quantized.finding import Found
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import COL

# A weight under this share of the median matrix is not worth collectives of its own.
_WORTHWHILE = 1 / 4
_COLLECTIONS = nn.ModuleList, nn.ModuleDict


def plan_by_dataflow(
    draft: Draft, example_inputs: object, on_grid: bool, quiet: bool, quantized: list[Found]
) -> None:
    """Traces the model, finds its regions, and enters a decision for each parameter in `draft`."""
    sizes = [p.numel() for p in draft.parameters.values() if p.ndim > 1]
    least = int(median_low(sizes or [0]) * _WORTHWHILE)
    parts = draft.mesh.side if on_grid else draft.mesh.tp
    shapes = {name: tuple(p.shape) for name, p in draft.module.named_parameters()}
    found = (
        explore(draft.module, example_inputs)
        if sizes
        else Exploration(Trace(), [], set(), set(), "")
    )
    with torch.device("cpu"):
        analysis = analyse(found.trace, shapes, parts)
        packed = size_ratios(quantized, draft.parameters)
        choices = choose_cuts(analysis, least, block_sizes(quantized), packed)
    traced = sum(p.numel() for name, p in draft.parameters.items() if name in found.traced)
    if found.problem and 2 * traced < sum(sizes) and not quiet:
        warn_once(
            f"spectp splits this model layer by layer, which is right but slower, because "
            f"{found.problem}. Pass example_inputs= to init_module"
        )
    draft.matrices = analysis.matrices
    tables, matrices = _by_module_type(draft)
    tables, matrices = tables - analysis.reached | analysis.tables, matrices | analysis.matrices
    for name, parameter in draft.parameters.items():
        choice = choices.get(name)
        if choice is None and (parameter.ndim < 2 or parameter.numel() < least):
            draft.decisions[name] = Decision(
                note="small" if parameter.ndim > 1 else "a vector outside any split region"
            )
        elif on_grid:
            _on_grid(draft, name, choice, matrices.get(name, (0, 1) if name in tables else None))
        elif choice is not None:
            closes = name in analysis.matrices and analysis.matrices[name][0] == choice.dim
            role = "col" if choice.is_source else "row" if closes else "split"
            note = "also a lookup table" if name in tables and role == "col" else ""
            draft.split(name, choice.dim, role, note, choice.cut)
        elif name in tables:
            draft.split(name, 0, "row")
        elif name in matrices:
            cause = analysis.failed.get(ParamDim(name, matrices[name][1]), "")
            whole = _serves_a_region(analysis, name) and 10 * parameter.numel() < sum(sizes)
            draft.split(name, None if whole else matrices[name][1], "col+gather", cause)
        else:
            draft.decisions[name] = Decision(note="no product or lookup uses it")
    if found.runs:
        _follow_siblings(draft, found.traced)
    for name in draft.parameters.keys() - found.reached if not found.problem else ():
        draft.decisions[name] = draft.decisions[name]._replace(note=UNREACHED)


def _serves_a_region(analysis: Analysis, name: str) -> bool:
    """Whether a narrow weight, such as an adapter, feeds a region and should be split with it."""
    inner, outer = analysis.matrices.get(name, (0, 0))
    shape = analysis.shapes[name]
    return (
        ParamDim(name, outer) in analysis.failed
        and 2 * shape[outer] <= shape[inner]
        and name in analysis.feeds_heads
        and len(shape) == 2
    )


def _on_grid(draft: Draft, name: str, choice: Choice | None, dims: tuple[int, int] | None) -> None:
    is_lookup_by_head = choice is not None and not choice.is_source and name not in draft.matrices
    if dims is not None and not is_lookup_by_head:
        draft.block(name, dims, {choice.dim: choice.cut} if choice else {})
    elif choice is not None:
        draft.decisions[name] = Decision(Layout.of([Split(COL, choice.dim, choice.cut)]), "split")


def _by_module_type(draft: Draft) -> tuple[set[str], dict[str, tuple[int, int]]]:
    """What registered module types say of their weights, for those that no trace shows."""
    tables, matrices = set(), {}
    for module in draft.modules.values():
        modes = modes_of(module)
        if modes.keys() == {"row", "col"} and getattr(module, "groups", 1) == 1:
            (key, row), (_, col) = (next(iter(modes[mode].items())) for mode in ("row", "col"))
            if isinstance(module, nn.Embedding):
                tables.add(draft.own(module)[key])
            elif row is not None and col is not None:
                matrices[draft.own(module)[key]] = row, col
    return tables, matrices


def _follow_siblings(draft: Draft, reached: set[str]) -> None:
    """An unused module, such as an idle expert, is split like a used sibling of the same build."""
    siblings: dict[str, str] = {}
    for parent in draft.modules.values():
        used: dict[tuple[Any, ...], list[str]] = {}
        children = []
        for child in parent.children() if len(draft.modules) > 1 else ():
            build, names = build_of(child), [draft.names[id(p)] for p in child.parameters()]
            if reached.intersection(names):
                used.setdefault(build, names)
            elif any(True for _ in child.children()) or isinstance(parent, _COLLECTIONS):
                children.append((build, names))
        for build, names in children:
            siblings.update(zip(names, used.get(build, ()), strict=False))
    for name in draft.parameters.keys() - reached:
        draft.decisions[name] = draft.decisions[siblings.get(name, name)]._replace(note=UNREACHED)
