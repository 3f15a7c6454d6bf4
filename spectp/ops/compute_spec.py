"""What a weight's ComputeSpec asks of the ops that use it: where their inputs and results live."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch

from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split, batch_splits
from spectp.spec.mesh import COL, CP, TP, Mesh
from spectp.spec.specs import ComputePattern
from spectp.tensor.arguments import Args, Kwargs, OpLike, tensor_arguments
from spectp.tensor.boundaries import redistribute
from spectp.tensor.dispatch import are_model_parallel, through_aten
from spectp.tensor.meta import Meta
from spectp.tensor.recipes import KEEP_PARTIALS, OnShards
from spectp.tensor.rules import Rule
from spectp.tensor.wrapper import Sharded, layout_of


def find_weight(*operands: Any) -> Any:
    """The operand that is a split weight, or a view of one."""
    for operand in operands:
        meta = operand._meta if isinstance(operand, Sharded) else None
        if meta is not None and meta.compute is not None and meta.layout.is_model_parallel:
            return operand
    return None


def on_grid(meta: Meta) -> bool:
    return meta.compute is not None and meta.compute.pattern is not ComputePattern.TP1D


def sequence_cut(tensor: torch.Tensor) -> Layout:
    """`tensor`'s split along the context axis, unless that cuts its features."""
    split = layout_of(tensor).on(CP)
    return Layout.of([split]) if split and split.dim < tensor.ndim - 1 else WHOLE


def with_sequence_cut(layout: Layout, like: torch.Tensor) -> Layout:
    return layout.keeping(CP, sequence_cut(like))


def grid_layout(tensor: torch.Tensor, features: Cut, mesh: Mesh) -> Layout:
    """The layout of an activation in 2.5D. One that is cut along the batch already stays so."""
    batch = layout_of(tensor).summed.unsharded.without(COL, TP, CP)
    wanted = batch_splits(tensor.shape[0], mesh) if tensor.ndim > 1 else WHOLE
    if batch.axes != wanted.axes or tensor.ndim - 1 in batch.dims:
        batch = wanted
    return with_sequence_cut(batch.plus(Split(COL, tensor.ndim - 1, features)).effective, tensor)


def _sequence_layout(meta: Meta) -> Layout:
    shape, parts = meta.shape, meta.pg.mesh.tp
    if len(shape) < 2:
        return WHOLE
    if split := meta.layout.on(CP):
        return Layout.of([split]).split_evenly(TP, split.dim, shape[split.dim], parts)
    if len(shape) > 2:
        return Layout.of([Split(TP, 1, Cut.even(shape[1], parts))])
    samples = meta.samples if meta.samples and shape[0] % meta.samples == 0 else 1
    return Layout.of([Split(TP, 0, Cut.even(shape[0], parts, samples))])


def finish(
    meta: Any, compute: Callable[[], torch.Tensor], bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Runs `compute`, an op on the weight that `meta` describes, and lays out its result."""
    spec = meta.compute
    if spec is not None and spec.sequence_parallel and not spec.output_replicate:
        context = copy_context()
        context.run(KEEP_PARTIALS.set, True)
        result = context.run(compute)
        if isinstance(result, Sharded) and result._meta.layout.partial:
            result = redistribute(result, _sequence_layout(result._meta), meta.pg)
        elif result.dtype == torch.float16 and not layout_of(result).on(TP):  # summed already
            whole = meta.dense(result.shape, layout_of(result))
            result = redistribute(result, _sequence_layout(whole), meta.pg)
    else:
        result = compute()
    if spec is not None and spec.output_replicate:
        result = redistribute(result, sequence_cut(result), meta.pg)
    return result if bias is None else result + bias.to(result.dtype)


def with_compute_spec(op: OpLike, rule: Rule | None, args: Args, kwargs: Kwargs) -> Any:
    """Runs a product as its split weight's ComputeSpec says. With no rule it goes through ATen."""
    tensors = tensor_arguments(args, kwargs)
    if (weight := find_weight(*tensors)) is None or not are_model_parallel(tensors):
        return rule
    run = OnShards(op, rule, tensors, None, False).record if rule else partial(through_aten, op)
    meta = weight._meta
    return lambda *args, **kwargs: finish(meta, partial(run, args, kwargs))
