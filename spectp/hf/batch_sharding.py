"""The Accelerator inside a Trainer. It pads no batch, and weighs each rank's loss instead."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch import Tensor
from torch.utils.data import DataLoader
from transformers.trainer_utils import seed_worker

from spectp.comm.process_group import ProcessGroup
from spectp.hf.accelerator import Accelerator, only_tensors
from spectp.runtime.batch_sharding import BatchInfo, sharded_loader


class ShardedLoader(DataLoader[Any]):
    """Yields this rank's batches, and gives `accelerator` each one's BatchInfo.

    Its other attributes are those of `whole`, the loader of one process.
    """

    def __init__(self, whole: Any, pairs: Any, accelerator: "TrainerAccelerator") -> None:
        vars(self).update(_whole=whole, _batches=pairs, _accelerator=accelerator, samples_seen=0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_whole" not in vars(self):
            raise AttributeError(name)
        return getattr(self._whole, name)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.samples_seen = 0
        try:
            for batch, batch_info in self._batches:
                self._accelerator.batch_info = batch_info = BatchInfo(*batch_info)
                self.samples_seen += batch_info.everyone
                yield batch
        finally:
            self._accelerator.batch_info = None

    def skipping(self, steps: int) -> "ShardedLoader":
        return ShardedLoader(
            self._whole, skip_first_batches(self._batches, steps), self._accelerator
        )


class TrainerAccelerator(Accelerator):
    """Gathers only the rows that count, and scales the loss by `loss_weight` in backward."""

    batch_info: BatchInfo | None = None  # of the batch that is being worked on
    loss_weight = 1.0
    is_making_training_loader = False
    pads = False  # for a trainer that finds its rows in gathered ones by the rank's index

    def _prepared_loader(self, loader: DataLoader[Any], pg: ProcessGroup, moves: bool) -> Any:
        """Prepares the loader of one process, and then shares its batches out."""
        if getattr(loader.worker_init_fn, "func", None) is seed_worker:
            workers, rank = loader.num_workers, pg.dp_local_rank()
            loader.worker_init_fn = partial(seed_worker, num_workers=workers, rank=rank)
        alone = partial(
            prepare_data_loader, num_processes=1, process_index=0, dispatch_batches=False
        )
        whole = alone(
            loader,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self._data_seed(),
        )
        pairs = sharded_loader(
            whole.base_dataloader, pg, is_training=self.is_making_training_loader, pads=self.pads
        )
        pairs = alone(pairs, self.device, put_on_device=moves, non_blocking=self.non_blocking)
        return ShardedLoader(whole, pairs, self)

    def _own_count(self, for_metrics: bool) -> int | None:
        if self.batch_info is None or self.batch_info.is_full:
            return None
        if for_metrics:
            return self.batch_info.samples
        return None if self.batch_info.samples or self.pads else 0

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        as_objects = use_gather_object or not only_tensors(input_data)
        return self._gather(input_data, self._own_count(for_metrics=True), as_objects)

    def backward(self, loss: Tensor, **options: Any) -> None:
        super().backward(loss if self.loss_weight == 1 else loss * self.loss_weight, **options)
