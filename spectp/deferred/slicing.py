"""Reads a deferred weight's shard straight from its files, without making the whole weight.

A loader may cast, transpose, slice, stack and concatenate what it reads, as it does to fuse a
layer's experts. The wanted ranges are followed back through those ops, to the files that hold them.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from spectp.comm.process_group import ProcessGroup
from spectp.deferred.tape import Node, Slot
from spectp.deferred.tensors import DeferredTensor
from spectp.spec.layout import Layout, Ranges, intersect, ranges_of, shape_of

aten = torch.ops.aten
Read = Callable[[Ranges], Tensor]


class SliceReader:
    """A lazy tensor's source that can deliver a part without reading the rest."""

    def __call__(self) -> Tensor:
        raise NotImplementedError

    def read(self, ranges: Ranges) -> Tensor:
        raise NotImplementedError


def _through_view(read: Read, base: Tensor, view: Tensor) -> Read | None:
    """For a `view` that is a box within `base`, with its dims in any order."""
    starts, rest = [0] * base.ndim, int(view.storage_offset() - base.storage_offset())
    by_stride = {base.stride(dim): dim for dim in range(base.ndim) if base.shape[dim] > 1}
    for stride, dim in sorted(by_stride.items(), reverse=True):
        starts[dim], rest = divmod(rest, stride)
    dims = {d: by_stride.get(view.stride(d), -1) for d in range(view.ndim) if view.shape[d] > 1}
    if rest or view.dtype != base.dtype or len({-1, *dims.values()}) <= len(dims):
        return None
    if any(starts[dim] + view.shape[own] > base.shape[dim] for own, dim in dims.items()):
        return None

    def read_view(ranges: Ranges) -> Tensor:
        wanted = [[(start, 1)] for start in starts]
        for own, dim in dims.items():
            wanted[dim] = [(starts[dim] + start, length) for start, length in ranges[own]]
        order = [*dims.values(), *(dim for dim in range(base.ndim) if dim not in dims.values())]
        return read(wanted).permute(order).reshape(shape_of(ranges))

    return read_view


def _read_joined(reads: list[Read], sizes: list[int], dim: int, ranges: Ranges) -> Tensor:
    pieces = []
    for read, size, end in zip(reads, sizes, accumulate(sizes), strict=True):
        if own := intersect(ranges[dim], [(end - size, size)]):
            within = [(start - end + size, length) for start, length in own]
            pieces.append(read([*ranges[:dim], within, *ranges[dim + 1 :]]))
    return torch.cat(pieces, dim)


def _reader_of_result(node: Node, like: Tensor) -> Read | None:
    """Reads parts of `node`'s result, if it only reads a file, casts, copies or concatenates."""
    args, kwargs = node.arguments
    if isinstance(node.op, SliceReader):
        return node.op.read
    if node.op in (aten._to_copy.default, aten.clone.default):
        inner = _reader(args[0])
        return inner and (lambda ranges: node.op(inner(ranges), **kwargs))
    if node.op not in (aten.cat.default, aten.stack.default):
        return None
    dim, pieces = (args[1] if len(args) > 1 else 0) % like.ndim, args[0]
    if not all(isinstance(one, Slot) and one.like.dtype == like.dtype for one in pieces):
        return None
    if node.op is aten.stack.default:
        pieces = [Slot(piece.cell, piece.like.unsqueeze(dim)) for piece in pieces]
    reads = [read for read in map(_reader, pieces) if read is not None]
    if len(reads) < len(pieces):
        return None
    return partial(_read_joined, reads, [piece.like.shape[dim] for piece in pieces], dim)


def _reader(slot: object) -> Read | None:
    if not isinstance(slot, Slot) or slot.cell.real is not None or not slot.like.numel():
        return None
    (node, *later), like = slot.cell.writers, slot.like
    if later or len(node.results) != 1 or (result := node.results[0]) is None:
        return None
    read = _reader_of_result(node, result.like)
    return read and _through_view(read, result.like, like)


def read_directly(tensor: DeferredTensor, layout: Layout, pg: ProcessGroup) -> Tensor | None:
    """This rank's shard, or None if it takes more than moving and casting what files hold."""
    if (read := _reader(tensor.slot)) is None:
        return None
    ranges = ranges_of(tensor.shape, layout, pg.mesh, pg.rank())
    if not all(ranges):
        return torch.empty(shape_of(ranges), dtype=tensor.dtype, device=tensor.device)
    return read(ranges)
