"""What each data rank's batch is worth, so that their mean is the global batch's."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from spectp.comm.axis import Axis
from spectp.runtime.batch_sharding import Hand

_IGNORED = -100


class Worth(NamedTuple):
    hand: Hand | None
    part: float  # this rank's, of the global batch's targets
    # The size of the global batch's main input as one process would pad it, over this rank's.
    elements: float


def _targets(batch: Any, hand: Hand | None, shifts_labels: bool) -> int | None:
    """Its labelled tokens or rows; None if it has no such labels."""
    named = batch if isinstance(batch, Mapping) else {}
    labels = named.get("shift_labels", named.get("labels"))
    if not isinstance(labels, Tensor) or not labels.ndim or labels.is_floating_point():
        return None
    is_shifted = shifts_labels and labels.ndim > 1 and "shift_labels" not in named
    is_filler = hand is not None and not hand.samples
    return 0 if is_filler else int((labels[..., int(is_shifted) :] != _IGNORED).sum())


def _elements(shapes: Sequence[list[int]], samples: Sequence[int]) -> int:
    """Rows are padded to the longest; packed samples, which share a row, are not."""
    pairs = [pair for pair in zip(shapes, samples, strict=True) if all(pair)]
    is_packed = any(shape[0] < count for shape, count in pairs)
    widths = [shape[1] for shape, _ in pairs]
    return sum(shape[0] * (shape[1] if is_packed else max(widths)) for shape, _ in pairs)


def worths(
    dealt: Sequence[tuple[Any, Hand | None]], axis: Axis, shifts_labels: bool, main_input: str
) -> list[Worth]:
    """A collective, for all the batches of a step."""
    mine = []
    for batch, hand in dealt:
        main = batch.get(main_input) if isinstance(batch, Mapping) else None
        is_sized = isinstance(main, Tensor) and main.ndim and main.numel()
        shape = [len(main), main.numel() // len(main)] if is_sized else []  # type: ignore[arg-type,union-attr]
        mine.append((_targets(batch, hand, shifts_labels), hand.samples if hand else 1, shape))
    found = []
    by_batch = zip(*axis.exchange_json("the sizes of batches", mine), strict=True)
    for (_, hand), of_ranks in zip(dealt, by_batch, strict=True):
        targets, samples, shapes = zip(*of_ranks, strict=True)
        counts = samples if None in targets or not any(targets) else targets
        own = shapes[axis.rank]
        elements = _elements(shapes, samples) / (own[0] * own[1]) if own else 0
        found.append(Worth(hand, counts[axis.rank] / sum(counts), elements))
    return found
