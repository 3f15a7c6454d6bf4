"""A Trainer's `checkpoint-N` and final model."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from spectp import _torch, checkpoint
from spectp.checkpoint.exporting import is_adapted, write_config
from spectp.checkpoint.folder import MANIFEST, read_manifest
from spectp.checkpoint.library_format import is_newer_than_checkpoint, weight_files
from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError
from spectp.hf.stock_checkpoints import restore_trainer_random
from spectp.quantized.finding import companions, quantized_weights
from spectp.runtime import random_state
from spectp.runtime.data_ranks import barrier, seed_apart
from spectp.zero.wrapper_module import unwrapped


class _Part(nn.Module):
    """A model, with only `names` in its state dict."""

    def __init__(self, model: nn.Module, names: set[str]) -> None:
        super().__init__()
        _torch.share_members(self, model)
        vars(self).update(_model=model, _names=names)

    def state_dict(self, **options: Any) -> Any:
        state = vars(self)["_model"].state_dict(**options)
        return {name: value for name, value in state.items() if name in vars(self)["_names"]}


def _what_trains(model: nn.Module) -> nn.Module:
    """The part of `model` to save. For a peft model, that leaves out the frozen base weights."""
    if not is_adapted(model):
        return model
    adapters = {f".{name}." for name in model.peft_config}  # type: ignore[union-attr]
    frozen = {
        name
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if not parameter.requires_grad and not any(part in f"{name}." for part in adapters)
    }
    frozen.update(key for found in quantized_weights(model) for key in companions(found))
    return _Part(model, model.state_dict().keys() - frozen)


def _what_is_saved(model: nn.Module, folder: str) -> nn.Module:
    if not is_adapted(model):
        return model
    return _Part(model, {*read_manifest(Path(folder))["model"], *_what_trains(model).state_dict()})


def _needs_own_files(model: nn.Module) -> bool:
    """Whether the model's library, such as peft, opens a `checkpoint-N` only by its own files."""
    is_of_transformers = isinstance(model, transformers.PreTrainedModel)
    return is_adapted(model) or (hasattr(model, "save_pretrained") and not is_of_transformers)


def _stock_files(folder: Path, model: nn.Module) -> list[Path]:
    """What only the stock Trainer writes to a `checkpoint-N` of this model."""
    patterns = [OPTIMIZER_NAME, SCHEDULER_NAME, "rng_state*.pth"]
    patterns += ["config.json"] if is_adapted(model) else ["adapter_model.*", "adapter_config.json"]
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    return found + weight_files(folder) * (is_adapted(model) or not _needs_own_files(model))


def _is_stock(folder: str, model: nn.Module) -> bool:
    """Whether the stock Trainer wrote there last. Without weights, our loader gives the error."""
    if Path(folder, MANIFEST).exists():
        return is_newer_than_checkpoint(_stock_files(Path(folder), unwrapped(model)), Path(folder))
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return any("model" in name and "-rank" not in name for name in names)


def _save_descriptions(trainer: Any, folder: Path, with_config: bool) -> None:
    if with_config:
        write_config(unwrapped(trainer.model), folder)
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(folder)
    torch.save(trainer.args, folder / TRAINING_ARGS_NAME)


class Checkpointing(transformers.Trainer):
    """Derives directly from the stock Trainer, so that a user's subclass overrides it."""

    model: Any
    optimizer: Any
    lr_scheduler: Any
    pg: ProcessGroup
    _random_state: dict[str, Any] | None = None

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Writes a folder that plain `from_pretrained` opens. Every rank must call it."""
        folder, model = Path(output_dir or self.args.output_dir or ""), unwrapped(self.model)
        barrier(self.pg)
        if _internal_call and self.args.save_only_model:
            checkpoint.save(folder, _what_trains(model))
        elif _internal_call:
            extra = {"scheduler": self.lr_scheduler and self.lr_scheduler.state_dict()}
            checkpoint.save(folder, _what_trains(model), self.optimizer, extra=extra)
        if exports := not _internal_call or _needs_own_files(model):
            checkpoint.export(folder, model)
        with propagate_errors(self.pg.everyone, "save_model", CheckpointError):
            if self.args.should_save:
                # Loaders would take an earlier run's files for this one's.
                for stale in _stock_files(folder, model) if _internal_call else ():
                    stale.unlink(missing_ok=True)
                _save_descriptions(self, folder, with_config=not exports)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Does nothing, because `save_model` has saved them in the checkpoint."""

    def _save_rng_state(self, output_dir: str) -> None:
        """Does nothing, because `save_model` has saved it in the checkpoint."""

    def _load_from_checkpoint(
        self, resume_from_checkpoint: str, model: nn.Module | None = None
    ) -> None:
        folder, self._random_state = resume_from_checkpoint, None
        if _is_stock(folder, self.model):
            super()._load_from_checkpoint(folder, model)
        else:
            checkpoint.load(folder, _what_is_saved(unwrapped(self.model), folder), rng=False)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(os.fspath(self.state.best_model_checkpoint or ""))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None or _is_stock(folder, self.model):
            super()._load_optimizer_and_scheduler(folder)
        elif checkpoint.inspect(folder)["optimizer"]:
            present, model = random_state.capture(), _what_is_saved(unwrapped(self.model), folder)
            extra = checkpoint.load(folder, model, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            # The state is restored later, once the Trainer has skipped the batches already seen.
            self._random_state = random_state.capture()
            random_state.restore(present)

    def _load_rng_state(self, folder: str | None) -> None:
        if self._random_state is not None:
            random_state.restore(self._random_state)
        elif folder is not None and _is_stock(folder, self.model):
            restore_trainer_random(folder, self.pg.dp_local_rank())
        seed_apart(self.pg)
