"""Turns a View or a Reshape into layouts. It passes with no communication, or not at all."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

from torch import Tensor

from spectp._torch import guard_or_false
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split, count_before
from spectp.tensor.lazy_view import described
from spectp.tensor.meta import Meta
from spectp.tensor.rules import Reshape, View

# The results' Metas, and what to call in place of the op, whose arguments may not fit a shard.
Solved = tuple[list[Meta], Callable[..., Any] | None]


def solve_view(rule: View | Reshape, meta: Meta, results: Any) -> Solved | None:
    """`results` is what the op makes of a placeholder."""
    if isinstance(rule, Reshape):
        return _reshape(meta, results)
    likes = [results] if isinstance(results, Tensor) else results
    if not meta.layout.dims <= set(rule.dims):
        return None
    metas, indices = [], []
    for like, slices in zip(likes, rule.slices_of([like.shape for like in likes]), strict=True):
        windows = {d: _bounds(slices[d], meta.shape[d]) for d in meta.layout.dims & slices.keys()}
        splits = []
        for axis, dim, cut in meta.layout.splits:
            if dim in windows and cut.coarsened(windows[dim][2]) is None:
                return None
            cut = cut.window(*windows[dim]) if dim in windows else cut
            splits.append(Split(axis, rule.dims.index(dim), cut))
        metas.append(described(like, meta, layout=Layout.of(splits, meta.layout.partial)))
        if windows:
            indices.append(_local_index(meta, slices, windows))
    if rule.expands:
        return metas, lambda local, *_, **__: local.expand(metas[0].local_shape)
    if not indices:
        return metas, None

    def slice_shard(local: Tensor, *_: object, **__: object) -> Any:
        views = [
            local[index].view(new.local_shape) for index, new in zip(indices, metas, strict=True)
        ]
        return views[0] if is_single else views

    is_single = isinstance(results, Tensor)
    return metas, slice_shard


def _bounds(part: slice, size: int) -> tuple[int, int, int]:
    """`slice.indices`, which would fix a symbolic size to its present value."""

    def clamped(index: int | None, default: int) -> int:
        return default if index is None else max(index + size, 0) if index < 0 else min(index, size)

    return clamped(part.start, 0), clamped(part.stop, size), part.step or 1


def _local_index(
    meta: Meta, slices: Mapping[int, slice], windows: Mapping[int, tuple[int, int, int]]
) -> tuple[slice, ...]:
    """What picks this rank's part of the slices out of its shard."""
    index = [slices.get(dim, slice(None)) for dim in range(len(meta.shape))]
    for dim, (start, stop, step) in windows.items():
        owned = meta.layout.ranges(dim, meta.shape[dim], meta.pg.mesh, meta.pg.rank())
        phase = start % step  # every run begins at a multiple of the step
        first, last = count_before(owned, start - phase), count_before(owned, stop)
        index[dim] = slice(first + phase, last, step)
    return tuple(index)


def _reshape(meta: Meta, like: Tensor) -> Solved | None:
    splits = [_reshaped(split, meta.shape, like.shape) for split in meta.layout.splits]
    if any(split is None for split in splits):
        return None
    samples = 1 if like.ndim != 2 else meta.shape[0] if len(meta.shape) > 2 else meta.samples
    layout = Layout.of(filter(None, splits), meta.layout.partial)
    new = described(like, meta, layout=layout, samples=samples)
    return [new], lambda local, *_, **__: local.view(new.local_shape)


def _reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> Split | None:
    """`split` after a reshape, if an element's owner still depends on a single dim."""
    cut, inner = split.cut, prod(old[split.dim + 1 :])
    if guard_or_false(prod(old) == 0):
        # An empty tensor has no elements to follow, so only an unchanged tail keeps its split.
        dim = split.dim + len(new) - len(old)
        same = dim >= 0 and tuple(new[dim:]) == tuple(old[split.dim :])
        return split._replace(dim=dim) if same else None
    if len(cut.runs) == 1:  # one rank has it all, so any dim would do: take the one in its place
        outer = prod(old[: split.dim])
        ones = [d for d, size in enumerate(new) if size == cut.size and prod(new[:d]) == outer]
        later = [d for d in range(len(new)) if prod(new[: d + 1]) > outer]
        dim = (ones + later + [len(new) - 1])[0]
        owner = cut.runs[0][0]
        return (
            Split(split.axis, dim, Cut.from_runs(cut.parts, [(owner, new[dim])])) if new else None
        )
    flat = cut.unit.scaled(inner)
    for dim in reversed(range(len(new))):  # the innermost dim that holds whole periods
        step = prod(new[dim + 1 :])
        if new[dim] * step % flat.size == 0:
            unit = flat.coarsened(step)
            repeat = new[dim] * step // flat.size
            return None if unit is None else Split(split.axis, dim, unit.tiled(repeat))
    return None
