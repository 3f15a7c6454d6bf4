"""Times the kernels that torch ships for float32 products, to learn which this processor likes.

torch's default, MKL, is the fastest on some processors and takes twice as long on others. Another
kernel is taken only if it wins on every rank, and clearly on average. So all round alike.
"""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from spectp import _torch

_WIDTH, _ROWS, _ROUNDS = 768, 256, 21
_MATRICES = 24  # for single rows: too many to stay in a cache, as in decoding
_CLEAR_LEAD = 1.1


class Choice(NamedTuple):
    onednn_for_matrices: bool = False
    bags_for_rows: bool = False


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _lead(other: Callable[[], object], default: Callable[[], object]) -> float:
    """How many times as fast `other` is, turn by turn: a shared core's speed drifts."""
    return statistics.median(_seconds(default) / _seconds(other) for _ in range(_ROUNDS))


@torch.no_grad()
def leads(kernel_for_rows: Callable[[tuple[int, ...]], Callable[..., torch.Tensor]]) -> list[float]:
    """One for each field of a `Choice`. It takes about half a second."""
    if not torch.backends.mkldnn.is_available():
        return [0.0, 0.0]
    with _torch.no_dispatch_modes(), torch.autocast("cpu", enabled=False):
        weights = torch.ones(_MATRICES, _WIDTH, _WIDTH, dtype=torch.float32, device="cpu").unbind()
        rows, row, by_rows = weights[1][:_ROWS], weights[1][:1], kernel_for_rows((1, _WIDTH))
        return [
            _lead(
                lambda: _torch.onednn_linear(rows, weights[0]), lambda: F.linear(rows, weights[0])
            ),
            _lead(
                lambda: [by_rows(row, w) for w in weights],
                lambda: [F.linear(row, w) for w in weights],
            ),
        ]


def _is_clear(leads: tuple[float, ...]) -> bool:
    return min(leads) > 1 and sum(leads) / len(leads) > _CLEAR_LEAD


def choice_from(of_ranks: list[list[float]]) -> Choice:
    return Choice(*map(_is_clear, zip(*of_ranks, strict=True)))
