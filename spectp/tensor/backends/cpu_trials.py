"""Times the kernels that torch ships for products, to find the fastest on this processor.

In float32 the default, MKL, is the fastest on some processors and takes twice as long on others.
Another kernel is taken only if it wins on every rank, and clearly on average.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch

_WIDTH, _ROWS, _ROUNDS = 768, 256, 21
_MATRICES = 24  # for single rows: too many to stay in a cache, as in decoding
_CLEAR_LEAD = 1.1
_HALVES = torch.bfloat16, torch.float16


class Choice(NamedTuple):
    onednn_for_matrices: bool = False
    bags_for_rows: bool = False
    widens_bfloat16: bool = False
    widens_float16: bool = False

    def widens(self, dtype: torch.dtype) -> bool:
        return dict(zip(_HALVES, self[2:], strict=True)).get(dtype, False)


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _lead(other: Callable[[], object], default: Callable[[], object]) -> float:
    """The speedup of `other`, from paired runs, because the speed of a shared core drifts."""
    return statistics.median(_seconds(default) / _seconds(other) for _ in range(_ROUNDS))


def _matrices_in(shards: Iterable[Tensor]) -> Iterator[Tensor]:
    """Views of the model's own memory, so that the trial adds next to nothing to its peak."""
    for shard in shards:
        is_float = shard.is_cpu and shard.dtype == torch.float32
        if is_float and _torch.is_ordinary(shard) and shard.is_contiguous():
            count = shard.numel() // _WIDTH**2
            yield from shard.view(-1)[: count * _WIDTH**2].view(count, _WIDTH, _WIDTH)


@torch.no_grad()
def leads(
    kernel_for_rows: Callable[[tuple[int, ...]], Callable[..., Tensor]], shards: Iterable[Tensor]
) -> list[float]:
    """A speedup for each field of `Choice`. Measuring takes about half a second."""
    if not torch.backends.mkldnn.is_available():
        return [0.0] * len(Choice())
    with _torch.no_dispatch_modes(), torch.autocast("cpu", enabled=False):
        matrix = torch.ones(_WIDTH, _WIDTH, dtype=torch.float32, device="cpu")
        weights = [matrix, *islice(_matrices_in(shards), _MATRICES)]
        rows, row, by_rows = matrix[:_ROWS], matrix[:1], kernel_for_rows((1, _WIDTH))
        return [
            _lead(lambda: _torch.onednn_linear(rows, matrix), lambda: F.linear(rows, matrix)),
            _lead(
                lambda: [by_rows(row, w) for w in weights],
                lambda: [F.linear(row, w) for w in weights],
            ),
            *(0.0 if _torch.onednn_has(dtype) else math.inf for dtype in _HALVES),  # no contest
        ]


def _is_clear(leads: tuple[float, ...]) -> bool:
    return min(leads) > 1 and sum(leads) / len(leads) > _CLEAR_LEAD


def choice_from(of_ranks: list[list[float]]) -> Choice:
    return Choice(*map(_is_clear, zip(*of_ranks, strict=True)))
