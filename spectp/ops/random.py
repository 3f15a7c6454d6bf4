"""Random numbers.

On CPU each rank draws the whole tensor and keeps its shard, so values and generator state are those
of one process. On CUDA each shard has a stream of its own, and the shared stream moves on by the
same amount on every rank, so that replicated values keep agreeing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments
from spectp.tensor.lazy_view import Source
from spectp.tensor.redistribute import assemble, owning, relaid, shard_of
from spectp.tensor.registry import Step, handler_for

aten = torch.ops.aten
_PHILOX_STEP = 4  # CUDA generators take offsets in multiples of four


@contextmanager
def independent_shards(
    device: torch.device, pg: ProcessGroup, layout: Layout, generator: Any = None
) -> Iterator[None]:
    if device.type != "cuda" or not layout.splits:
        yield
        return
    generator = generator or torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    shard = tuple(pg.axis(split.axis).rank for split in layout.splits)
    generator.manual_seed(hash((seed, offset, *shard)) % 2**63)
    try:
        yield
    finally:
        generator.manual_seed(seed)
        generator.set_offset(offset + _PHILOX_STEP)


def _draw_whole(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    tensor, meta = args[0], args[0]._meta
    # The same strides as in one process: they decide which number lands where.
    whole = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)
    drawn = op(whole, *args[1:], **kwargs)
    if drawn is whole:
        Source(tensor).write(whole)
        return tensor
    layout = meta.layout.summed
    return assemble(owning(shard_of(drawn, layout, meta.pg), drawn), layout, meta.pg, meta.order)


def _draw_shard(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    meta = args[0]._meta
    local = relaid(args[0], meta.layout.summed, meta.pg) if meta.layout.partial else args[0]
    local = getattr(local, "_local", local)
    with independent_shards(meta.device, meta.pg, meta.layout, kwargs.get("generator")):
        drawn = op(local, *args[1:], **kwargs)
    if drawn is local:
        return args[0]
    return _torch.tree_map_only(
        torch.Tensor, lambda out: assemble(out, meta.layout.summed, meta.pg, meta.order), drawn
    )


@handler_for(
    aten.normal_,
    aten.uniform_,
    aten.bernoulli_.float,
    aten.exponential_,
    aten.cauchy_,
    aten.log_normal_,
    aten.geometric_,
    aten.random_,
    aten.bernoulli.p,
    aten.rand_like,
    aten.randn_like,
    aten.randint_like,
)
def _fill(op: _torch.Op, *args: Any, **kwargs: Any) -> Step | None:
    if len(tensor_arguments(args, kwargs)) > 1 or args[0]._meta.layout.partial:
        return None
    return _draw_whole if args[0].device.type == "cpu" else _draw_shard


@handler_for(aten.native_dropout)
def _fused_dropout(op: _torch.Op, tensor: torch.Tensor, *_: Any) -> Step | None:
    return None if tensor.device.type == "cpu" else _draw_shard
