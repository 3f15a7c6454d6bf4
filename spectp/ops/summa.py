"""The three SUMMA products on a q x q grid.

Rank (i, j) holds block (i, j) of each matrix. A product takes q steps; each broadcasts or reduces
one block along a row or column of the grid, so a rank never holds more than a few blocks. The
gradients of each product are the other two.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from spectp.comm.collectives import Along, transfer
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.ops.compute_spec import grid_layout
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout, Split
from spectp.spec.mesh import COL, CP, DEPTH, ROW
from spectp.tensor.arguments import OpLike
from spectp.tensor.autocast import computing_dtype
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.boundaries import reduce_partial
from spectp.tensor.float16 import partial_mm
from spectp.tensor.wrapper import Sharded, layout_of


class _Grid(NamedTuple):
    """For C[M, N] = A[M, K] B[K, N]: the axes, and the sizes of K's blocks."""

    row: Along
    col: Along
    inner: tuple[int, ...]


def _shared(along: Along, block: Tensor, source: int, shape: tuple[int, ...]) -> Tensor:
    block = block if along.rank == source else block.new_empty(shape)
    return transfer("broadcast", block, along._replace(root=source))


def _summed_at(along: Along, block: Tensor, target: int) -> Tensor:
    is_alone = along.pg.mesh.side == 1
    return block if is_alone else transfer("reduce", block, along._replace(root=target))


def _ab(a: Tensor, b: Tensor, grid: _Grid) -> Tensor:
    is_float16 = a.dtype == torch.float16
    c = a.new_zeros(a.shape[0], b.shape[1], dtype=torch.float32 if is_float16 else None)
    for step, size in enumerate(grid.inner):
        left = _shared(grid.col, a, step, (a.shape[0], size))
        right = _shared(grid.row, b, step, (size, b.shape[1]))
        c = c.add_(partial_mm(left, right)) if is_float16 else c.addmm_(left, right)
    return c


def _abt(c: Tensor, b: Tensor, grid: _Grid) -> Tensor:
    blocks = [
        _summed_at(
            grid.col, partial_mm(c, _shared(grid.row, b, step, (size, b.shape[1])).t()), step
        )
        for step, size in enumerate(grid.inner)
    ]
    return blocks[grid.col.rank]


def _atb(a: Tensor, c: Tensor, grid: _Grid) -> Tensor:
    blocks = [
        _summed_at(
            grid.row, partial_mm(_shared(grid.col, a, step, (a.shape[0], size)).t(), c), step
        )
        for step, size in enumerate(grid.inner)
    ]
    return blocks[grid.row.rank]


