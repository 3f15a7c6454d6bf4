"""Any of transformers' Trainers on a tensor x data mesh.

`parallel` puts a class between two others. `_Around` comes first, and wraps whatever steps and
loops the class has. `_Beneath` comes just before the stock Trainer, where the model and the
arguments have their final form. To all of them, a tensor group is one process.
"""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import has_length

from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError
from spectp.hf import patches
from spectp.hf.accelerate_config import taking_over
from spectp.hf.arguments import fit_to_mesh, refuse_unsupported, see_all_ranks
from spectp.hf.batch_sharding import ShardedLoader, TrainerAccelerator
from spectp.hf.loss_terms import share_of_loss
from spectp.hf.loss_weights import LossWeight, loss_weights
from spectp.hf.preemption import saving_on_sigterm
from spectp.hf.trainer_checkpoints import Checkpointing
from spectp.runtime.data_ranks import barrier, seed_apart
from spectp.runtime.parallelize import ParallelConfig, Parallelizer
from spectp.tensor.saved_tensors import Hooks
from spectp.zero.wrapper_module import Wrapper

T = TypeVar("T", bound=type)


class _Beneath(Checkpointing):
    """Sets the model up, and replaces the stock Trainer's accelerator with ours."""

    accelerator: TrainerAccelerator
    _parallelizer: Parallelizer

    def __init__(self, model: Any = None, *args: Any, **options: Any) -> None:
        if model is None:
            raise ShardError("spectp's Trainer needs a model, and does without model_init")
        super().__init__(model.module if isinstance(model, Wrapper) else model, *args, **options)

    def _build_accelerator_args(self, **options: Any) -> dict[str, Any]:
        self._accelerator_options: dict[str, Any] = super()._build_accelerator_args(**options)
        return self._accelerator_options

    def create_accelerator_and_postprocess(self) -> None:
        refuse_unsupported(self.args)
        self._parallelizer.follow(self.model)
        self.pg = self._parallelizer.commit()
        fit_to_mesh(self.args, self.pg)
        super().create_accelerator_and_postprocess()
        self._parallelizer.parallelize(self.model, self.args.device)
        options = self._accelerator_options | asdict(self._parallelizer.config)
        self.accelerator = TrainerAccelerator(pg=self.pg, **options)
        self.accelerator.pads = any(name == "gather" for _, name in patches.imported_gathers(self))
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )

    def _get_train_sampler(self, *args: Any, **options: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **options)
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size *= self.pg.dp_world_size()
        return sampler

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, ShardedLoader):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        steps = args.gradient_accumulation_steps
        return int(self._train_batch_size * steps * self.pg.dp_world_size())

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """For bitsandbytes' optimizers, the stock method tells embeddings apart by address."""
        with patches.with_addresses(self.model):
            return super().create_optimizer(*args, **kwargs)


