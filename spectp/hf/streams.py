"""An Accelerator's loader for an IterableDataset."""

from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.runtime.batch_sharding import sharded_loader


class _OwnBatches(IterableDataset[Any]):
    """This rank's batches. Its other attributes are those of the user's dataset."""

    def __init__(self, dataset: Any, pairs: Any, note_samples: Callable[[int], None]) -> None:
        self.dataset, self._pairs, self._note_samples = dataset, pairs, note_samples

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __iter__(self) -> Iterator[Any]:
        for batch, batch_info in self._pairs:
            self._note_samples(batch_info.everyone)
            yield batch


class _SizedOwnBatches(_OwnBatches):
    total_length = property(lambda self: len(self.dataset))

    def __len__(self) -> int:
        return len(self._pairs)


class _StreamLoader(DataLoaderShard):
    total_batch_size: int | None = None


def _as_it_is(batch: Any) -> Any:
    return batch


def stream_loader(
    loader: DataLoader[Any], pg: ProcessGroup, splits_batches: bool, **options: Any
) -> Any:
    """As in accelerate, the first samples fill the last step, and gather_for_metrics drops them."""
    ranks, size = pg.dp_world_size(), loader.batch_size
    if splits_batches and size:
        if size % ranks:
            raise ShardError(f"with split_batches, batch_size must be a multiple of {ranks}")
        size //= ranks
    pairs = sharded_loader(loader, pg, is_training=True, pads=True, batch_size=size)

    def note_samples(count: int) -> None:
        is_short = size and count < size * ranks
        for one in prepared.gradient_state.dataloader_references:  # skip_first_batches makes others
            if one is not None and one.dataset is dataset:
                one.remainder = count if is_short else -1

    kind = _SizedOwnBatches if isinstance(loader.dataset, Sized) else _OwnBatches
    dataset = kind(loader.dataset, pairs, note_samples)
    options |= {"batch_size": None, "collate_fn": _as_it_is, "generator": torch.Generator()}
    prepared = _StreamLoader(dataset, **options)
    prepared.total_batch_size = size and size * ranks
    return prepared
