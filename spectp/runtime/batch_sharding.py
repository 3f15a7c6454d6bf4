"""Shards one process's batches over the data ranks, before they are loaded and collated.

In each step, data rank r gets the r-th of the next batches. No sample is lost or counted twice:
where batches run out, a rank runs the model on a *dummy batch*, which does not count.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import cycle, islice
from operator import itemgetter
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from spectp.comm.process_group import ProcessGroup
from spectp.runtime import random_state
from spectp.runtime.data_ranks import barrier

_LOADER_OPTIONS = (
    "num_workers pin_memory timeout worker_init_fn multiprocessing_context generator "
    "prefetch_factor persistent_workers in_order"
)


class BatchInfo(NamedTuple):
    """Describes the batch that a rank got in one step."""

    samples: int  # the real samples in this rank's batch; 0 for a dummy batch
    is_full: bool
    everyone: int  # the real samples on all ranks together


class _BatchSharder:
    def __init__(self, loader: DataLoader[Any], pg: ProcessGroup, pads: bool) -> None:
        self._pg, self._rank, self.ranks = pg, pg.dp_local_rank(), pg.dp_world_size()
        self._pads = pads
        self.size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.drops = loader.drop_last or getattr(loader.batch_sampler, "drop_last", False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pg": None}  # a worker process is no rank

    def shard(
        self, batches: Iterable[list[Any]], drops_steps: bool
    ) -> Iterator[tuple[Any, BatchInfo]]:
        source, first = self._drawn_alike(iter(batches)), list[Any]()
        while step := list(islice(source, self.ranks)):
            first = first or [sample for batch in step for sample in batch]
            if drops_steps and len(step) < self.ranks:
                return
            size, total = self.size or len(step[0]), sum(map(len, step))
            own = step[self._rank] if self._rank < len(step) else []
            batch_info = BatchInfo(len(own), bool(own) and len(own) >= (self.size or 0), total)
            if self._pads and self.ranks > 1 and not batch_info.is_full:
                start = max(0, self._rank * size - total)
                own = [*own, *islice(cycle(first), start, start + size - len(own))]
            yield own or step[0], batch_info

    def _drawn_alike(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Iterates under one random state, since the data ranks' default generators differ."""
        if self.ranks == 1 or get_worker_info() is not None:
            yield from batches
            return
        state = pickle.dumps(random_state.states())
        shared, keeps = pickle.loads(barrier(self._pg).exchange_bytes("a shuffle", state)[0]), True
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
    """Every rank reads all of the stream, and collates its own part."""

    def __init__(self, loader: DataLoader[Any], sharder: _BatchSharder, drops_steps: bool) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._sharder, self._drops_steps = loader.collate_fn, sharder, drops_steps

    def _batches(self) -> Iterator[list[Any]]:
        samples, size = iter(self._dataset), self._sharder.size or 1
        while batch := list(islice(samples, size)):
            if len(batch) == size or not self._sharder.drops:
                yield batch

    def __iter__(self) -> Iterator[tuple[Any, BatchInfo]]:
        for samples, batch_info in self._sharder.shard(self._batches(), self._drops_steps):
            yield self._collate(samples if self._sharder.size else samples[0]), batch_info


class _SizedStream(_Stream):
    def __len__(self) -> int:
        size, ranks = self._sharder.size or 1, self._sharder.ranks
        batches = (len(self._dataset) + (0 if self._sharder.drops else size - 1)) // size
        return (batches + (0 if self._drops_steps else ranks - 1)) // ranks


def sharded_loader(
    loader: DataLoader[Any], pg: ProcessGroup, *, is_training: bool, pads: bool = False
) -> DataLoader[Any]:
    """A loader of (batch, BatchInfo). With `pads`, the first samples fill up short batches.

    In training, `drop_last` drops a step in which some rank has no batch, as it would drop a short
    global batch.
    """
    sharder = _BatchSharder(loader, pg, pads)
    drops_steps = is_training and sharder.drops
    options = {name: getattr(loader, name) for name in _LOADER_OPTIONS.split()}
    data: Any
    if isinstance(loader.dataset, IterableDataset):
        kind: Callable[..., Any] = _SizedStream if isinstance(loader.dataset, Sized) else _Stream
        data = kind(loader, sharder, drops_steps)
    else:
        data, options["batch_sampler"] = (
            _Batches(loader),
            _ShardedBatchSampler(loader, sharder, drops_steps),
        )
    return DataLoader(data, collate_fn=itemgetter(0), **options)
