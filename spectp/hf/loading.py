"""Loads a pretrained model straight into its shards.

transformers does the loading, with all its renaming, tying and fusing of weights, but is handed
lazy tensors. `init_module` then reads what each rank needs.
"""

import inspect
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spectp.checkpoint.files import Overlap, read_header
from spectp.checkpoint.index import ALONE, ranges_of
from spectp.comm.agreement import failing_together
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import ShardInitContext
from spectp.deferred.materialize import SliceReader
from spectp.deferred.tensors import deferred, still_building
from spectp.errors import CheckpointError, missing_extra
from spectp.runtime.init_module import init_module
from spectp.spec.layout import WHOLE, Layout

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


def _lazy_pretrained(name: str, model_class: Any, options: dict[str, Any]) -> Any:
    with missing_extra("transformers"):
        import transformers
    hub = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    own = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    config = options.pop("config", None)
    if config is None:
        config, options = read_config(name, return_unused_kwargs=True, **hub, **options)
        options.pop("name_or_path", None)
    state = {
        key: deferred(
            _Stored(path, dtype, shape, offset),
            torch.empty(shape, dtype=dtype, device="meta"),
            torch.device("cpu"),
        )
        for path in _weight_files(name, hub)
        for key, (dtype, shape, offset) in read_header(path).items()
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

    `model_class` is a model class or an Auto class; by default, the one that the config names.
    Options of `init_module` (`mode`, `plan`, ...) go there, the others (`dtype`, `revision`, config
    values, ...) to transformers.
    """
    pg = pg or ProcessGroup()
    sharding = {
        key: options.pop(key) for key in inspect.signature(init_module).parameters if key in options
    }
    with failing_together(pg.everyone, "from_pretrained", CheckpointError):
        model = _lazy_pretrained(os.fspath(name_or_folder), model_class, options)
    init_module(model if device is None else model.to(device), pg=pg, **sharding)
    return model
