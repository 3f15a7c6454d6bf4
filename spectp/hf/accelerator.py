"""accelerate's Accelerator on a tensor x data mesh."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from spectp import checkpoint
from spectp.comm.launch import start_distributed
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.hf.accelerate_config import taking_over
from spectp.hf.accelerator_state import SavingState
from spectp.hf.sample_order import ResumableOrder
from spectp.hf.streams import stream_loader
from spectp.runtime import data_ranks
from spectp.runtime.parallelize import ParallelConfig, Parallelizer
from spectp.tensor.boundaries import full_tensor
from spectp.zero.optimizer_state import shard_state_when_loaded
from spectp.zero.wrapper_module import Wrapper
from spectp.zero.wrappers import no_sync

_AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Scheduler(AcceleratedScheduler):
    """Steps once for each data rank, where accelerate's scheduler steps once for each process."""

    def __init__(self, steps: int, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options, split_batches=True)  # which means a single step
        self._steps = steps

    def step(self, *args: Any, **kwargs: Any) -> None:
        super().step(*args, **kwargs)
        is_due = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self._steps - 1 if is_due else 0):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)


def only_tensors(data: Any) -> bool:
    try:
        recursively_apply(id, data, error_on_other_type=True)
    except TypeError:
        return False
    return True


class Accelerator(SavingState):
    """A drop-in for `accelerate.Accelerator`, to which a tensor group is one process.

    `prepare` sets models up with `init_module`, and shards loaders over the data ranks.

    Args:
        args: The arguments of `accelerate.Accelerator`.
        pg: The mesh. By default that of the degrees, or of a model that is split already.
        tp_degree: How many ranks split each weight.
        cp_degree: How many ranks split each sequence.
        zero_stage: As for `init_module`. If it is above 0 and no mesh is given, all ranks are data
            ranks.
        dp_replicate_degree: How many copies of the ZeRO state there are.
        compute_dtype: As for `init_module`.
        ep_degree: How many data ranks share one set of experts.
        offload: As for `init_module`.
        options: The keyword arguments of `accelerate.Accelerator`.

    Example:
        >>> accelerator = spectp.hf.Accelerator(tp_degree=2, zero_stage=1)
        >>> model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    """

    def __init__(
        self,
        *args: Any,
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
        start_distributed()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
            options["cpu"] = True  # Otherwise accelerate would treat each rank as a single process.
        with taking_over(options.pop("parallelism_config", None), config) as config:
            self._parallelizer = Parallelizer(pg, config)
            super().__init__(*args, **options)
        state, plugins = self.state, ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin")
        if incompatible := next((name for name in plugins if getattr(state, name, None)), None):
            raise ShardError(f"spectp splits the model itself, and cannot work with {incompatible}")
        if state.num_processes != self.pg.world_size():
            raise ShardError(
                f"accelerate sees {state.num_processes} of the {self.pg.world_size()} ranks: it "
                "was started earlier, without cpu=True. Make this Accelerator before any other"
            )

    @property
    def pg(self) -> ProcessGroup:
        """The mesh that the models are set up on."""
        return self._parallelizer.pg

    @property
    def num_processes(self) -> int:
        """The number of data ranks."""
        return self.pg.dp_world_size()

    @property
    def process_index(self) -> int:
        """The data rank. For what one process should do, ask `is_main_process`."""
        return self.pg.dp_local_rank()

    def prepare(self, *args: Any, device_placement: list[bool] | None = None) -> Any:
        for model in (one for one in args if isinstance(one, nn.Module)):  # before the loaders
            self._parallelizer.follow(model)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        moves = self.device_placement if device_placement is None else device_placement
        autocast_dtype = _AUTOCAST_DTYPES.get(self.mixed_precision) if self.native_amp else None
        self._parallelizer.parallelize(model, self.device if moves else None, autocast_dtype)
        # In evaluation mode, accelerate adds mixed precision and compiling, and not DDP.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, *args: Any, **options: Any) -> Any:
        if isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, "optimizer"):
            shard_state_when_loaded(optimizer)
        return super().prepare_optimizer(optimizer, *args, **options)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        if isinstance(scheduler, AcceleratedScheduler):
            return super().prepare_scheduler(scheduler)
        stock = super().prepare_scheduler(scheduler)
        steps = 1 if self.split_batches else self._parallelizer.commit().dp_world_size()
        self._schedulers[-1] = _Scheduler(
            steps, scheduler, stock.optimizers, step_with_optimizer=stock.step_with_optimizer
        )
        return self._schedulers[-1]

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            pg = self._parallelizer.commit()
            moves = self.device_placement if device_placement is None else device_placement
            data_loader = self._prepared_loader(data_loader, pg, moves)
            vars(data_loader)["_is_accelerate_prepared"] = True
        return super().prepare_data_loader(data_loader)

    def _data_seed(self) -> int:
        """The configured seed, else the first data rank's torch seed, since their seeds differ."""
        if (seed := self.dataloader_config.data_seed) is not None:
            return int(seed)
        return data_ranks.sizes_of(torch.initial_seed(), data_ranks.barrier(self.pg))[0]

    def _prepared_loader(self, loader: DataLoader[Any], pg: ProcessGroup, moves: bool) -> Any:
        """Shards `loader` as accelerate would, but over the data ranks and not all processes."""
        is_stream = isinstance(loader.dataset, IterableDataset)
        if is_stream and self.dispatch_batches is not False and pg.world_size() > 1:
            return stream_loader(
                loader,
                pg,
                self.split_batches,
                device=self.device if moves else None,
                use_stateful_dataloader=self.use_stateful_dataloader,
                _non_blocking=self.non_blocking,
            )
        # For one process, accelerate leaves the shuffle to the default generator.
        synchronized = ["torch"] if pg.mesh.dp == 1 < pg.replica.size else []
        prepared = prepare_data_loader(
            loader,
            self.device,
            num_processes=pg.dp_world_size(),
            process_index=pg.dp_local_rank(),
            split_batches=self.split_batches,
            put_on_device=moves,
            rng_types=[*self.rng_types, *synchronized],
            dispatch_batches=False,
            even_batches=self.even_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self._data_seed(),
            non_blocking=self.non_blocking,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        if not (is_stream or self.use_stateful_dataloader or prepared.batch_sampler is None):
            ResumableOrder.install(prepared)
        return prepared

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with no_sync(model, reduce_scatter=True):
            yield

    def _own_count(self, for_metrics: bool) -> int | None:
        """How many of this rank's rows count, if not all do."""
        return None

    def _gather(self, data: Any, count: int | None, as_objects: bool) -> Any:
        if as_objects:
            return data_ranks.gather_items(data, self.pg, count)
        gather = data_ranks.gather_rows
        return recursively_apply(gather, data, self.pg, count, error_on_other_type=True)

    def gather(self, tensor: Any) -> Any:
        return self._gather(tensor, self._own_count(for_metrics=False), as_objects=False)

    def gather_object(self, items: Any) -> list[Any]:
        """Gathers Python objects over the data ranks. Every rank must call it.

        Args:
            items: This data rank's list of picklable objects.

        Returns:
            The items of all data ranks, in their order.
        """
        return self._gather(items, self._own_count(for_metrics=False), as_objects=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        as_objects = use_gather_object or not only_tensors(input_data)
        data = self._gather(input_data, self._own_count(for_metrics=True), as_objects)
        rows = self.gradient_state.remainder
        if not self.gradient_state.end_of_dataloader or rows <= 0:
            return data
        return data[:rows] if as_objects else recursively_apply(lambda t: t[:rows], data)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        how = reduction if reduction in ("mean", "max") else "sum"
        return recursively_apply(data_ranks.reduce, tensor, self.pg, how, error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        def pad(one: Tensor) -> Tensor:
            one = full_tensor(one)
            if not -one.ndim <= dim < one.ndim:
                return one
            lengths = data_ranks.sizes_of(one.shape[dim], data_ranks.barrier(self.pg))
            lack, later_dims = max(lengths) - one.shape[dim], one.ndim - 1 - dim % one.ndim
            widths = [0, 0] * later_dims + ([lack, 0] if pad_first else [0, lack])
            return nn.functional.pad(one, widths, value=pad_index) if lack else one

        return recursively_apply(pad, tensor, error_on_other_type=True)

    @contextmanager
    def split_between_processes(self, inputs: object, apply_padding: bool = False) -> Iterator[Any]:
        if isinstance(inputs, dict):
            yield {key: self._own_part(value, apply_padding) for key, value in inputs.items()}
        else:
            yield self._own_part(inputs, apply_padding)

    def _own_part(self, items: Any, pads: bool) -> Any:
        (size, extra), rank = divmod(len(items), self.num_processes), self.process_index
        start = rank * size + min(rank, extra)
        chosen = [*range(start, start + size + (rank < extra))]
        chosen += [len(items) - 1] * (pads and rank >= extra > 0)
        if isinstance(items, list | tuple):
            return type(items)(items[index] for index in chosen)
        return items.select(chosen) if hasattr(items, "column_names") else items[chosen]

    def wait_for_everyone(self) -> None:
        data_ranks.barrier(self.pg)
        super().wait_for_everyone()

    def unwrap_model(self, model: nn.Module, *args: Any, **options: Any) -> nn.Module:
        inner: nn.Module = super().unwrap_model(model, *args, **options)
        return inner.module if isinstance(inner, Wrapper) else inner

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Whole tensors, on every rank. All ranks must call it."""
        data_ranks.barrier(self.pg)
        return checkpoint.full_state_dict(model)

    def save_model(
        self,
        model: nn.Module,
        save_directory: Any,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Writes safetensors that plain `from_pretrained` opens. All ranks must call it."""
        data_ranks.barrier(self.pg)
        checkpoint.export(save_directory, model, max_shard_size=max_shard_size)
