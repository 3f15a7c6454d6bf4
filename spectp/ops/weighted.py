"""What a weight's ComputeSpec asks of the ops that use it: where their inputs and results live."""

from collections.abc import Callable
from typing import Any

import torch

from spectp.spec.cut import Cut, even_sizes
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import COL, DEPTH, DP, ROW, TP, Mesh
from spectp.spec.specs import ComputePattern
from spectp.tensor.boundaries import conform
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.meta import Meta
from spectp.tensor.redistribute import layout_of
from spectp.tensor.registry import new_memo, remember
from spectp.tensor.steps import keeping_partials

# The batch size behind a number of tokens, for models that flatten batch and length into one dim.
_batch_sizes = new_memo()


def find_weight(*operands: Any) -> Any:
    """The operand that is a split weight, or a view of one."""
    for operand in operands:
        meta = operand._meta if isinstance(operand, ShardedTensor) else None
        if meta is not None and meta.compute is not None and meta.layout.on_tensor_axes:
            return operand
    return None


def on_grid(meta: Meta) -> bool:
    return meta.compute is not None and meta.compute.pattern is not ComputePattern.TP1D


def batch_splits(size: int, mesh: Mesh) -> Layout:
    """Dim 0 cut depth x q ways."""
    sizes, q = even_sizes(size, (mesh.depth or 1) * mesh.side), mesh.side
    layers = [sizes[start : start + q] for start in range(0, len(sizes), q)]
    depth = Cut.from_segments([[sum(layer) for layer in layers]])
    return Layout.of([Split(DEPTH, 0, depth), Split(ROW, 0, Cut.from_segments(layers))]).effective


def grid_layout(tensor: torch.Tensor, features: Cut, mesh: Mesh) -> Layout:
    """The layout of an activation in 2.5D. One that is cut along the batch already stays so."""
    batch = layout_of(tensor).summed.without(COL, TP, DP)
    wanted = batch_splits(tensor.shape[0], mesh) if tensor.ndim > 1 else WHOLE
    if batch.axes != wanted.axes or tensor.ndim - 1 in batch.dims:
        batch = wanted
    return batch.plus(Split(COL, tensor.ndim - 1, features)).effective


def _sequence_layout(shape: torch.Size, parts: int) -> Layout:
    if len(shape) < 2:
        return WHOLE
    if len(shape) > 2:
        remember(_batch_sizes, shape[0] * shape[1], max(1, shape[0]))
        return Layout.of([Split(TP, 1, Cut.even(shape[1], parts))])
    return Layout.of([Split(TP, 0, Cut.even(shape[0], parts, _batch_sizes.get(shape[0], 1)))])


def finish(meta: Meta, compute: Callable[[], torch.Tensor], bias: Any = None) -> torch.Tensor:
    """Runs `compute`, an op on the weight that `meta` describes, and lays out its result."""
    spec = meta.compute
    if spec is not None and spec.sequence_parallel and not spec.output_replicate:
        with keeping_partials():
            result = compute()
        if layout_of(result).partial:
            result = conform(result, _sequence_layout(result.shape, meta.pg.mesh.tp), meta.pg)
    else:
        result = compute()
    if spec is not None and spec.output_replicate:
        result = conform(result, WHOLE, meta.pg)
    return result if bias is None else result + bias.to(result.dtype)