class _Around:
    """Takes the parallel arguments, and weighs each data rank's loss around the class's steps."""

    def __init__(
        self: Any,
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
        def own(value: Any) -> Any:
            if isinstance(value, transformers.TrainingArguments):
                value = see_all_ranks(copy.copy(value))
                value.parallelism_config = None
            return value

        config = ParallelConfig(
            tp_degree, cp_degree, ep_degree, dp_replicate_degree, zero_stage, compute_dtype, offload
        )
        given = (
            v for v in (*args, *options.values()) if isinstance(v, transformers.TrainingArguments)
        )
        self._loss_weights, self._loss_weight = deque[LossWeight](), None
        with taking_over(next((one.parallelism_config for one in given), None), config) as config:
            self._parallelizer = Parallelizer(pg, config)
            args, options = tuple(map(own, args)), {key: own(v) for key, v in options.items()}
            # DPO may score its reference model at once, which needs the split head.
            with patches.splitting_trl_head(), patches.loading_into_shards(self._parallelizer):
                super().__init__(*args, **options)
        # TRL's offloading of activations works on their memory, so it must get bare shards.
        for offloading in vars(self).values():
            if isinstance(offloading, torch.autograd.graph.saved_tensors_hooks):
                hooks = Hooks(offloading.pack_hook, offloading.unpack_hook, on_shards=True)
                offloading.pack_hook, offloading.unpack_hook = hooks.pack, hooks.unpack

    def train(self: Any, *args: Any, **options: Any) -> Any:
        seed_apart(self.pg)
        with (
            patches.gathering_over_data_ranks(self),
            patches.splitting_trl_head(),
            saving_on_sigterm(self),
        ):
            return super().train(*args, **options)  # type: ignore[misc]

    def get_train_dataloader(self: Any) -> Any:
        self.accelerator.is_making_training_loader = True
        try:
            return super().get_train_dataloader()  # type: ignore[misc]
        finally:
            self.accelerator.is_making_training_loader = False

    def get_batch_samples(self: Any, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Takes a step's batches, works out their weights, and counts the targets of all ranks."""
        infos: list[Any] = []

        def noting_infos() -> Iterator[Any]:
            end = object()
            while (batch := next(epoch_iterator, end)) is not end:
                infos.append(self.accelerator.batch_info)
                yield batch

        seed_apart(self.pg)
        self.accelerator.batch_info = None
        batches, items = super().get_batch_samples(noting_infos(), num_batches, device)  # type: ignore[misc]
        self.accelerator.batch_info, axis = None, barrier(self.pg)
        self._loss_weights.clear()
        if axis.size == 1:
            return batches, items
        # A subclass that makes batches of its own leaves them without a BatchInfo.
        known = infos if len(infos) == len(batches) else [None] * len(batches)
        pairs = list(zip(batches, known, strict=True))
        main_input = getattr(self.model, "main_input_name", "input_ids")
        self._loss_weights += loss_weights(pairs, axis, self._loss_shifts_labels, main_input)
        real = [batch for batch, batch_info in pairs if not batch_info or batch_info.samples]
        if len(real) < len(batches):
            items = self._get_num_items_in_batch(real, device)
        counts = axis.exchange_json("targets", None if items is None else float(items))
        found = [count for count in counts if count is not None]
        return batches, torch.tensor(sum(found), device=device) if found else None

    def training_step(
        self: Any, model: nn.Module, inputs: object, num_items_in_batch: Any = None
    ) -> Tensor:
        """Runs the class's own step, with the loss weighed by this rank's share of the batch."""
        self._loss_weight = share = self._loss_weights.popleft() if self._loss_weights else None
        if share is None:
            return super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        # Scaling both the count and the loss is right whether or not the loss divides by the count,
        # and auxiliary terms keep their weight.
        if num_items_in_batch is not None and share.part:
            num_items_in_batch = num_items_in_batch * share.part
        accelerator = self.accelerator
        accelerator.batch_info = share.batch_info
        accelerator.loss_weight = share.part * self.pg.dp_world_size()
        try:
            loss: Tensor = super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
            weight = accelerator.loss_weight
        finally:
            accelerator.batch_info, accelerator.loss_weight = None, 1.0
        return loss * weight if weight else torch.zeros_like(loss)

    def compute_loss(self: Any, *args: Any, **options: Any) -> Any:
        with patches.refusing_gathers_over_copies(self.pg), patches.splitting_trl_head():
            found = super().compute_loss(*args, **options)  # type: ignore[misc]
        loss, share = found[0] if isinstance(found, tuple) else found, self._loss_weight
        if share and torch.is_grad_enabled() and isinstance(loss, Tensor):
            rows, axis = share.batch_info.samples if share.batch_info else 1, barrier(self.pg)
            self.accelerator.loss_weight = share_of_loss(loss, rows, share.part, axis) * axis.size
        return found

    def _track_num_input_tokens(self: Any, inputs: object) -> None:
        """Tells the accelerator about the batch, so that a dummy batch's tokens do not count."""
        self.accelerator.batch_info = self._loss_weight and self._loss_weight.batch_info
        try:
            super()._track_num_input_tokens(inputs)  # type: ignore[misc]
        finally:
            self.accelerator.batch_info = None

    def floating_point_ops(self: Any, inputs: object) -> float:
        """This rank's share of the batch's FLOPs, which the stock Trainer sums over ranks."""
        own = super().floating_point_ops(inputs)  # type: ignore[misc]
        return float(
            own * (self._loss_weight.elements if self._loss_weight else 1) / self.pg.world_size()
        )

    def evaluation_loop(self: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
        seed_apart(self.pg)
        with (
            patches.gathering_over_data_ranks(self),
            patches.splitting_trl_head(),
            patches.evaluating_on_every_rank(self),
        ):
            self._parallelizer.align_buffers(self.model)
            output = super().evaluation_loop(dataloader, *args, **options)  # type: ignore[misc]
        is_stream = isinstance(dataloader, ShardedLoader) and not has_length(dataloader.dataset)
        return output._replace(num_samples=dataloader.samples_seen) if is_stream else output


def _check_overrides(*classes: type) -> None:
    """Raises if transformers has renamed a method that we override, which would never be called."""
    methods = (name for kind in classes for name, one in vars(kind).items() if callable(one))
    if missing := [name for name in methods if not hasattr(transformers.Trainer, name)]:
        raise ShardError(
            f"spectp's Trainer overrides {', '.join(missing)}, which the Trainer of transformers "
            f"{transformers.__version__} does not have. Upgrade spectp, or use transformers 5.27"
        )


@cache
def parallel(trainer_class: T) -> T:
    """Makes a subclass of a Trainer that trains on a mesh.

    Beside its own arguments, the subclass takes those of `spectp.hf.Accelerator`: `pg`,
    `tp_degree`, `cp_degree`, `ep_degree`, `dp_replicate_degree`, `zero_stage`, `compute_dtype` and
    `offload`. A step's global batch is `per_device_train_batch_size` x data ranks x accumulation
    steps. On SIGTERM, `train()` ends the step, saves a checkpoint and returns.

    Args:
        trainer_class: `transformers.Trainer`, or a subclass such as TRL's.

    Returns:
        The subclass.

    Example:
        >>> trainer = spectp.hf.parallel(trl.SFTTrainer)(model, args, zero_stage=3)
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise ShardError(
            f"parallel takes transformers.Trainer or a subclass of it, not {trainer_class!r}"
        )
    if issubclass(trainer_class, _Around):
        return trainer_class
    _check_overrides(_Around, _Beneath, Checkpointing)
    between = () if trainer_class is transformers.Trainer else (trainer_class,)
    members = {"__doc__": trainer_class.__doc__, "__module__": "spectp.hf"}
    return type(trainer_class.__name__, (_Around, *between, _Beneath), members)  # type: ignore[return-value]


Trainer: Any = parallel(transformers.Trainer)
Trainer.__doc__ = """A drop-in for `transformers.Trainer`: see `parallel` for what it adds."""
