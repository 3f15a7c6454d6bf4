"""Fits a Trainer's arguments to the mesh."""

import os
from typing import Any

from transformers import TrainingArguments

from spectp.comm.launch import start_distributed
from spectp.comm.process_group import ProcessGroup
from spectp.errors import ShardError, warn_once


def refuse_unsupported(args: TrainingArguments) -> None:
    given = [name for name in ("deepspeed", "fsdp", "auto_find_batch_size") if getattr(args, name)]
    if args.train_sampling_strategy == "batch_rebalance" and args.world_size > 1:
        given.append("train_sampling_strategy='batch_rebalance'")
    if given:
        raise ShardError(f"spectp's Trainer does without {given[0]}: leave it out")


def see_all_ranks(args: TrainingArguments) -> TrainingArguments:
    """Makes `args` count all ranks, so that only the first one logs and saves.

    accelerate does not detect srun, nor torchrun without a GPU.
    """
    start_distributed()
    if args.world_size < int(os.environ.get("WORLD_SIZE", "1")):
        args.use_cpu = args.device.type == "cpu"
        del args._setup_devices  # a cached property
        args._setup_devices  # noqa: B018
    return args


def fit_to_mesh(args: Any, pg: ProcessGroup) -> None:
    see_all_ranks(args)
    # transformers' own handler would have the ranks save at different steps. Ours is always on.
    args.enable_jit_checkpoint = False
    args.average_tokens_across_devices = False  # each rank's loss is weighed instead
    if getattr(args, "generation_batch_size", None) and getattr(args, "steps_per_generation", None):
        _fit_generation_batch(args, args.per_device_train_batch_size * pg.dp_world_size())


def _fit_generation_batch(args: Any, batch: int) -> None:
    """TRL's online trainers derive one of these two from the other, and from the process count."""
    size, steps = args.generation_batch_size, args.steps_per_generation
    if size == batch * steps:
        return
    if steps == args.gradient_accumulation_steps or size % batch:  # as it is by default
        args.generation_batch_size = batch * steps
    else:
        args.steps_per_generation = size // batch
        warn_once(
            f"a tensor group counts as one process, so generation_batch_size={size} now lasts "
            f"{size // batch} steps, not steps_per_generation={steps}"
        )
    if args.generation_batch_size % getattr(args, "num_generations", 1):
        raise ShardError(
            f"a tensor group counts as one process, which leaves {args.generation_batch_size} "
            f"completions a generation: make that a multiple of num_generations="
            f"{args.num_generations}, with per_device_train_batch_size"
        )