class _Product(torch.autograd.Function):
    """Forward: one of the three products. Backward: the other two."""

    @staticmethod
    def forward(ctx: Any, product: OpLike, left: Tensor, right: Tensor, grid: _Grid) -> Tensor:
        ctx.product, ctx.grid = product, grid
        wants_left, wants_right = ctx.needs_input_grad[1:3]
        ctx.save_for_backward(left if wants_right else None, right if wants_left else None)
        return product(left, right, grid).to(left.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        left, right = ctx.saved_tensors
        products = {
            _ab: ((_abt, grad, right), (_atb, left, grad)),
            _abt: ((_ab, grad, right), (_atb, grad, left)),
            _atb: ((_abt, right, grad), (_ab, left, grad)),
        }[ctx.product]
        wanted = zip(products, ctx.needs_input_grad[1:3], strict=True)
        grads = [_Product.apply(*one, ctx.grid) if wants else None for one, wants in wanted]
        return None, *grads, None


def _cut(tensor: Tensor, axis: str, dim: int, q: int) -> Cut:
    split = layout_of(tensor).on(axis)
    kept = split is not None and split.dim == dim % tensor.ndim
    return split.cut if split and kept else Cut.even(tensor.shape[dim], q)


def _weight_layout(rows: Cut, columns: Cut) -> Layout:
    return Layout.of([Split(ROW, 0, rows), Split(COL, 1, columns)]).effective


def _block(tensor: Tensor, layout: Layout, pg: ProcessGroup, shared: Any = frozenset()) -> Tensor:
    return to_shard(tensor, layout, pg, shared).to(computing_dtype(tensor))


def _group(a: Tensor, b: Tensor, pg: ProcessGroup | None, fits: bool) -> ProcessGroup:
    pg = pg or next((t._meta.pg for t in (a, b) if isinstance(t, Sharded)), None)
    if pg is None or pg.mesh.depth is None:
        raise ShardError("a SUMMA product needs a grid: pass pg=ProcessGroup(depth=...)")
    if not fits:
        raise ShardError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied so")
    return pg


def _times_weight(product: OpLike, a: Tensor, b: Tensor, pg: ProcessGroup) -> Tensor:
    q = pg.mesh.side
    rows, columns = _cut(b, ROW, 0, q), _cut(b, COL, 1, q)
    taken, given = (rows, columns) if product is _ab else (columns, rows)
    layout = grid_layout(a, taken, pg.mesh)
    left = _block(a, layout, pg)
    right = _block(b, _weight_layout(rows, columns), pg, layout.axes & {DEPTH, CP})
    grid = _Grid(Along(pg, ROW), Along(pg, COL), rows.sizes)
    block = _Product.apply(product, left.flatten(0, -2), right, grid)
    result = layout.plus(Split(COL, a.ndim - 1, given)).effective
    return from_shard(block.view(*left.shape[:-1], block.shape[-1]), result, pg)


def summa_ab(a: Tensor, b: Tensor, pg: ProcessGroup | None = None) -> Tensor:
    """Computes `a @ b` on a grid. Every rank must call it. It is differentiable.

    Args:
        a: An activation of shape [..., K].
        b: A weight of shape [K, N].
        pg: The grid. By default that of `a` or `b`.

    Returns:
        The product, split by batch and features.

    Raises:
        ShardError: The group has no grid, or the shapes do not fit.
    """
    fits = a.ndim >= 2 == b.ndim and a.shape[-1] == b.shape[0]
    return _times_weight(_ab, a, b, _group(a, b, pg, fits))


def summa_abt(a: Tensor, b: Tensor, pg: ProcessGroup | None = None) -> Tensor:
    """Computes `a @ b.T` on a grid. Every rank must call it. It is differentiable.

    Args:
        a: An activation of shape [..., N].
        b: A weight of shape [K, N].
        pg: The grid. By default that of `a` or `b`.

    Returns:
        The product, split by batch and features.

    Raises:
        ShardError: The group has no grid, or the shapes do not fit.
    """
    fits = a.ndim >= 2 == b.ndim and a.shape[-1] == b.shape[1]
    return _times_weight(_abt, a, b, _group(a, b, pg, fits))


def summa_atb(a: Tensor, b: Tensor, pg: ProcessGroup | None = None) -> Tensor:
    """Computes `a.T @ b` on a grid. Every rank must call it. It is differentiable.

    Args:
        a: An activation of shape [M, K].
        b: An activation of shape [M, N].
        pg: The grid. By default that of `a` or `b`.

    Returns:
        The product, split q x q like a weight.

    Raises:
        ShardError: The group has no grid, or the shapes do not fit.
    """
    pg = _group(a, b, pg, a.ndim == b.ndim == 2 and a.shape[0] == b.shape[0])
    rows, columns = _cut(a, COL, 1, pg.mesh.side), _cut(b, COL, 1, pg.mesh.side)
    layout = grid_layout(a, rows, pg.mesh)
    left = _block(a, layout, pg)
    right = _block(b, layout.plus(Split(COL, 1, columns)).effective, pg)
    block = _Product.apply(_atb, left, right, _Grid(Along(pg, ROW), Along(pg, COL), rows.sizes))
    result = Layout(_weight_layout(rows, columns).splits, layout.axes & {DEPTH, CP})
    return reduce_partial(from_shard(block, result, pg))
