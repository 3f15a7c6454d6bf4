"""Attention of one rank's queries on the whole keys, a block of rows at a time.

Causal attention, also within packed documents, never gets a dense mask here, because a GPU's flash
kernel takes none. A block's queries are the last positions of the keys that it sees.
"""

import weakref
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from spectp import _torch
from spectp.comm.raw_memory import is_host_readable
from spectp.spec.layout import Layout
from spectp.spec.mesh import CP
from spectp.tensor.autocast import without_autocast
from spectp.tensor.redistribute import convert

_attend: Any = F.scaled_dot_product_attention
_BLOCK_ROWS = 512
# All layers use one mask, so the host waits for a look at it only once.
_DOCUMENTS = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, Any]]()


class _Block(NamedTuple):
    """Some of this rank's queries, and the keys and the part of the mask that they need."""

    start: int  # in the whole sequence
    rows: slice  # among this rank's queries
    keys: slice = slice(None)  # that they can see
    is_causal: bool = False
    of_mask: tuple[Any, ...] | None = None
    batch: slice = slice(None)

    @property
    def end(self) -> int:
        return int(self.start + self.rows.stop - self.rows.start)


def _rows(ranges: list[tuple[int, int]]) -> Iterator[_Block]:
    done = 0
    for first, length in ranges:
        for start in range(first, first + length, _BLOCK_ROWS):
            count = min(_BLOCK_ROWS, first + length - start)
            yield _Block(start, slice(done, done + count))
            done += count


def blocks_of(
    ranges: list[tuple[int, int]], is_causal: bool, is_shared: bool, keys: int, mask: Any
) -> Iterator[_Block]:
    """`ranges` are this rank's positions. A mask that `is_shared` has every rank's rows."""
    if is_shared and (documents := _documents(ranges, keys, mask)):
        yield from documents
        return
    for block in _rows(ranges):
        if mask is None:
            seen = slice(0, min(block.end, keys) if is_causal else keys)
            yield block._replace(keys=seen, is_causal=is_causal)
            continue
        rows = slice(block.start, block.end) if is_shared else block.rows
        rows = rows if mask.shape[-2] > 1 else slice(None)
        seen = _visible(mask[..., rows, :], keys) or slice(0, keys)
        of_mask = ..., rows, seen if mask.shape[-1] > 1 else slice(None)
        yield block._replace(keys=seen, of_mask=of_mask)


def _visible(mask: Tensor, keys: int) -> slice | None:
    """The range of keys outside which a window or padding hides all of them."""
    if mask.dtype != torch.bool or mask.shape[-1] != keys or not is_host_readable(mask):
        return None
    found = mask.view(torch.uint8).amax(tuple(range(mask.ndim - 1))).nonzero()
    return slice(int(found[0]), int(found[-1]) + 1) if len(found) else None


def _documents(ranges: list[tuple[int, int]], keys: int, mask: Tensor) -> Any:
    """Causal blocks that end where documents do, if `mask` is that of packed documents."""
    if mask.dtype != torch.bool or mask.shape[1:] != (1, keys, keys) or mask.is_meta or not ranges:
        return None
    if mask.is_inference():  # which does not count its writes
        return _find_documents(ranges, mask)
    key = ranges, mask.shape, mask.stride(), mask.storage_offset(), _torch.version(mask)
    if _DOCUMENTS.get(memory := mask.untyped_storage(), [None])[0] != key:
        _DOCUMENTS[memory] = key, _find_documents(ranges, mask)
    return _DOCUMENTS[memory][1]


