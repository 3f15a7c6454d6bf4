"""transformers' Trainer on a tensor x data mesh.

To the stock code, every rank looks like the one process of an unsharded run: each loads the global
batch. Only `training_step` takes a data rank's rows out of it, so sampling, token counts, the last
short batch and resuming all come out as they do in one process.
"""

import copy
import inspect
import os
import warnings
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from torch import Tensor, nn
from transformers.trainer_utils import seed_worker

from spectp import checkpoint, zero
from spectp.comm.agreement import failing_together
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError, ShardError
from spectp.hf.batches import own_rows
from spectp.runtime import random_state
from spectp.runtime.init_module import init_module
from spectp.spec.mesh import DP
from spectp.tensor.data_axis import is_data_split
from spectp.tensor.placement import group_of_tensors
from spectp.zero.reducer import reducer_for
from spectp.zero.wrapper import unwrapped


class Trainer(transformers.Trainer):
    """A drop-in for `transformers.Trainer`.

    `pg` is the mesh: by default the model's, or `ProcessGroup(tp_degree)`. A model that is not
    sharded yet is given to `init_module`. `zero_stage` (0 to 3) says what the data ranks share out.
    A step's global batch is `per_device_train_batch_size` x data ranks x accumulation steps.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any
    _random_state: dict[str, Any] | None

    def __init__(
        self,
        model: nn.Module,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        pg: ProcessGroup | None = None,
        tp_degree: int | None = None,
        zero_stage: int = 0,
        **options: Any,
    ) -> None:
        if zero_stage not in (0, 1, 2, 3):
            raise ShardError(f"zero_stage must be 0, 1, 2 or 3, not {zero_stage!r}")
        args = copy.copy(args or transformers.TrainingArguments())
        if options.get("model_init") or args.deepspeed or args.fsdp or args.auto_find_batch_size:
            raise ShardError(
                "spectp's Trainer does without model_init, deepspeed, fsdp and auto_find_batch_size"
            )
        model = unwrapped(model)
        own = group_of_tensors(model.parameters())
        self.pg = pg or (own if own and tp_degree is None else ProcessGroup(tp_degree))
        if own is not None and own.mesh.tp != self.pg.mesh.tp:
            raise ShardError(f"the model is sharded on {own}, but the Trainer was given {self.pg}")
        _see_all_ranks(args, self.pg)
        if own is None:
            init_module(model, pg=self.pg)
        self.zero_stage = 3 if any(map(is_data_split, model.parameters())) else zero_stage
        if not any(map(is_data_split, model.parameters())):
            (zero.ShardedModel if zero_stage == 3 else zero.data_parallel)(
                model.to(args.device), self.pg
            )
        self._loss_weight, self._random_state = 1.0, None
        super().__init__(model, args, *others, **options)

    def create_accelerator_and_postprocess(self) -> None:
        """Keeps accelerate for mixed precision, and takes distribution out of its hands."""
        super().create_accelerator_and_postprocess()
        accelerator: Any = self.accelerator
        prepare_model, backward = accelerator.prepare_model, accelerator.backward
        accelerator.prepare_model = lambda model, *_, **__: prepare_model(
            model, False, evaluation_mode=True
        )
        accelerator.prepare_data_loader = self._unsplit_loader
        accelerator.backward = lambda loss, **options: backward(loss * self._loss_weight, **options)
        accelerator.no_sync = self._accumulating
        accelerator.gather = lambda values: values  # every rank has evaluated every row

    def _unsplit_loader(self, loader: Any, *_: Any, **__: Any) -> Any:
        if getattr(loader.worker_init_fn, "func", None) is seed_worker:
            loader.worker_init_fn = partial(seed_worker, num_workers=loader.num_workers, rank=0)
        settings = self.accelerator.dataloader_config
        return prepare_data_loader(
            loader,
            self.accelerator.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=settings.use_seedable_sampler,
            data_seed=settings.data_seed,
            non_blocking=settings.non_blocking,
        )

    def _accumulating(self, model: nn.Module) -> Any:
        """Stages 2 and 3 average every time, or gradients would stay whole in between."""
        return (
            reducer_for(self.pg).pausing(model.parameters())
            if self.zero_stage < 2
            else nullcontext()
        )

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *rest: Any, **options: Any
    ) -> Any:
        batch_size *= self.pg.dp_world_size() if options.get("is_training") else 1
        return super()._get_dataloader(dataset, description, batch_size, *rest, **options)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        return int(
            self._train_batch_size * args.gradient_accumulation_steps * self.pg.dp_world_size()
        )

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> Tensor:
        axis, self._loss_weight = self.pg.axis(DP), 1.0
        if axis.size == 1:
            return super().training_step(model, inputs, num_items_in_batch)
        taken = own_rows(inputs, axis.rank, axis.size, self._loss_shifts_labels)
        if taken is None:
            warnings.warn(
                "this batch cannot be split by rows, so every data rank computes all of it",
                stacklevel=1,
            )
        else:
            inputs, part = taken
            self._loss_weight = axis.size * part
            if num_items_in_batch is not None and part:  # right whether or not the model uses it
                num_items_in_batch = num_items_in_batch * part
        loss = super().training_step(model, inputs, num_items_in_batch)
        return axis.all_reduce(loss * self._loss_weight) / axis.size

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        stock = super().create_optimizer(model)
        if self.zero_stage in (1, 2) and not isinstance(
            getattr(stock, "optimizer", stock), zero.ShardedOptimizer
        ):
            if self.lr_scheduler is not None or stock.state:
                raise ShardError(
                    "with zero_stage 1 or 2, an optimizer that is in use must be a ShardedOptimizer"
                )
            accepted = inspect.signature(type(stock)).parameters
            defaults = {key: value for key, value in stock.defaults.items() if key in accepted}
            self.optimizer = zero.ShardedOptimizer(
                stock.param_groups, type(stock), self.pg, **defaults
            )
        if self.zero_stage == 2:
            optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
            zero.ShardedDataParallel(self.model, optimizer, sync_models_at_startup=False)
        return self.optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes a folder that plain `from_pretrained` opens. Every rank must call it."""
        folder: Any = output_dir or self.args.output_dir
        if _internal_call and not self.args.save_only_model:
            extra = {"scheduler": self.lr_scheduler and self.lr_scheduler.state_dict()}
            checkpoint.save(folder, self.model, self.optimizer, extra=extra)
        elif _internal_call:
            checkpoint.save(folder, self.model)
        else:
            checkpoint.export(folder, self.model)
        with failing_together(self.pg.everyone, "save_model", CheckpointError):
            if self.args.should_save and self.processing_class is not None:
                self.processing_class.save_pretrained(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """`save_model` has saved them."""

    def _save_rng_state(self, output_dir: str) -> None:
        """`save_model` has saved it."""

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        checkpoint.load(resume_from_checkpoint, self.model, rng=False)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(os.fspath(self.state.best_model_checkpoint or ""))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is not None and checkpoint.inspect(folder)["optimizer"]:
            present = random_state.capture()
            extra = checkpoint.load(folder, self.model, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self._random_state = random_state.capture()  # due only once the data has been skipped
            random_state.restore(present)

    def _load_rng_state(self, folder: str | None) -> None:
        if self._random_state is not None:
            random_state.restore(self._random_state)


def _see_all_ranks(args: transformers.TrainingArguments, pg: ProcessGroup) -> None:
    """Without a GPU, accelerate ignores torchrun unless told, and every rank would log and save."""
    if args.world_size != pg.world_size() and args.device.type == "cpu":
        args.use_cpu = True
        del args._setup_devices  # a cached property
        args._setup_devices  # noqa: B018
    args.average_tokens_across_devices = args.eval_use_gather_object = False
