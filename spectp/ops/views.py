"""Views, and the gradients of slices. A view that no layout can express becomes a lazy view."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.comm.pieces import resized
from spectp.ops.patterns import all_but, wrapped_dims
from spectp.spec.layout import Layout
from spectp.tensor.arguments import OpLike
from spectp.tensor.boundaries import reduce_partial
from spectp.tensor.redistribute import gathered
from spectp.tensor.rules import Reshape, Rule, View, methods, rule_for
from spectp.tensor.special_ops import sliced_layout
from spectp.tensor.wrapper import Sharded, assemble, layout_of

aten = torch.ops.aten


def _dim(dim: int, ndim: int) -> int:
    return wrapped_dims(dim, ndim).pop()


def _listed(first: Any, *rest: Any) -> tuple[Any, ...]:
    return tuple(first) if isinstance(first, Sequence) else (first, *rest)


def _without(dim: int, ndim: int) -> list[int]:
    return [other for other in range(ndim) if other != dim]


@rule_for(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.squeeze_.dim,
    aten.unsqueeze_.default,
    shortcuts=methods("view reshape flatten unflatten squeeze"),
)
def _reshape(op: OpLike, tensor: Tensor, *args: Any, **kwargs: Any) -> Reshape | None:
    changes_dtype = any(isinstance(one, torch.dtype) for one in (*args, *kwargs.values()))
    return None if changes_dtype else Reshape()


@rule_for(aten.detach.default, aten.alias.default, shortcuts=[Tensor.contiguous])
def _alias(op: OpLike, tensor: Tensor) -> View:
    return View(range(tensor.ndim))


@rule_for(aten.permute.default, shortcuts=[Tensor.permute])
def _permute(op: OpLike, tensor: Tensor, *dims: Any) -> View:
    return View([_dim(dim, tensor.ndim) for dim in _listed(*dims)])


@rule_for(aten.transpose.int, aten.t.default, shortcuts=methods("transpose t"))
def _transpose(op: OpLike, tensor: Tensor, first: int = 0, second: int = -1) -> View:
    first, second = _dim(first, tensor.ndim), _dim(second, tensor.ndim)
    return View([{first: second, second: first}.get(dim, dim) for dim in range(tensor.ndim)])


@rule_for(aten.unsqueeze.default, shortcuts=[Tensor.unsqueeze])
def _unsqueeze(op: OpLike, tensor: Tensor, dim: int) -> View:
    dim = _dim(dim, tensor.ndim + 1)
    return View([*range(dim), None, *range(dim, tensor.ndim)])


@rule_for(aten.expand.default, shortcuts=[Tensor.expand])
def _expand(op: OpLike, tensor: Tensor, *sizes: Any, implicit: bool = False) -> View:
    sizes = _listed(*sizes)
    dims = range(tensor.ndim - len(sizes), tensor.ndim)
    kept = [d >= 0 and size in (-1, tensor.shape[d]) for d, size in zip(dims, sizes, strict=True)]
    return View(
        [dim if stays else None for dim, stays in zip(dims, kept, strict=True)], expands=True
    )


rule_for(aten.view_as_complex.default)(lambda op, tensor: View(range(tensor.ndim - 1)))
rule_for(aten.view_as_real.default)(lambda op, tensor: View([*range(tensor.ndim), None]))


@rule_for(aten.diagonal.default)
def _diagonal(op: OpLike, tensor: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    return View([*sorted({*range(tensor.ndim)} - wrapped_dims((dim1, dim2), tensor.ndim)), None])


@rule_for(aten.unfold.default)
def _windows(op: OpLike, tensor: Tensor, dim: int, *_: object) -> View:
    return View([*(None if d == _dim(dim, tensor.ndim) else d for d in range(tensor.ndim)), None])


def _one(index: int) -> slice:
    return slice(index, None if index == -1 else index + 1)


@rule_for(aten.select.int)
def _select(op: OpLike, tensor: Tensor, dim: int, index: int) -> View:
    dim = _dim(dim, tensor.ndim)
    return View(_without(dim, tensor.ndim), {dim: _one(index)})


@rule_for(aten.slice.Tensor)
def _slice(
    op: OpLike, tensor: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> View:
    return View(range(tensor.ndim), {_dim(dim, tensor.ndim): slice(start, end, step)})


@rule_for(shortcuts=[Tensor.__getitem__])
def _basic_index(op: OpLike, tensor: Tensor, index: Any) -> View | None:
    """Describes indexing by integers, slices, None and `...` as one view."""
    items = list(index) if type(index) is tuple else [index]
    parts = [(i.start, i.stop, i.step) if type(i) is slice else (i,) for i in items]
    if not all(part is None or part is ... or type(part) is int for one in parts for part in one):
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [slice(None)] * (tensor.ndim - sum(i not in (None, ...) for i in items))
    dims: list[int | None] = []
    slices: dict[int, slice] = {}
    for item in items:
        if type(item) is not int:
            dims.append(None if item is None else len(slices))
        if item is not None:
            slices[len(slices)] = _one(item) if type(item) is int else item
    return View(dims, {dim: part for dim, part in slices.items() if part != slice(None)})


@rule_for(aten.unbind.int, shortcuts=[Tensor.unbind])
def _unbind(op: OpLike, tensor: Tensor, dim: int = 0) -> View:
    dim = _dim(dim, tensor.ndim)
    return View(_without(dim, tensor.ndim), divides=dim)


@rule_for(
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    shortcuts=methods("split chunk"),
)
def _split(op: OpLike, tensor: Tensor, sizes: Any, dim: int = 0) -> View:
    return View(range(tensor.ndim), divides=_dim(dim, tensor.ndim))


@rule_for(aten.select_backward)
def _select_backward(op: OpLike, grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Rule:
    dim = _dim(dim, len(sizes))

    def on_shard(grad: Tensor, *_: object) -> Tensor:
        return op(grad, [*grad.shape[:dim], sizes[dim], *grad.shape[dim:]], dim, index)

    dims = all_but(dim, len(sizes))
    return Rule([_without(dim, len(sizes))], [dims], linear=True, local=on_shard)


@rule_for(aten.slice_backward)
def _slice_backward(op: OpLike, grad: Tensor, sizes: Sequence[int], dim: int, *bounds: int) -> Any:
    dim, kernel = _dim(dim, len(sizes)), _torch.quickest_call(op)

    def on_shard(grad: Tensor, *_: object) -> Tensor:
        return kernel(grad, resized(grad.shape, dim, sizes[dim]), dim, *bounds)

    def along_a_split(grad: Sharded, *_: object) -> Tensor:
        """Writes the gradient into zeros that are cut like the tensor that was sliced."""
        pg, origin, splits = grad._meta.pg, sliced_layout() or Layout(), []
        for split in grad._meta.layout.splits:
            old = origin.on(split.axis)
            if split.dim == dim and (old is None or old.cut.size != sizes[dim]):
                return op(gathered(grad), sizes, dim, *bounds)
            splits.append(split._replace(cut=old.cut) if old and split.dim == dim else split)
        layout = Layout.of(splits)
        shard = grad._local.new_zeros(layout.local_shape(sizes, pg.mesh, pg.rank()))
        zeros = assemble(shard, layout, pg)
        aten.slice(zeros, dim, *bounds).copy_(reduce_partial(grad))
        return zeros

    if dim in layout_of(grad).dims:
        return along_a_split
    return Rule([all_but(dim, grad.ndim)], [all_but(dim, grad.ndim)], linear=True, local=on_shard)
