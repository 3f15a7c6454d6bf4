"""Takes a rank's piece out of a tensor, and puts pieces back together. No communication."""

from collections.abc import Sequence

import torch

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


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a transport takes it: its bytes in order, meaning what they say."""
    return tensor.resolve_conj().resolve_neg().contiguous()
