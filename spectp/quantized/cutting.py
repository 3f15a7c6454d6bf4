"""Where a quantised matrix may be cut, and how its parts then are."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import lcm
from typing import NamedTuple

from spectp.quantized.formats import Parts, QuantizedFormat
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import EP, TP, Mesh
from spectp.spec.specs import ComputePattern, ComputeSpec

Steps = tuple[int | None, ...]  # for each dim of the weight; None where no cut is possible


class Fit(NamedTuple):
    layout: Layout
    compute: ComputeSpec | None
    reason: str = ""  # why that is not what was asked for


def blocks_of(format: QuantizedFormat, name: str, shape: Sequence[int]) -> dict[int, int]:
    """For each dim of the matrix that the part `name` follows, the part's own dim."""
    dims = enumerate(format.dims.get(name, ()))
    return {along: dim for dim, along in dims if along is not None and shape[dim] > 1}


def steps_of(format: QuantizedFormat, parts: Parts) -> Steps:
    steps = list(format.steps)
    for name, part in parts.items():
        for along, dim in blocks_of(format, name, part.shape).items():
            block, rest = divmod(format.shape[along], part.shape[dim])
            steps[along] = lcm(step, block) if (step := steps[along]) and not rest else None
    pairs = zip(steps, format.shape, strict=True)
    return tuple(step if step and step < size else None for step, size in pairs)


def _keeps_blocks(cut: Cut, step: int | None) -> bool:
    ends = accumulate(length for _, length in cut.all_runs[:-1])
    return step is not None and all(end % step == 0 for end in ends)


def _in_blocks(size: int, step: int, parts: int, turn: int) -> Cut:
    return Cut.rotated(-(-size // step), parts, turn).scaled(step).window(0, size)


def fit(
    shape: Sequence[int],
    steps: Steps,
    layout: Layout,
    compute: ComputeSpec | None,
    mesh: Mesh,
    turn: int = 0,
) -> Fit:
    """`layout` if it cuts between blocks; else a cut by rows, whose result is gathered.

    Rank `turn` is the first to get a block that is left over.
    """
    layout, rows = layout.without_zero.effective, len(shape) - 2
    of_columns = [split.cut for split in layout.splits if split.dim == rows + 1]
    is_served = len(of_columns) < 2 and not any(0 in cut.sizes for cut in of_columns)
    if is_served and all(_keeps_blocks(split.cut, steps[split.dim]) for split in layout.splits):
        return Fit(layout, compute if layout else None)
    of_experts = WHOLE.keeping(EP, layout)
    if (step := steps[rows]) is None:
        return Fit(of_experts, None, "it is a single block of quantised rows")
    needs_rows = of_columns and steps[rows + 1] is None
    return Fit(
        of_experts.plus(Split(TP, rows, _in_blocks(shape[rows], step, mesh.tp, turn))),
        replace(compute or ComputeSpec(ComputePattern.TP1D), output_replicate=True),
        "its format needs whole rows" if needs_rows else "the cut would divide a quantised block",
    )


def part_layout(format: QuantizedFormat, name: str, shape: Sequence[int], layout: Layout) -> Layout:
    dims, splits = blocks_of(format, name, shape), []
    for axis, along, cut in layout.splits:
        if along in dims:
            coarse = cut.coarsened(format.shape[along] // shape[dims[along]])
            assert coarse is not None
            splits.append(Split(axis, dims[along], coarse))
    return Layout.of(splits)
