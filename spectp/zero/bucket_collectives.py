"""Collectives on a bucket of tensors. Each starts at once, and returns a function that waits.

A bucket travels as a matrix with one row for each rank, and one block of columns for each tensor.
Short shards are padded to the longest, so a tensor enters or leaves its block in a fixed number of
kernels, however many ranks there are. A large tensor that is cut into rows travels as it is.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod

import numpy
import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.comm.buckets import flattened
from spectp.comm.pieces import resized, split_into
from spectp.comm.transport import Call
from spectp.spec.cut import Cut
from spectp.zero.partition import Share

Finish = Callable[[], list[Tensor]]
# Indexing kernels lack some dtypes, such as float8, so gathered data is reordered as integers.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@lru_cache(maxsize=1024)
def _padding_maps(cut: Cut, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each index's place among the padded shards, and each place's index (0 for padding)."""
    owners = numpy.repeat(*numpy.array(cut.all_runs).T)
    longest, by_owner = max(cut.sizes), numpy.argsort(owners, kind="stable")
    is_used = numpy.arange(longest) < numpy.array(cut.sizes)[:, None]
    places, indices = numpy.empty_like(by_owner), numpy.zeros(is_used.size, by_owner.dtype)
    places[by_owner], indices[is_used.ravel()] = numpy.flatnonzero(is_used), by_owner
    with torch.inference_mode(False):  # the maps outlive the caller's mode
        first, second = (torch.from_numpy(one) for one in (places, indices))
        return first.to(device, non_blocking=True), second.to(device, non_blocking=True)


def _is_direct(tensors: Sequence[Tensor], shares: Sequence[Share]) -> bool:
    """Whether the bucket is one tensor whose shards lie one after another in memory."""
    share = shares[0]
    return len(tensors) == 1 and share.is_in_rank_order and prod(tensors[0].shape[: share.dim]) == 1


def _padded(shard: Tensor, share: Share) -> Tensor:
    if not (lacking := share.longest - shard.shape[share.dim]):
        return shard
    return torch.cat([shard, shard.new_zeros(resized(shard.shape, share.dim, lacking))], share.dim)


def _to_block(whole: Tensor, share: Share) -> Tensor:
    dim, ranks = share.dim, share.cut.parts
    if not share.is_uniform:
        whole = whole.index_select(dim, _padding_maps(share.cut, whole.device)[1])
    return whole.unflatten(dim, (ranks, share.longest)).movedim(dim, 0).flatten(1)


def _from_block(block: Tensor, shape: Sequence[int], share: Share) -> Tensor:
    """The inverse of `_to_block`. `shape` is that of a padded shard."""
    dim, dtype = share.dim, block.dtype
    whole = block.view(len(block), *shape).movedim(0, dim).flatten(dim, dim + 1).contiguous()
    if share.is_uniform or not whole.numel():
        return whole.narrow(dim, 0, share.cut.size)
    places = _padding_maps(share.cut, whole.device)[0]
    return whole.view(_INTEGERS.get(dtype.itemsize, dtype)).index_select(dim, places).view(dtype)


def start_all_gather(
    shards: Sequence[Tensor], shares: Sequence[Share], axis: Axis, detail: str
) -> Finish:
    """Joins each of `shards` with the other ranks'."""
    if _is_direct(shards, shares):
        finish_one = axis.start_all_gather(shards[0], shares[0].dim, shares[0].cut, detail)
        return lambda: [finish_one()]
    padded = list(map(_padded, shards, shares))
    shapes, row = [one.shape for one in padded], flattened(padded)[None]
    finish_rows = axis.start_all_gather(row, 0, Cut.even(axis.size, axis.size), detail)

    def finish() -> list[Tensor]:
        blocks = finish_rows().split([shape.numel() for shape in shapes], 1)
        return list(map(_from_block, blocks, shapes, shares))

    return finish


def start_reduce_scatter(
    wholes: Sequence[Tensor],
    shares: Sequence[Share],
    dtype: torch.dtype,
    axis: Axis,
    copies: Axis | None,
) -> Finish:
    """Gives this rank its shard of the mean of each of `wholes`, in `dtype`.

    With `copies`, the shard is then all-reduced along that axis. Ranks wait for results at
    different moments, so the second collective starts here, which means waiting for the first.
    """
    before, after = _divisors(dtype, axis.size * (copies.size if copies else 1))
    pairs, is_direct = list(zip(wholes, shares, strict=True)), _is_direct(wholes, shares)
    if is_direct:
        sent = _scaled(wholes[0], before, dtype).split(list(shares[0].cut.sizes), shares[0].dim)
    else:
        sent = _scaled(torch.cat([_to_block(*pair) for pair in pairs], 1), before, dtype).unbind()
    call = Call("reduce_scatter", (sum(map(torch.numel, wholes)),), dtype, "gradients")
    total, wait = axis.start_reduce_pieces(sent, call)
    if copies is not None:
        wait()
        wait = copies.start_all_reduce(total)
    shapes = [resized(whole.shape, share.dim, share.longest) for whole, share in pairs]

    def finish() -> list[Tensor]:
        wait()
        mean = total.div_(after) if after > 1 else total
        if is_direct:
            return [mean]
        return [
            padded.narrow(share.dim, 0, share.cut.sizes[axis.rank]).clone()
            for padded, share in zip(split_into(mean, shapes), shares, strict=True)
        ]

    return finish


def start_all_reduce(wholes: Sequence[Tensor], dtype: torch.dtype, axis: Axis) -> Finish:
    """Overwrites each of `wholes` with its mean over the ranks."""
    # An asynchronous collective gets a copy, since it may still write after its pass has failed.
    is_in_place = len(wholes) == 1 and not axis.transport(wholes[0]).asynchronous
    before, after = _divisors(dtype, axis.size)
    flat = wholes[0] if is_in_place and wholes[0].is_contiguous() else flattened(wholes)
    wait = axis.start_all_reduce(flat := _scaled(flat, before, dtype))

    def finish() -> list[Tensor]:
        wait()
        totals = split_into(flat.view(-1), [whole.shape for whole in wholes])
        return [torch.div(t, after, out=whole) for t, whole in zip(totals, wholes, strict=True)]

    return finish


def _divisors(dtype: torch.dtype, ranks: int) -> tuple[int, int]:
    """Before and after summing. In float16, the sum could overflow where the mean does not."""
    return (ranks, 1) if dtype == torch.float16 else (1, ranks)


def _scaled(tensor: Tensor, divisor: int, dtype: torch.dtype) -> Tensor:
    return (tensor / divisor if divisor > 1 else tensor).to(dtype)
