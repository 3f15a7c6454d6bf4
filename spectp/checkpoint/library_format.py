"""Writes a model in its library's own format, one tensor at a time.

The model's own `save_pretrained` runs, on deferred tensors: it renames, unfuses and unties them,
and writes whatever describes the model. Only the writing of safetensors files is ours.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spectp import _torch
from spectp.checkpoint import blocks
from spectp.checkpoint.files import Item, write_file
from spectp.checkpoint.flat_state import leaves
from spectp.checkpoint.folder import MANIFEST
from spectp.deferred import tape
from spectp.deferred.substitution import substituting
from spectp.deferred.tensors import DeferredTensor, still_building
from spectp.libraries import derives_from
from spectp.quantized.parameter import QuantizedParameter
from spectp.zero.wrapper_module import unwrapped

SINGLE, INDEX = "model.safetensors", ".index.json"


def parts_of(model: Any) -> list[nn.Module]:
    """The models of a pipeline, or the model itself."""
    components = {} if isinstance(model, nn.Module) else getattr(model, "components", {})
    return [unwrapped(one) for one in components.values() if isinstance(one, nn.Module)] or [
        unwrapped(model)
    ]


def weight_files(folder: Path) -> list[Path]:
    """The files in which transformers keeps a whole model's weights."""
    patterns = "model*.safetensors", "pytorch_model*.bin", f"*model.*{INDEX}"
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def is_newer_than_checkpoint(files: Iterable[Path], folder: Path) -> bool:
    """Runs may share a folder. Whether any of `files` was written after the checkpoint there."""
    saved = (folder / MANIFEST).stat().st_mtime_ns if (folder / MANIFEST).exists() else -1
    return any(file.stat().st_mtime_ns > saved for file in files)


def write_weights(items: list[Item], folder: Path, limit: int) -> None:
    """Writes one file, or numbered files with an index, as transformers does."""
    shards = blocks.in_shards(items, lambda item: item.nbytes, limit)
    if len(shards) == 1:
        write_file(folder / SINGLE, shards[0])
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(folder / name, shard)
        places |= {item.name: name for item in shard}
    index = {"metadata": {"total_size": sum(item.nbytes for item in items)}, "weight_map": places}
    (folder / (SINGLE + INDEX)).write_text(json.dumps(index, indent=2))


def _items(tensors: dict[str, Tensor]) -> list[Item]:
    @lru_cache(maxsize=1)  # the pieces of a fused weight come one after another
    def memory(cell: tape.Cell) -> Tensor:
        like = torch.empty(cell.nbytes, dtype=torch.uint8, device="meta")
        return tape.evaluate(tape.Slot(cell, like))

    def value(tensor: Tensor) -> Tensor:
        is_deferred = isinstance(tensor, DeferredTensor)
        return tensor.slot.within(memory(tensor.slot.cell)) if is_deferred else tensor.detach()  # type: ignore[attr-defined]

    return [Item(name, tuple(t.shape), t.dtype, partial(value, t)) for name, t in tensors.items()]


def _save_file(_: Any, tensors: dict[str, Tensor], filename: Any, metadata: Any = None) -> None:
    Path(filename).unlink(missing_ok=True)
    write_file(Path(filename), _items(tensors), metadata)


def _save_bytes(save: Any, tensors: dict[str, Tensor], *args: Any, **options: Any) -> Any:
    return save({item.name: item.make() for item in _items(tensors)}, *args, **options)


@contextmanager
def showing(model: Any, shown: Callable[[Any], Any]) -> Iterator[None]:
    """Makes state dicts hold `shown(tensor)`, and then undoes what saving wrote to configs."""

    def hook(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        own = module.named_parameters(prefix[:-1], recurse=False, remove_duplicate=False)
        buffers = module.named_buffers(prefix[:-1], recurse=False, remove_duplicate=False)
        for name, tensor in (item for item in (*own, *buffers) if item[0] in state):
            state[name] = (
                tensor._operand() if isinstance(tensor, QuantizedParameter) else shown(tensor)
            )

    with ExitStack() as stack:
        for module in (module for part in parts_of(model) for module in part.modules()):
            # torch sets an attribute on the hook, so each module gets a partial of its own.
            stack.enter_context(module.register_state_dict_post_hook(partial(hook)))
            # A library's layer takes the scales that it saves from its weight.
            table = _torch.tensor_tables(module)[0]
            own = {name: one for name, one in table.items() if isinstance(one, QuantizedParameter)}
            stack.callback(table.update, own)
            table.update({name: one._showing(shown) for name, one in own.items()})
            if settings := getattr(vars(module).get("config"), "__dict__", None):
                stack.callback(settings.update, dict(settings))
        yield


def _for_torchao(model: Any) -> AbstractContextManager[None]:
    weights = (weight for part in parts_of(model) for weight in part.parameters())
    if not any(derives_from(type(weight), "torchao") for weight in weights):
        return nullcontext()
    from spectp.quantized.torchao_formats import saving_deferred

    return saving_deferred()


def _write_state(state: dict[str, Any], folder: Path, limit: int) -> None:
    named = [leaves(name, one) for name, one in state.items() if isinstance(one, Tensor)]
    write_weights(_items({key: one for some in named for key, one in some.items()}), folder, limit)


def write_model(model: Any, folder: Path, limit: int, shown: Callable[[Any], Any]) -> None:
    """`shown` maps each of the model's tensors to a plain or deferred one, and keeps ties."""
    with showing(model, shown), still_building():
        if not hasattr(model, "save_pretrained"):
            _write_state(model.state_dict(), folder, limit)
            return
        import safetensors.torch

        # sentence-transformers would run the model for its model card, on this rank alone.
        options = {"max_shard_size": limit or 2**62, "create_model_card": False}
        accepted = inspect.signature(model.save_pretrained).parameters
        with (
            substituting(safetensors.torch.save_file, _save_file),
            substituting(safetensors.torch.save, _save_bytes),
            _for_torchao(model),
        ):
            model.save_pretrained(
                str(folder), **{k: v for k, v in options.items() if k in accepted}
            )
