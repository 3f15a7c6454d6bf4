"""Takes a rank's piece out of a tensor, and puts pieces back together. No communication."""

from collections.abc import Sequence
from math import prod

import torch

from spectp import _torch
from spectp.spec.cut import Cut


def take(tensor: torch.Tensor, dim: int, cut: Cut, rank: int) -> torch.Tensor:
    """The indices of `dim` that `rank` owns: a view where they are adjacent, else a copy."""
    spans = cut.spans(rank) or [(0, 0)]
    if cut.repeat == 1 and len(spans) == 1:
        return tensor.narrow(dim, *spans[0])
    periods = tensor.unflatten(dim, (cut.repeat, cut.period))
    parts = [periods.narrow(dim + 1, *span) for span in spans]
    return torch.cat(parts, dim + 1).flatten(dim, dim + 1)


def place(tensor: torch.Tensor, dim: int, cut: Cut, rank: int, piece: torch.Tensor) -> None:
    """Writes `piece` where `take` would read it."""
    periods = tensor.unflatten(dim, (cut.repeat, cut.period))
    piece = piece.unflatten(dim, (cut.repeat, cut.sizes[rank] // cut.repeat))
    offset = 0
    for start, length in cut.spans(rank):
        periods.narrow(dim + 1, start, length).copy_(piece.narrow(dim + 1, offset, length))
        offset += length


def join(pieces: Sequence[torch.Tensor], dim: int, cut: Cut) -> torch.Tensor:
    whole = pieces[0].new_empty(resized(pieces[0].shape, dim, cut.size))
    for rank, piece in enumerate(pieces):
        place(whole, dim, cut, rank, piece)
    return whole


def landing_places(whole: torch.Tensor, dim: int, cut: Cut) -> Sequence[torch.Tensor] | None:
    """Every rank's piece of the contiguous `whole` as a contiguous view, if they all are one."""
    if cut.repeat == 1 and len(cut.segments) == 1 and whole.shape[:dim].numel() == 1:
        return whole.split_with_sizes(cut.sizes, dim)
    return None


def split_into(flat: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    pieces = flat.split(list(map(prod, shapes)))
    return [piece.view(tuple(shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def in_one_buffer(like: torch.Tensor, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """New tensors that lie one after another, so that one collective can fill them in place."""
    return split_into(like.new_empty(sum(map(prod, shapes))), shapes)


def as_one(pieces: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The flat view of all these contiguous tensors, if they lie one after another."""
    first, *rest = [piece for piece in pieces if piece.numel()] or pieces[:1]
    end = first.storage_offset() + first.numel()
    for piece in rest:
        if (_torch.storage_id(piece), piece.storage_offset()) != (_torch.storage_id(first), end):
            return None
        end += piece.numel()
    return first.as_strided((end - first.storage_offset(),), (1,))


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a transport takes it: contiguous, with no pending conjugation or negation."""
    return tensor.resolve_conj().resolve_neg().contiguous()
