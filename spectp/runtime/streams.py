"""The first rank reads a stream, and sends each data rank its batches.

Ranks that each read it would get other orders from any shuffle that is not seeded alike, and would
then repeat some samples and drop others.
"""

import pickle
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from spectp import _torch
from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.runtime import random_state
from spectp.runtime.data_ranks import barrier


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """pickle would write all of the storage that a slice belongs to."""
    is_slice = tensor.layout is torch.strided and tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.clone() if is_slice else tensor


def _packed(step: list[Any] | None) -> bytes:
    """Each batch is pickled by itself, so that a rank unpickles only its own."""
    batches = [pickle.dumps(_torch.tree_map_only(torch.Tensor, _compact, b)) for b in step or ()]
    return pickle.dumps((batches, random_state.states(random_state.of_torch())[0]))


class _Dispatched(IterableDataset[Any]):
    """Yields this rank's batch of each step that the first rank reads from `steps`."""

    def __init__(self, steps: DataLoader[Any], pg: ProcessGroup) -> None:
        self._steps, self._pg = steps, pg

    def _read(self) -> Iterator[Any]:
        yield from self._steps

    def __iter__(self) -> Iterator[Any]:
        everyone, steps, data_rank = self._pg.everyone, self._read(), self._pg.dp_local_rank()
        if everyone.size == 1:
            yield from (step[0] for step in steps)
            return
        while True:
            barrier(self._pg)
            with propagate_errors(everyone, "reading a stream", ShardError):
                message = _packed(next(steps, None)) if everyone.rank == 0 else b"-"
            batches, state = pickle.loads(everyone.broadcast_bytes("a stream's batches", message))
            if data_rank == 0:  # the reader's tensor group must go on from the same random state
                random_state.set_states([state], random_state.of_torch()[:1])
            if not batches:
                return
            yield pickle.loads(batches[data_rank])


class _SizedDispatched(_Dispatched):
    def __len__(self) -> int:
        return len(self._steps)


def dispatched(steps: DataLoader[Any], pg: ProcessGroup) -> IterableDataset[Any]:
    """This rank's item of each step, which is a list with one for every data rank."""
    return (_SizedDispatched if isinstance(steps.dataset, Sized) else _Dispatched)(steps, pg)
