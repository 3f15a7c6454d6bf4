"""Weighs each data rank's loss, so that their mean is the loss of the global batch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from spectp.comm.axis import Axis
from spectp.runtime.batch_sharding import BatchInfo

_IGNORED = -100


class LossWeight(NamedTuple):
    batch_info: BatchInfo | None
    part: float  # this rank's fraction of the global batch's targets
    # The size of the global batch's main input as one process would pad it, over this rank's.
    elements: float


def _targets(batch: Any, batch_info: BatchInfo | None, shifts_labels: bool) -> int | None:
    """The number of labelled tokens or rows in `batch`; None if it has no integer labels."""
    named = batch if isinstance(batch, Mapping) else {}
    labels = named.get("shift_labels", named.get("labels"))
    if not isinstance(labels, Tensor) or not labels.ndim or labels.is_floating_point():
        return None
    is_shifted = shifts_labels and labels.ndim > 1 and "shift_labels" not in named
    is_dummy = batch_info is not None and not batch_info.samples
    return 0 if is_dummy else int((labels[..., int(is_shifted) :] != _IGNORED).sum())


def _elements(shapes: Sequence[list[int]], samples: Sequence[int]) -> int:
    """The size of the global batch. Rows are padded to the longest, unless samples are packed."""
    pairs = [pair for pair in zip(shapes, samples, strict=True) if all(pair)]
    is_packed = any(shape[0] < count for shape, count in pairs)
    widths = [shape[1] for shape, _ in pairs]
    return sum(shape[0] * (shape[1] if is_packed else max(widths)) for shape, _ in pairs)


def loss_weights(
    pairs: Sequence[tuple[Any, BatchInfo | None]], axis: Axis, shifts_labels: bool, main_input: str
) -> list[LossWeight]:
    """A collective. Returns this rank's weight for each batch of a step."""
    mine = []
    for batch, batch_info in pairs:
        main = batch.get(main_input) if isinstance(batch, Mapping) else None
        is_sized = isinstance(main, Tensor) and main.ndim and main.numel()
        shape = [len(main), main.numel() // len(main)] if is_sized else []  # type: ignore[arg-type,union-attr]
        rows = batch_info.samples if batch_info else 1
        mine.append((_targets(batch, batch_info, shifts_labels), rows, shape))
    found = []
    by_batch = zip(*axis.exchange_json("the sizes of batches", mine), strict=True)
    for (_, batch_info), of_ranks in zip(pairs, by_batch, strict=True):
        targets, samples, shapes = zip(*of_ranks, strict=True)
        counts = samples if None in targets or not any(targets) else targets
        own = shapes[axis.rank]
        elements = _elements(shapes, samples) / (own[0] * own[1]) if own else 0
        found.append(LossWeight(batch_info, counts[axis.rank] / sum(counts), elements))
    return found
