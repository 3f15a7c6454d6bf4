"""Loads a pretrained model straight into its shards.

transformers does the loading, with all its renaming, tying and fusing of weights, but is handed
lazy tensors. `init_module` then reads what each rank needs.
"""

import inspect
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spectp.checkpoint.files import Overlap, read_header
from spectp.checkpoint.folder import MANIFEST
from spectp.checkpoint.index import ALONE, Reader, ranges_of
from spectp.checkpoint.offline import saved_weights
from spectp.comm.agreement import failing_together
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import ShardInitContext
from spectp.deferred.materialize import SliceReader
from spectp.deferred.tensors import deferred, still_building
from spectp.errors import CheckpointError, missing_extra
from spectp.runtime.init_module import init_module
from spectp.spec.layout import WHOLE, Layout

_ADAPTER_CONFIG = "adapter_config.json"
_HUB_OPTIONS = ("cache_dir", "revision", "token", "subfolder", "local_files_only", "force_download")


class _Stored(SliceReader):
    def __init__(self, path: Path, dtype: torch.dtype, shape: tuple[int, ...], offset: int) -> None:
        self._path, self._dtype, self._shape, self._offset = path, dtype, shape, offset

    def __call__(self) -> Tensor:
        return self.shard(WHOLE, ProcessGroup.simulated(ALONE))

    def shard(self, layout: Layout, pg: ProcessGroup) -> Tensor:
        place = pg.mesh, pg.rank()
        shard = torch.empty(
            layout.local_shape(self._shape, *place), dtype=self._dtype, device="cpu"
        )
        stored, wanted = (ranges_of(self._shape, one, *place) for one in (WHOLE, layout))
        with open(self._path, "rb") as file:
            Overlap(stored, wanted, self._dtype, self._offset).copy(file, shard)
        return shard


class _Saved(SliceReader):
    def __init__(self, reader: Reader, key: str) -> None:
        self._reader, self._key = reader, key

    def __call__(self) -> Tensor:
        return self._reader.read(self._key)

    def shard(self, layout: Layout, pg: ProcessGroup) -> Tensor:
        shape = self._reader.records[self._key].shape
        return self._reader.read(self._key, ranges_of(shape, layout, pg.mesh, pg.rank()))


def _sources(name: str, hub: dict[str, Any], stack: ExitStack) -> Iterator[tuple[Any, ...]]:
    """Each weight's name, reader, shape and dtype. `stack` keeps a checkpoint's files in place."""
    if Path(name, MANIFEST).is_file() and not any(Path(name).glob("model*.safetensors")):
        reader = stack.enter_context(Reader.of(Path(name)))
        for weight, key in saved_weights(reader, with_ties=False).items():
            yield weight, _Saved(reader, key), reader.records[key].shape, reader.records[key].dtype
        return
    for path in _weight_files(name, hub):
        for weight, (dtype, shape, offset) in read_header(path).items():
            yield weight, _Stored(path, dtype, shape, offset), shape, dtype


def _base_of_adapter(name: str) -> str | None:
    """For a folder that holds only an adapter: the model that it belongs to."""
    if not Path(name, _ADAPTER_CONFIG).is_file() or Path(name, "config.json").is_file():
        return None
    with missing_extra("trl"):
        import peft
    if not (base := peft.PeftConfig.from_pretrained(name).base_model_name_or_path):
        raise CheckpointError(
            f"{name!r} holds only an adapter, and does not name its base model: load that, and "
            "call load_adapter on it"
        )
    return base


def _weight_files(name: str, hub: dict[str, Any]) -> list[Path]:
    from transformers.utils import cached_file

    def find(file: str) -> Path | None:
        found = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
        return None if found is None else Path(found)

    if single := find("model.safetensors"):
        return [single]
    if (index := find("model.safetensors.index.json")) is None:
        raise CheckpointError(f"{name!r} has no model.safetensors or index of safetensors files")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {str(index)!r}: {error!r}") from error
    paths = {file: find(file) if Path(file).name == file else None for file in names}
    if missing := [file for file, path in paths.items() if path is None]:
        raise CheckpointError(f"{str(index)!r} lists {missing[0]!r}, which is not in its folder")
    return [path for path in paths.values() if path]


def _concrete_class(config: Any, model_class: Any) -> Any:
    import transformers

    if model_class is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        model_class = next(filter(None, named), transformers.AutoModel)
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    with torch.device("meta"):  # an Auto class shows its choice only by making one
        return type(model_class.from_config(config))


def read_config(name: str, **options: Any) -> Any:
    with missing_extra("transformers"):
        import transformers
    try:
        return transformers.AutoConfig.from_pretrained(name, **options)
    except OSError as error:
        if os.path.exists(name):
            raise
        raise OSError(
            f"there is no folder {name!r}, and the hub gave no model of that name: {error}"
        ) from error


def lazy_from_config(name: str, model_class: Any = None, dtype: torch.dtype | None = None) -> Any:
    """The model's architecture as a lazy model. Only its config is read."""
    config = read_config(name)
    concrete = _concrete_class(config, model_class)
    with ShardInitContext(lazy=True, dtype=dtype or config.dtype):
        return concrete(config)


def _lazy_pretrained(name: str, model_class: Any, options: dict[str, Any], stack: ExitStack) -> Any:
    with missing_extra("transformers"):
        import transformers
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config = options.pop("config", None)
    if config is None and Path(name, MANIFEST).is_file() and not Path(name, "config.json").exists():
        raise CheckpointError(f"{name!r} is a checkpoint with no config.json: pass config= too")
    if config is None:
        config, options = read_config(name, return_unused_kwargs=True, **hub, **options)
        options.pop("name_or_path", None)
    state = {
        weight: deferred(
            source, torch.empty(shape, dtype=dtype, device="meta"), torch.device("cpu")
        )
        for weight, source, shape, dtype in _sources(name, hub, stack)
    }
    with still_building():  # some models' initialisers run on loaded weights too
        model = _concrete_class(config, model_class).from_pretrained(
            None, config=config, state_dict=state, **own, **options
        )
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate():
        with suppress(OSError):  # many models have none
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return model


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: Any = None,
    *,
    pg: ProcessGroup | None = None,
    device: torch.device | str | None = None,
    **options: Any,
) -> Any:
    """A pretrained transformers model, already sharded; no rank ever holds all of it.

    It also opens a Trainer's `checkpoint-N`, and an adapter's folder on top of the base it names.
    `model_class` is a model class or an Auto class; by default, the one that the config names.
    Options of `init_module` (`mode`, `plan`, ...) go there, the others (`dtype`, `revision`, config
    values, ...) to transformers.
    """
    pg = pg or ProcessGroup()
    sharding = {
        key: options.pop(key) for key in inspect.signature(init_module).parameters if key in options
    }
    name = os.fspath(name_or_folder)
    with ExitStack() as stack:
        with failing_together(pg.everyone, "from_pretrained", CheckpointError):
            base = _base_of_adapter(name)
            model = _lazy_pretrained(base or name, model_class, options, stack)
        init_module(model if device is None else model.to(device), pg=pg, **sharding)
    if base is not None:
        model.load_adapter(name)
    return model
