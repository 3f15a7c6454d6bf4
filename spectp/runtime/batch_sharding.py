"""Shards one process's batches over the data ranks, before they are loaded and collated.

In each step, data rank r gets the r-th of the next batches. No sample is lost or counted twice:
where batches run out, a rank runs the model on a *dummy batch*, which does not count.
"""

import pickle
from collections.abc import Iterable, Iterator, Sized
from itertools import cycle, islice
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from spectp.comm.process_group import ProcessGroup
from spectp.runtime import random_state
from spectp.runtime.data_ranks import barrier
from spectp.runtime.streams import dispatched

_LOADER_OPTIONS = (
    "num_workers pin_memory timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers in_order"
)
_only = itemgetter(0)


class BatchInfo(NamedTuple):
    """Describes the batch that a rank got in one step."""

    samples: int  # the real samples in this rank's batch; 0 for a dummy batch
    is_full: bool
    everyone: int  # the real samples on all ranks together


class _BatchSharder:
    """Decides which of one process's batches each data rank gets, and pads them if asked to."""

    def __init__(
        self, loader: DataLoader[Any], pg: ProcessGroup, pads: bool, size: int | None
    ) -> None:
        self._pg, self._rank, self.ranks = pg, pg.dp_local_rank(), pg.dp_world_size()
        self._pads = pads
        self.size = size or loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.drops = loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pg": None}  # a worker process is no rank

    def steps(
        self, batches: Iterator[list[Any]], drops_steps: bool
    ) -> Iterator[list[tuple[Any, BatchInfo]]]:
        """For each step, every data rank's samples."""
        first: list[Any] = []
        while step := list(islice(batches, self.ranks)):
            first = first or [sample for batch in step for sample in batch]
            if drops_steps and len(step) < self.ranks:
                return
            yield [self._share(step, rank, first) for rank in range(self.ranks)]

    def _share(self, step: list[list[Any]], rank: int, first: list[Any]) -> tuple[Any, BatchInfo]:
        size, total = self.size or len(step[0]), sum(map(len, step))
        own = step[rank] if rank < len(step) else []
        batch_info = BatchInfo(len(own), bool(own) and len(own) >= (self.size or 0), total)
        if self._pads and self.ranks > 1 and not batch_info.is_full:
            start = max(0, rank * size - total)
            own = [*own, *islice(cycle(first), start, start + size - len(own))]
        return own or step[0], batch_info

    def shard(self, batches: Iterator[Any], drops_steps: bool) -> Iterator[tuple[Any, BatchInfo]]:
        """This rank's part of `steps`, where every rank runs the sampler."""
        return map(itemgetter(self._rank), self.steps(self._drawn_alike(batches), drops_steps))

    def _drawn_alike(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Iterates under one random state, since the data ranks' default generators differ."""
        if self.ranks == 1:
            yield from batches
            return
        state = pickle.dumps(random_state.states())
        shared, keeps = pickle.loads(barrier(self._pg).broadcast_bytes("a shuffle", state)), True
        while True:
            own = random_state.states()
            random_state.set_states(shared)
            try:
                batch = next(batches, None)
            finally:
                shared = random_state.states()
                # The first rank goes on from the shuffle, as one process does.
                random_state.set_states(shared if keeps and self._rank == 0 else own)
            if batch is None:
                return
            keeps = False
            yield batch


class _ShardedBatchSampler:
    """A batch sampler. Each of its batches is one item of `_Batches`: (indices, BatchInfo)."""

    def __init__(self, loader: DataLoader[Any], sharder: _BatchSharder, drops_steps: bool) -> None:
        self._is_batched = loader.batch_sampler is not None
        self._batches: Any = loader.batch_sampler if self._is_batched else loader.sampler
        self._sharder, self._drops_steps = sharder, drops_steps

    def __iter__(self) -> Iterator[list[tuple[Any, BatchInfo]]]:
        batches = (list(one) if self._is_batched else [one] for one in _lazily(self._batches))
        return ([one] for one in self._sharder.shard(batches, self._drops_steps))

    def __len__(self) -> int:
        ranks = self._sharder.ranks
        return (len(self._batches) + (0 if self._drops_steps else ranks - 1)) // ranks


def _lazily(items: Iterable[Any]) -> Iterator[Any]:
    """`iter(items)` may draw random numbers, so it waits for the first `next`."""
    yield from items


class _Batches(Dataset[Any]):
    """A dataset whose items are collated batches, each with its BatchInfo."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None

    def __getitem__(self, item: Any) -> tuple[Any, BatchInfo]:
        indices, batch_info = item
        if not self._is_batched:
            return self._collate(self._dataset[indices[0]]), batch_info
        fetch = getattr(self._dataset, "__getitems__", None)
        return self._collate(
            fetch(indices) if fetch else [self._dataset[i] for i in indices]
        ), batch_info


class _Stream(IterableDataset[Any]):
    """Each item is one step: every data rank's batch."""

    def __init__(self, loader: DataLoader[Any], sharder: _BatchSharder, drops_steps: bool) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._sharder, self._drops_steps = loader.collate_fn, sharder, drops_steps

    def _batches(self) -> Iterator[list[Any]]:
        samples, size = iter(self._dataset), self._sharder.size or 1
        while batch := list(islice(samples, size)):
            if len(batch) == size or not self._sharder.drops:
                yield batch

    def __iter__(self) -> Iterator[list[tuple[Any, BatchInfo]]]:
        for step in self._sharder.steps(self._batches(), self._drops_steps):
            yield [(self._collate(own if self._sharder.size else own[0]), i) for own, i in step]


class _SizedStream(_Stream):
    def __len__(self) -> int:
        size, ranks = self._sharder.size or 1, self._sharder.ranks
        batches = (len(self._dataset) + (0 if self._sharder.drops else size - 1)) // size
        return (batches + (0 if self._drops_steps else ranks - 1)) // ranks


def sharded_loader(
    loader: DataLoader[Any],
    pg: ProcessGroup,
    *,
    is_training: bool,
    pads: bool = False,
    batch_size: int | None = None,
) -> DataLoader[Any]:
    """A loader of (batch, BatchInfo). With `pads`, the first samples fill up short batches.

    In training, `drop_last` drops a step in which some rank has no batch, as it would drop a short
    global batch. `batch_size` overrides a stream's.
    """
    sharder = _BatchSharder(loader, pg, pads, batch_size)
    drops_steps = is_training and sharder.drops
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS.split()}
    if not isinstance(loader.dataset, IterableDataset):
        sampler = _ShardedBatchSampler(loader, sharder, drops_steps)
        return DataLoader(_Batches(loader), batch_sampler=sampler, collate_fn=_only, **options)
    kind = _SizedStream if isinstance(loader.dataset, Sized) else _Stream
    pins = options.pop("pin_memory")
    steps = DataLoader(kind(loader, sharder, drops_steps), collate_fn=_only, **options)
    # With a generator of its own, the outer loader draws nothing that one process would not.
    stream, unused = dispatched(steps, pg), torch.Generator()
    return DataLoader(stream, collate_fn=_only, pin_memory=pins, generator=unused)
