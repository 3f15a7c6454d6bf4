"""What the two strategies share. Each derives from Lightning's for DDP, which starts the ranks."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError, ShardError
from spectp.libraries import derives_from
from spectp.runtime import data_ranks
from spectp.runtime.guards import finish_checks
from spectp.runtime.parallelize import ParallelConfig, Parallelizer
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import SpecTensor

_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class OnMesh:
    """Makes a strategy's collectives span the data ranks, so a tensor group is one process."""

    checkpoint_io: Any
    root_device: torch.device

    def __init__(
        self,
        pg: ProcessGroup | None = None,
        tp_degree: int | None = None,
        cp_degree: int = 1,
        zero_stage: int = 0,
        dp_replicate_degree: int = 1,
        compute_dtype: torch.dtype | None = None,
        ep_degree: int = 1,
        offload: bool = False,
        **options: Any,
    ) -> None:
        config = ParallelConfig(
            tp_degree, cp_degree, ep_degree, dp_replicate_degree, zero_stage, compute_dtype, offload
        )
        self._parallelizer = Parallelizer(pg, config)
        super().__init__(**options)

    @property
    def pg(self) -> ProcessGroup:
        """The mesh that the models are set up on."""
        return self._parallelizer.pg

    @property
    def distributed_sampler_kwargs(self) -> Any:
        pg = self._parallelizer.commit()
        return {"num_replicas": pg.dp_world_size(), "rank": pg.dp_local_rank()}

    def _check_world(self: Any) -> None:
        if self.world_size != self.pg.world_size():
            raise ShardError(
                f"Lightning counts {self.world_size} processes, but {self.pg.world_size()} are "
                "running: set devices= to the number of ranks on each host"
            )

    def _parallelize(self, module: nn.Module, precision: str) -> None:
        autocast_dtype = _AUTOCAST_DTYPES.get(precision)
        self._parallelizer.parallelize(module, self.root_device, autocast_dtype)
        for metric in module.modules() if self.pg.replica.size > 1 else ():
            is_metric = derives_from(type(metric), "torchmetrics.metric")
            # The default group would count each sample once for every tensor rank.
            if is_metric and metric.process_group is None:
                metric.process_group = self.pg.dp_process_group()

    def _barrier(self) -> None:
        if torch.distributed.is_initialized():
            data_ranks.barrier(self.pg)

    def _data_group(self, group: Any) -> Any:
        is_everyone = group is None or group is torch.distributed.group.WORLD
        if not is_everyone or not torch.distributed.is_initialized():
            return group
        self._barrier()
        return self.pg.dp_process_group()

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        whole = full_tensor(tensor)
        return super().all_gather(whole, self._data_group(group), sync_grads)  # type: ignore[misc]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        self._barrier()
        return all != self.pg.everyone.union("a decision", [bool(decision) != all])[0]

    def barrier(self, *args: Any, **options: Any) -> None:
        self._barrier()
        super().barrier(*args, **options)  # type: ignore[misc]

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        self._barrier()
        return super().broadcast(obj, src)  # type: ignore[misc]

    def _save_whole(self, state: Mapping[str, Any], path: Any, storage_options: Any) -> None:
        """Lightning's usual file, which any layout loads. Only the first rank holds it whole."""
        is_first = self.pg.rank() == 0

        def whole(tensor: Tensor) -> Tensor | None:
            value = full_tensor(tensor.detach())
            return value.cpu() if is_first else None

        self._barrier()
        state = apply_to_collection(state, SpecTensor, whole, allow_frozen=True)
        finish_checks(self.pg, self.pg.everyone)
        with propagate_errors(self.pg.everyone, "saving a checkpoint", CheckpointError):
            if is_first:
                self.checkpoint_io.save_checkpoint(state, path, storage_options=storage_options)
