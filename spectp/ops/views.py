"""Views. Each either passes through with no communication, or becomes a lazy view."""

from collections.abc import Callable, Sequence
from math import prod
from operator import methodcaller
from typing import Any

import torch

from spectp import _torch
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split, intersect
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.meta import Meta, describe
from spectp.tensor.redistribute import assemble, shard_of
from spectp.tensor.registry import HANDLERS, Step, handler_for, new_memo, remember
from spectp.tensor.steps import ViewStep

aten = torch.ops.aten
# A view's layout, and what to call on the shard; None if the shard only needs the new shape.
View = tuple[Layout, Callable[..., Any] | None]

# The layouts that slices came from, so that their gradients can return to the same ranks.
_slice_origins = new_memo()


def _view_op(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers `derive(meta, result on meta tensors, *arguments)`, which gives Views or None."""

    def register(derive: Callable[..., Any]) -> Callable[..., Any]:
        def handler(op: _torch.Op, tensor: Any, *args: Any, **kwargs: Any) -> Step | None:
            meta: Meta = tensor._meta
            like = op(meta.placeholder(), *args, **kwargs)
            single = isinstance(like, torch.Tensor)
            views = derive(meta, like, *args, **kwargs)
            views, likes = ([views], [like]) if single else (views, like)
            if views is None or None in views:
                return None
            steps = []
            for (layout, function), out in zip(views, likes, strict=True):
                new = describe(
                    meta.pg, out.shape, out.stride(), out.dtype, meta.device, layout, meta.compute
                )
                reshape = "expand" if op is aten.expand.default else "view"
                steps.append((function or methodcaller(reshape, new.local_shape), new))
            return ViewStep(steps, single)

        HANDLERS.update({overload: handler for op in ops for overload in _torch.overloads(op)})
        return derive

    return register


def _moved(layout: Layout, new_dim: Callable[[int], int]) -> Layout:
    return Layout.of((s._replace(dim=new_dim(s.dim)) for s in layout.splits), layout.partial)


@_view_op(aten.detach.default, aten.alias.default)
def _alias(meta: Meta, like: torch.Tensor) -> View:
    return meta.layout, torch.Tensor.detach


@_view_op(aten.permute.default)
def _permute(meta: Meta, like: torch.Tensor, dims: Sequence[int]) -> View:
    order = [dim % like.ndim for dim in dims]
    return _moved(meta.layout, order.index), methodcaller("permute", order)


@_view_op(aten.transpose.int, aten.t.default)
def _transpose(meta: Meta, like: torch.Tensor, first: int = 0, second: int = -1) -> View:
    swap = {first % max(like.ndim, 1): second % max(like.ndim, 1)}
    swap |= {new: old for old, new in swap.items()}
    layout = _moved(meta.layout, lambda dim: swap.get(dim, dim))
    return layout, methodcaller("transpose", first, second)


@_view_op(aten.unsqueeze.default)
def _unsqueeze(meta: Meta, like: torch.Tensor, new: int) -> View:
    layout = _moved(meta.layout, lambda dim: dim + (dim >= new % like.ndim))
    return layout, methodcaller("unsqueeze", new)


@_view_op(aten.expand.default)
def _expand(meta: Meta, like: torch.Tensor, *_: Any, **__: Any) -> View | None:
    layout = _moved(meta.layout, lambda dim: dim + like.ndim - len(meta.shape))
    grows = any(like.shape[split.dim] != split.cut.size for split in layout.splits)
    return None if grows else (layout, None)


def reshaped(split: Split, old: Sequence[int], new: Sequence[int]) -> Split | None:
    """`split` after a reshape, if an element's owner still depends on a single dim."""
    cut, inner = split.cut, prod(old[split.dim + 1 :])
    if not prod(old):  # nothing to tell by: only a dim that keeps its place from the end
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
    flat = Cut.from_runs(cut.parts, cut.runs).scaled(inner)
    for dim, size in enumerate(new):
        step = prod(new[dim + 1 :])
        if size * step % flat.size == 0 and (unit := flat.coarsened(step)) is not None:
            return Split(split.axis, dim, unit.tiled(size * step // flat.size))
    return None


@_view_op(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
def _reshape(meta: Meta, like: torch.Tensor, *_: Any) -> View | None:
    splits = [reshaped(split, meta.shape, like.shape) for split in meta.layout.splits]
    if None in splits:
        return None
    return Layout.of(filter(None, splits), meta.layout.partial), None


@_view_op(aten.view_as_complex.default)
def _as_complex(meta: Meta, like: torch.Tensor) -> View | None:
    return None if like.ndim in meta.layout.dims else (meta.layout, torch.view_as_complex)


@_view_op(aten.view_as_real.default)
def _as_real(meta: Meta, like: torch.Tensor) -> View:
    return meta.layout, torch.view_as_real


@_view_op(aten.select.int)
def _select(meta: Meta, like: torch.Tensor | None, dim: int, index: int) -> View | None:
    dim %= len(meta.shape)
    if dim in meta.layout.dims:
        return None
    return _moved(meta.layout, lambda d: d - (d > dim)), methodcaller("select", dim, index)


@_view_op(aten.unbind.int)
def _unbind(meta: Meta, likes: Sequence[torch.Tensor], dim: int = 0) -> list[View | None]:
    return [_select(meta, None, dim, index) for index in range(len(likes))]


def _local_slice(meta: Meta, dim: int, start: int, stop: int, step: int) -> tuple[Any, ...] | None:
    """The index that picks this rank's part of `[start:stop:step]` out of its shard."""
    cuts = [split.cut for split in meta.layout.splits if split.dim == dim]
    if step > 1 and any(cut.coarsened(step) is None for cut in cuts):
        return None
    owned = meta.layout.ranges(dim, meta.shape[dim], meta.pg.mesh, meta.pg.rank())

    def before(index: int) -> int:
        return sum(length for _, length in intersect(owned, [(0, index)]))

    phase = start % step  # every run begins at a multiple of the step
    return (*[slice(None)] * dim, slice(before(start - phase) + phase, before(stop), step))


@_view_op(aten.slice.Tensor)
def _slice(
    meta: Meta,
    like: torch.Tensor | None,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> View | None:
    dim %= len(meta.shape)
    start, stop, _ = slice(start, end).indices(meta.shape[dim])
    index = _local_slice(meta, dim, start, stop, step)
    if index is None:
        return None
    splits = (
        s._replace(cut=s.cut.window(start, stop, step)) if s.dim == dim else s
        for s in meta.layout.splits
    )
    layout = Layout.of(splits, meta.layout.partial)
    if dim in layout.dims:
        remember(_slice_origins, (meta.shape, dim, start, stop, step, layout), meta.layout)
    if step > 1:
        return layout, methodcaller("__getitem__", index)
    first, last, _ = index[-1].indices(meta.local_shape[dim])
    return layout, methodcaller("narrow", dim, first, max(0, last - first))


@_view_op(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(meta: Meta, likes: Sequence[torch.Tensor], _: Any, dim: int = 0) -> list[View | None]:
    views, start = [], 0
    for like in likes:
        views.append(_slice(meta, None, dim, start, start + like.shape[dim]))
        start += like.shape[dim]
    return views


def _scattering(
    grad_layout: Layout, layout: Layout, like: Meta, sizes: Sequence[int], index: tuple[Any, ...]
) -> Step:
    """Puts a gradient, brought to `grad_layout`, at `index` of zeros that have `layout`."""
    shape = layout.local_shape(sizes, like.pg.mesh, like.pg.rank())

    def step(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        grad = shard_of(args[0], grad_layout, like.pg)
        zeros = grad.new_zeros(shape)
        zeros[index] = grad
        return assemble(zeros, layout, like.pg)

    return step


@handler_for(aten.select_backward)
def _select_backward(op: _torch.Op, grad: Any, sizes: Sequence[int], dim: int, index: int) -> Step:
    meta, dim = grad._meta, dim % len(sizes)
    layout = _moved(meta.layout, lambda d: d + (d >= dim))
    return _scattering(meta.layout, layout, meta, sizes, (*[slice(None)] * dim, index))


@handler_for(aten.slice_backward)
def _slice_backward(
    op: _torch.Op, grad: Any, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> Step | None:
    meta, dim = grad._meta, dim % len(sizes)
    start, stop, _ = slice(start, end).indices(sizes[dim])
    layout = meta.layout
    if dim in layout.dims:
        origin = _slice_origins.get((tuple(sizes), dim, start, stop, step, layout.summed))
        if origin is None:
            return None
        layout = Layout(origin.splits, layout.partial)
    whole = describe(meta.pg, tuple(sizes), (), meta.dtype, meta.device, layout, None)
    index = _local_slice(whole, dim, start, stop, step)
    return None if index is None else _scattering(meta.layout, layout, meta, sizes, index)