def _find_documents(ranges: list[tuple[int, int]], mask: Tensor) -> list[_Block] | None:
    """`_documents`, without its cache. None if `mask` has any other pattern."""
    blocks, positions = list(_rows(ranges)), torch.arange(mask.shape[-1], device=mask.device)
    firsts = []  # the first key of each query, or -1 if it does not see all from there to itself
    for block in blocks:
        rows, own = mask[:, 0, block.start : block.end], positions[block.start : block.end]
        first = own + 1 - rows.sum(-1)
        is_right = (rows == (positions >= first[..., None]) & (positions <= own[:, None])).all(-1)
        firsts.append(first.where(is_right & (first <= own), -1))
    found = []
    for row, of_row in enumerate(torch.cat(firsts, 1).tolist()):
        batch = slice(row, row + 1) if len(mask) > 1 else slice(None)
        for block in blocks:
            start, done = block.start, block.rows.start
            for first, run in groupby(of_row[block.rows]):
                if first < 0 or block.start < start != first:  # as in a sliding window
                    return None
                count = len(list(run))
                own_rows, seen = slice(done, done + count), slice(first, start + count)
                found.append(_Block(start, own_rows, seen, is_causal=True, batch=batch))
                start, done = start + count, done + count
    return found


def _pieces(block: _Block, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> list[Any]:
    rows, keys = ((block.batch, ..., one, slice(None)) for one in (block.rows, block.keys))
    of_mask = None if mask is None or block.of_mask is None else mask[block.of_mask]
    return [q[rows], k[keys], v[keys], of_mask]


def _attend_block(block: _Block, options: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
    if block.is_causal and block.keys.stop == block.end and not q.is_meta:
        # It is imported here because it loads torch's compiler.
        from torch.nn.attention.bias import causal_lower_right

        mask = causal_lower_right(q.shape[-2], k.shape[-2])
    elif block.is_causal:
        shape = q.shape[-2], k.shape[-2]
        mask = torch.ones(shape, dtype=torch.bool, device=q.device).tril_(block.start)
    elif mask is not None and mask.is_floating_point():
        mask = mask if mask.dtype == torch.float32 else mask.to(q.dtype)
    with without_autocast(q), _torch.with_torch_function():  # where a causal mask picks its kernel
        return _attend(q, k, v, mask, **options)


def attend_causally(ranges: list[tuple[int, int]], options: Any, *shards: Tensor) -> Tensor:
    """Keeps what backward needs, as dropout must: its mask would not be drawn alike again."""
    (q, k, v), found, done = shards, [], 0
    for start, count in ranges or [(0, 0)]:
        block = _Block(
            start, slice(done, done + count), slice(0, min(start + count, k.shape[-2])), True
        )
        found.append(_attend_block(block, options, *_pieces(block, q, k, v, None)))
        done += count
    return torch.cat(found, -2)


class InBlocks(torch.autograd.Function):
    """Attention on bare shards that saves only its inputs, and recomputes blocks in backward."""

    @staticmethod
    def forward(ctx: Any, blocks: Any, layouts: Any, options: Any, *inputs: Any) -> Tensor:
        q, k, v, mask = inputs
        ctx.save_for_backward(*inputs)
        k, v = convert(k, *layouts), convert(v, *layouts)
        result = q.new_zeros(*q.shape[:-1], v.shape[-1])
        ctx.blocks = list(blocks(k.shape[-2], mask)) if result.numel() else []
        ctx.layouts, ctx.options = layouts, options
        for block in ctx.blocks:
            found = _attend_block(block, options, *_pieces(block, q, k, v, mask))
            result[block.batch, ..., block.rows, :] = found
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, mask), (held, whole, pg) = ctx.saved_tensors, ctx.layouts
        inputs = q, convert(k, *ctx.layouts), convert(v, *ctx.layouts), mask
        count = 3 + ctx.needs_input_grad[-1]
        grads: Any = [*map(torch.zeros_like, inputs[:count]), None][:4]
        for block in ctx.blocks:
            pieces, places = _pieces(block, *inputs), _pieces(block, *grads)
            pieces[:count] = (piece.detach().requires_grad_() for piece in pieces[:count])
            with torch.enable_grad():
                result = _attend_block(block, ctx.options, *pieces)
            of_result = grad[block.batch, ..., block.rows, :]
            found = torch.autograd.grad(result, pieces[:count], of_result)
            for place, part in zip(places, found, strict=False):
                place.add_(part)
        if held.on(CP):
            sums = Layout.of(whole.splits, [CP])
            grads[1:3] = (convert(one, sums, held, pg) for one in grads[1:3])
        return None, None, None, *grads
