"""Shards a dataset over the data ranks."""

from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from spectp.comm.process_group import ProcessGroup


class DataSampler(DistributedSampler[Any]):
    """A DistributedSampler over the data axis: the ranks of a tensor group get the same samples.

    With `batch_size=n` on each of d data ranks, step k has the samples that one process with
    `batch_size=n * d` and the same seed has. Call `set_epoch` each epoch to reshuffle.

    Args:
        dataset: A dataset that has a length.
        pg: The mesh. By default all ranks are tensor ranks, and so get all the samples.
        shuffle: Whether to shuffle the samples.
        seed: The seed of the shuffle, which must be the same on all ranks.
        drop_last: Whether to drop the samples that do not divide among the data ranks. Otherwise
            some are repeated.

    Example:
        >>> loader = DataLoader(dataset, batch_size=8, sampler=spectp.DataSampler(dataset, pg))
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        pg: ProcessGroup | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        pg = pg or ProcessGroup()
        super().__init__(dataset, pg.dp_world_size(), pg.dp_local_rank(), shuffle, seed, drop_last)
