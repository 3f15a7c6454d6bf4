"""Whole, plain weights out of a sharded model: as a dict, or as a folder for `from_pretrained`."""

import copy
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.claims import claim
from spectp.checkpoint.files import Item, explaining, in_file_order, sync_folder, write_file
from spectp.checkpoint.saving import PathLike, group_for
from spectp.comm.agreement import failing_together
from spectp.errors import CheckpointError
from spectp.interruption import signals_held
from spectp.runtime.steps import refuse_half_updated
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.data_axis import outside_model
from spectp.zero.wrapper import unwrapped

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DRAFT = ".unfinished-export-"


def _whole(tensor: Tensor) -> Tensor:
    return full_tensor(tensor).detach()


@outside_model()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The state dict with whole, plain tensors, on every rank. A collective; ties stay ties."""
    refuse_half_updated(unwrapped(model))
    state = unwrapped(model).state_dict(keep_vars=True)
    tied = blocks.ties(state)
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = state[tied[name]] if name in tied else _whole(value)
    return state


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Without the ties that `from_pretrained` makes again by itself."""
    state = {n: t for n, t in model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)}
    retied = getattr(model, "all_tied_weights_keys", None) or {}
    return {name: t for name, t in state.items() if t is not state.get(retied.get(name, ""))}


def is_adapted(model: nn.Module) -> bool:
    """Is it peft's wrapper?"""
    return hasattr(type(model), "peft_config")


def write_config(model: Any, folder: Path) -> None:
    if hasattr(getattr(model, "config", None), "save_pretrained"):
        config = copy.deepcopy(model.config)
        config.architectures = [type(model).__name__]
        config.dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def has_single_file(folder: Path) -> bool:
    """from_pretrained prefers that to an index, so one that is there has to be replaced."""
    return os.path.exists(folder / _SINGLE)


def write_weights(shards: list[list[Item]], folder: Path) -> None:
    if len(shards) == 1:
        write_file(folder / _SINGLE, shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / name, shard)
        places |= {item.name: name for item in shard}
    total = sum(item.nbytes for shard in shards for item in shard)
    (folder / _INDEX).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)
    )


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `folder` if all goes well."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob(f"{_DRAFT}*"):
        with claim(old, exclusive=True) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(old, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=folder) as name, claim(Path(name), True):
        yield Path(name)
        with signals_held():
            for file in sorted(Path(name).rglob("*")):
                if file.is_dir():
                    (folder / file.relative_to(name)).mkdir(exist_ok=True)
                else:
                    os.replace(file, folder / file.relative_to(name))
    sync_folder(folder)


@outside_model()
def export(path: PathLike, model: nn.Module, *, max_shard_size: int | str = "5GB") -> None:
    """Writes a folder that plain `from_pretrained` opens; for a peft model, the adapter's folder.

    Every rank must call it. Tensors are gathered one at a time, and the first rank writes them.
    """
    folder, limit, inner = Path(path), blocks.parse_size(max_shard_size), unwrapped(model)
    everyone = group_for(inner).everyone
    with failing_together(everyone, "export", CheckpointError):
        refuse_half_updated(inner)
    if is_adapted(inner):
        _export_adapter(folder, inner)
        return
    if everyone.exchange_json("export", has_single_file(folder))[0]:
        limit = 0
    items = [
        Item(n, tuple(t.shape), t.dtype, partial(_whole, t)) for n, t in _weights(inner).items()
    ]
    shards = [
        in_file_order(shard) for shard in blocks.in_shards(items, lambda item: item.nbytes, limit)
    ]
    gathered: Iterator[Tensor] = (item.make() for shard in shards for item in shard)
    failure = None
    if everyone.rank == 0:
        try:
            with drafting(folder) as draft:
                write_config(inner, draft)
                streamed = [
                    [item._replace(make=lambda: next(gathered)) for item in shard]
                    for shard in shards
                ]
                write_weights(streamed, draft)
        except Exception as error:
            failure = error
    for _ in gathered:  # the others' whole part; and the first rank's too, after a failure
        pass
    with failing_together(everyone, "export", CheckpointError):
        if failure is not None:
            raise CheckpointError(f"cannot export to {str(folder)!r}: {failure}") from failure


def _export_adapter(folder: Path, model: Any) -> None:
    from peft import get_peft_model_state_dict

    state, everyone = model.state_dict(), group_for(model).everyone
    used = {
        id(t)
        for name in model.peft_config
        for t in get_peft_model_state_dict(model, state, name).values()
    }
    whole = {name: _whole(t) if id(t) in used else t for name, t in state.items()}
    with failing_together(everyone, "export", CheckpointError):
        if everyone.rank == 0:
            with explaining("export to", folder), drafting(folder) as draft:
                with suppress(FileNotFoundError):  # peft adds to the model card that is there
                    shutil.copy(folder / "README.md", draft)
                model.save_pretrained(str(draft), state_dict=whole)
