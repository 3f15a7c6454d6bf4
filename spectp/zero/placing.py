"""Gives a model's tensors their final form, one at a time, so that no rank holds them all."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from spectp import devices, progress
from spectp.comm.agreement import mismatched_ranks
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum, libc
from spectp.deferred import tape
from spectp.deferred.materialize import materialize_attributes
from spectp.deferred.slicing import read_directly
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import RankError
from spectp.quantized.finding import inner_tensors, stored_tensors
from spectp.spec.layout import Layout
from spectp.tensor import backends
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.keys import RECIPES
from spectp.tensor.placement import (
    Placements,
    install,
    is_tied_by_memory,
    set_layout,
    stored_layout,
)
from spectp.tensor.wrapper import Composite, is_lazy


def make_equal(tensor: torch.Tensor, pg: ProcessGroup, axis: Axis) -> None:
    """Gives `tensor` the value of `axis`'s first rank. Where all agree, only checksums travel.

    Of a sharded tensor, the copies of each shard along the data axes are made equal.
    """
    if parts := inner_tensors(tensor):
        for part in parts.values():
            make_equal(part, pg, axis)
    elif isinstance(tensor, ShardedTensor):
        if axis is not pg.replica and not is_lazy(tensor):
            make_equal(tensor._local, pg, tensor._meta.pg.axis(tensor._meta.layout.copy_axis))
    elif axis.size > 1 and not (tensor.is_meta or tensor.is_sparse):
        sums = axis.exchange("compare weights", checksum(tensor).to_bytes(4, "big"))
        if len(set(sums)) > 1:
            axis.broadcast_(tensor.data)


def _finish_shard(tensor: torch.Tensor, is_loading: bool) -> None:
    if isinstance(tensor, ShardedTensor) and tensor.is_cpu and not is_tied_by_memory(tensor):
        tensor._local = backends.on_huge_pages(tensor._local)
    if is_loading:  # glibc would keep the holes that whole tensors and first copies leave
        with suppress(AttributeError):
            libc().malloc_trim(0)


def place_parameters(
    module: nn.Module,
    placements: Placements,
    pg: ProcessGroup,
    equal_over: Axis | None,
    recursive: bool,
) -> None:
    """Lays each parameter out as `placements` says, materialising those that are lazy."""
    lazy = [tensor for tensor in placements if isinstance(tensor, DeferredTensor)]
    drawn_on = {tensor.device for tensor in lazy}
    # In the order of their last ops, the chain of random draws is replayed only once.
    order = {id(tensor): tensor.slot.cell.writers[-1].time for tensor in lazy}
    if equal_over is not None and lazy:
        first = equal_over.broadcast_json(
            "order of work", [order.get(id(t), -1) for t in placements]
        )
        order = dict(zip(map(id, placements), first, strict=True))
    # One quantisation makes all the parts of a weight.
    groups = (stored_tensors([p]) for p in module.parameters() if lazy and isinstance(p, Composite))
    siblings, ready = {id(t): group for group in groups for t in group}, dict[int, torch.Tensor]()
    ordered = sorted(placements, key=lambda tensor: order.get(id(tensor), -1))
    for tensor in progress.bar("loading" if lazy else "splitting", ordered, unit="tensor"):
        layout, compute = placements[tensor]
        if isinstance(tensor, DeferredTensor):
            shard = read_directly(tensor, stored_layout(layout, pg), pg)
            if shard is None and id(tensor) not in ready:
                group = [t for t in siblings.get(id(tensor), [tensor]) if "slot" in vars(t)]
                ready |= zip(
                    map(id, group), tape.evaluate_all([t.slot for t in group]), strict=True
                )
            whole = ready.pop(id(tensor), None)
            del tensor.slot
            if shard is not None:
                install(tensor, shard, pg, layout, compute)
                del shard
                _finish_shard(tensor, is_loading=True)
                continue
            assert whole is not None
            install(tensor, whole, None, Layout(), None)
            del whole
        if equal_over is not None:
            make_equal(tensor, pg, equal_over)
        set_layout(tensor, pg, layout, compute)
        _finish_shard(tensor, is_loading=bool(lazy))
    materialize_attributes(module)
    for device in drawn_on:
        tape.catch_up(devices.default_generator(device))
    if lazy:
        tape.forget_pending()
    if equal_over is not None:
        others = (t for t in stored_tensors(module.parameters(recursive)) if t not in placements)
        for tensor in (*others, *module.buffers()):
            make_equal(tensor, pg, equal_over)


def agree_on_kernels(module: nn.Module, pg: ProcessGroup) -> None:
    exchange = partial(pg.everyone.exchange_json, "the speed of kernels")
    made = [weight for weight in module.parameters() if not isinstance(weight, DeferredTensor)]
    if backends.choose_kernels(made, map(local_tensor, stored_tensors(made)), exchange):
        RECIPES.clear()
        progress.logger.info("kernels on the CPU: %s", backends.settings()[0])


def check_same_everywhere(
    module: nn.Module, pg: ProcessGroup, specs: Mapping[str, object], settings: object
) -> None:
    """Raises on every rank unless all have the same tensors, with the same specs and settings."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    lines = [f"{name}: {list(t.shape)}, {t.dtype}, {specs.get(name, '')}" for name, t in tensors]
    lines.append(f"{settings}")
    everyone = pg.everyone
    own_sum = zlib.crc32("\n".join(lines).encode()).to_bytes(4, "big")
    sums = everyone.exchange("compare models", own_sum)
    if others := mismatched_ranks(everyone, sums):
        rank = next(rank for rank, crc in enumerate(sums) if crc != sums[0])
        lines.append("nothing more")
        listed = (everyone.broadcast_json("compare models", lines, one) for one in (0, rank))
        pairs = zip(*listed, strict=False)
        first, other = next(pair for pair in pairs if pair[0] != pair[1])
        raise RankError(
            f"the model or its plan differs between rank 0 and {others}.\n  rank 0: {first}\n"
            f"  rank {rank}: {other}\nBuild the same model and pass the same "
            "arguments on every rank"
        )
