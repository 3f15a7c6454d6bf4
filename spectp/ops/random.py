"""Random numbers.

On CPU each rank draws the whole tensor and keeps its shard, so values and generator state are those
of one process. So does a compiled graph, where Inductor skips the numbers that are not kept. In
eager mode on a GPU each shard has a stream of its own, and the shared stream moves on by the same
amount on every rank, so that replicated values keep agreeing. A generator cannot be reseeded while
a CUDA graph is captured, so there each rank draws the whole tensor too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectp import _torch, devices
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import Layout
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.lazy_view import Source
from spectp.tensor.redistribute import owning, shard_of
from spectp.tensor.rules import rule_for
from spectp.tensor.wrapper import Sharded, assemble

aten = torch.ops.aten
_DROPOUT = aten.native_dropout.default
_PHILOX_STEP = 4  # CUDA generators take offsets in multiples of four


@contextmanager
def independent_shards(
    device: torch.device, pg: ProcessGroup, layout: Layout, generator: Any = None
) -> Iterator[None]:
    if device.type != devices.kind() or not layout.splits:
        yield
        return
    generator = generator or devices.default_generator(device)
    seed, offset = generator.initial_seed(), generator.get_offset()
    shard = tuple(pg.coordinate(split.axis) for split in layout.splits)
    generator.manual_seed(hash((seed, offset, *shard)) % 2**63)
    try:
        yield
    finally:
        generator.manual_seed(seed)
        generator.set_offset(offset + _PHILOX_STEP)


def _draws_whole(tensor: Sharded) -> bool:
    return tensor.is_cpu or tensor._meta.is_traced or devices.is_capturing()


def _draw_whole(op: _torch.Op, tensor: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    meta = tensor._meta
    # The same strides as in one process: they decide which number lands where.
    whole = torch.empty_strided(meta.shape, meta.strides, dtype=meta.dtype, device=meta.device)
    drawn = op(whole, *args, **kwargs)
    if drawn is whole:
        Source(tensor).write(whole)
        return tensor
    drawn = drawn[1] if op is _DROPOUT else drawn  # the mask
    layout = meta.layout.summed
    return assemble(owning(shard_of(drawn, layout, meta.pg), drawn), layout, meta.pg, meta.order)


def _draw_shard(op: _torch.Op, tensor: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    meta = tensor._meta
    local = shard_of(tensor, meta.layout.summed, meta.pg)
    with independent_shards(meta.device, meta.pg, meta.layout, kwargs.get("generator")):
        drawn = op(local, *args, **kwargs)
    if drawn is local:
        return tensor
    return _torch.tree_map_only(
        Tensor, lambda out: assemble(out, meta.layout.summed, meta.pg, meta.order), drawn
    )


def _draw(op: _torch.Op, tensor: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    return (_draw_whole if _draws_whole(tensor) else _draw_shard)(op, tensor, *args, **kwargs)


@rule_for(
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
def _fill(op: _torch.Op, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, Sharded) or tensor._meta.layout.partial:
        return None
    return None if tensor_arguments(args, kwargs) else partial(_draw, op)


@rule_for(_DROPOUT)
def _dropout(op: _torch.Op, tensor: Tensor, *_: object) -> Any:
    def masked(tensor: Sharded, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
        if not _draws_whole(tensor):
            return _draw_shard(op, tensor, p, train)
        mask = _draw_whole(op, tensor, p, train)
        return tensor * mask * (1 if train is False else 0 if p == 1 else 1 / (1 - p)), mask

    return masked if isinstance(tensor, Sharded) else None
