"""Whole, plain weights out of a sharded model: as a dict, or as a folder for `from_pretrained`."""

import copy
import shutil
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.export_folder import staging_directory
from spectp.checkpoint.library_format import parts_of, write_model
from spectp.checkpoint.saving import PathLike, group_for
from spectp.checkpoint.streaming_gather import StreamingGather
from spectp.comm.agreement import propagate_errors
from spectp.errors import CheckpointError, RankError
from spectp.runtime.guards import finish_checks
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.unshard import outside_model
from spectp.zero.interrupted_steps import refuse_half_updated
from spectp.zero.wrapper_module import unwrapped


def _whole(tensor: Tensor) -> Tensor:
    return full_tensor(tensor).detach()


@outside_model()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """Gathers a model's state dict. Every rank must call it, and needs room for the whole model.

    Args:
        model: A model, split or not.

    Returns:
        The state dict with whole, plain tensors, on every rank. Tied weights stay tied.
    """
    refuse_half_updated(unwrapped(model))
    state = unwrapped(model).state_dict(keep_vars=True)
    tied = blocks.ties(state)
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = state[tied[name]] if name in tied else _whole(value)
    return state


def is_adapted(model: nn.Module) -> bool:
    """Whether `model` is peft's wrapper."""
    return hasattr(type(model), "peft_config")


def write_config(model: Any, folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


@outside_model()
def export(path: PathLike, model: Any, *, max_shard_size: int | str = "5GB") -> None:
    """Writes whole weights, as the model's own `save_pretrained` would. Every rank must call it.

    Tensors are gathered one at a time, and the first rank writes them.

    Args:
        path: The folder. An earlier export there is replaced atomically.
        model: A model or a pipeline. One without `save_pretrained` gets plain safetensors files.
        max_shard_size: The size at which another file is started.

    Raises:
        CheckpointError: The files could not be written.

    Example:
        >>> spectp.checkpoint.export("my-model", model)
    """
    folder, limit, parts = Path(path), blocks.parse_size(max_shard_size), parts_of(model)
    everyone = max((group_for(part).everyone for part in parts), key=lambda axis: axis.size)
    with propagate_errors(everyone, "export", CheckpointError):
        for part in parts:
            refuse_half_updated(part)
    for pg in dict.fromkeys(map(group_for, parts)):
        finish_checks(pg, pg.everyone)
    gather, failure = StreamingGather(parts, everyone), None
    if everyone.rank == 0:
        inner = parts[0] if isinstance(model, nn.Module) else model
        try:
            with staging_directory(folder) as staging:
                # peft appends to an existing README.
                if is_adapted(inner) and (folder / "README.md").exists():
                    shutil.copy(folder / "README.md", staging)
                gather.serve(partial(write_model, inner, staging, limit, gather.shown))
        except RankError:
            raise
        except Exception as error:
            failure = error
    gather.follow()
    with propagate_errors(everyone, "export", CheckpointError):
        if failure is not None:
            raise CheckpointError(f"cannot export to {str(folder)!r}: {failure}") from failure
