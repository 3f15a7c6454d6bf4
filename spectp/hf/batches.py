"""Takes one data rank's rows out of a global batch, with the weight that makes the mean exact."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.spec.cut import Cut

_IGNORED = -100


def own_rows(
    batch: Mapping[str, Any], rank: int, ranks: int, shifts_labels: bool
) -> tuple[dict[str, Any], float] | None:
    """The rows, and the part of the batch's targets that is in them; None if it has no rows.

    A rank with no targets gets another's rows and a part of 0: it must still run the model.
    """
    leaves = _torch.tree_leaves(dict(batch))
    lengths = {len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim}
    lists = any(isinstance(value, list | tuple) for value in batch.values())
    if len(lengths) != 1 or lists:
        return None
    (length,), labels = lengths, batch.get("labels")
    targets = torch.ones(length)
    if isinstance(labels, Tensor) and labels.ndim and not labels.is_floating_point():
        labels = labels[..., 1:] if shifts_labels and labels.ndim > 1 else labels
        targets = (labels != _IGNORED).reshape(length, -1).sum(1).cpu()
    sizes = Cut.even(length, ranks).sizes
    counts = [float(part.sum()) for part in targets.split(sizes)]
    taken = rank if counts[rank] else counts.index(max(counts))
    rows = _torch.tree_map_only(
        Tensor, lambda t: t.split(sizes)[taken] if t.ndim else t, dict(batch)
    )
    return rows, counts[rank] / (sum(counts) or 1)
