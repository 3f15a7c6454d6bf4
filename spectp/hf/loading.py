"""Loads a pretrained model straight into its shards, through its library's own loader."""

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint.folder import MANIFEST
from spectp.checkpoint.library_format import is_newer_than_checkpoint, parts_of, weight_files
from spectp.checkpoint.offline import saved_weights
from spectp.checkpoint.reader import Reader
from spectp.comm.agreement import propagate_errors
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import ShardInitContext
from spectp.deferred.slicing import SliceReader
from spectp.deferred.subclasses import deferring_subclasses
from spectp.deferred.tensors import deferred, still_building
from spectp.errors import CheckpointError, ShardError, expect
from spectp.hf.classes import class_of, hub_options
from spectp.hf.patches import deferring_weights, without_allocator_warmup
from spectp.libraries import derives_from
from spectp.quantized.finding import LIBRARIES
from spectp.runtime.init_module import default_group, init_module
from spectp.spec.layout import Ranges
from spectp.zero.experts.finding import requiring_experts
from spectp.zero.setup import zero_settings

_INCOMPATIBLE_OPTIONS = (
    "device_map tp_plan tp_size device_mesh distributed_config parallel_config".split()
)


class _Saved(SliceReader):
    """Reads one tensor of a spectp checkpoint, or a part of it."""

    def __init__(self, reader: Reader, key: str) -> None:
        self._reader, self._key = reader, key

    def __call__(self) -> Tensor:
        return self._reader.read(self._key)

    def read(self, ranges: Ranges) -> Tensor:
        return self._reader.read(self._key, list(map(list, ranges)))

    def deferred(self) -> Tensor:
        record = self._reader.records[self._key]
        like = torch.empty(record.shape, dtype=record.dtype, device="meta")
        return deferred(self, like, torch.device("cpu"))


def _concrete(kind: Any, config: Any, trusts: bool) -> Any:
    if issubclass(kind, nn.Module):
        return kind
    with torch.device("meta"):  # an Auto class shows its choice only by making one
        return type(kind.from_config(config, trust_remote_code=trusts))


def _can_plan(method: Any) -> bool:
    """Whether a quantisation method's loader runs here. Most need a GPU or further packages."""
    return method in LIBRARIES and find_spec(method) is not None


def quantization_note(name: str) -> list[str]:
    """A line that says so, if the model is stored in a quantised form that a plan cannot count."""
    import transformers

    if derives_from(class_of(name, {}), "diffusers"):
        return []
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved = getattr(config, "quantization_config", None)
    if not saved or _can_plan(method := saved.get("quant_method")):
        return []
    return [f"This model is stored quantised ({method}), but is counted here as floats."]


def lazy_from_config(name: str, dtype: Any = None, quantization_config: Any = None) -> Any:
    """The architecture as a lazy model, or a pipeline's denoiser. Only configs are read."""
    kind, options = class_of(name, {}), {}
    if derives_from(kind, "diffusers"):
        if quantization_config is not None:
            raise ShardError("only a transformers model can be planned as quantised")
        if not issubclass(kind, nn.Module):
            listed = kind.load_config(name)
            options["subfolder"] = "transformer" if "transformer" in listed else "unet"
            kind = class_of(name, options)
        with ShardInitContext(lazy=True, dtype=dtype):
            return kind.from_config(kind.load_config(name, **options))
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    concrete = _concrete(kind, config, trusts=False)
    saved = vars(config).pop("quantization_config", None) or {}
    if _can_plan(saved.get("quant_method")):
        quantization_config = transformers.quantizers.AutoQuantizationConfig.from_dict(saved)
    with ShardInitContext(lazy=True, dtype=dtype or config.dtype):
        model = concrete(config)
    if quantization_config is None:
        return model
    state = {name: weight.detach() for name, weight in model.named_parameters()}
    options = {"dtype": model.dtype, "quantization_config": quantization_config}
    with still_building(), deferring_subclasses(), without_allocator_warmup():
        return concrete.from_pretrained(None, config=config, state_dict=state, **options)


def _from_checkpoint(reader: Reader, name: str, kind: Any, options: dict[str, Any]) -> Any:
    """Has transformers load a model from a checkpoint's weights, given as deferred tensors."""
    import transformers

    trusts, reports = options.pop("trust_remote_code"), options.pop("output_loading_info", False)
    kept = "dtype torch_dtype generation_config ignore_mismatched_sizes quantization_config".split()
    own = {key: options.pop(key) for key in kept if key in options}
    if (config := options.pop("config", None)) is None:
        config, options = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=trusts, **options
        )
        options.pop("name_or_path", None)
    keys = saved_weights(reader, with_ties=False)
    state = {weight: _Saved(reader, key).deferred() for weight, key in keys.items()}
    with still_building(), deferring_subclasses(), without_allocator_warmup():
        model, report = _concrete(kind, config, trusts).from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, **own, **options
        )
    if 2 * len(report["unexpected_keys"]) > len(state):
        raise CheckpointError(
            f"{name!r} holds another model than {type(model).__name__}, with weights such as "
            f"{min(report['unexpected_keys'])!r}: build that one, and call spectp.checkpoint.load"
        )
    model.name_or_path = model.config.name_or_path = name
    # Loading needed no conversions, but saving needs them all, so the empty record is dropped.
    vars(model).pop("_weight_conversions", None)
    if model.can_generate() and "generation_config" not in own:
        with suppress(OSError):  # many models have none
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                name, **hub_options(options)
            )
    return (model, report) if reports else model


def _holds_checkpoint(folder: Path) -> bool:
    """A library's files beside a checkpoint come first, unless an earlier Trainer has left them."""
    files = {file for file in folder.glob("*model*.safetensors") if "-rank" not in file.name}
    if (folder / "trainer_state.json").exists():
        stock = weight_files(folder)
        files = files | {*stock} if is_newer_than_checkpoint(stock, folder) else files - {*stock}
    return (folder / MANIFEST).is_file() and not files


@contextmanager
def lazy_pretrained(name: str, kind: Any = None, **options: Any) -> Iterator[Any]:
    """What the library's `from_pretrained` returns, with weights to be read in the context."""
    folder = Path(name, options.get("subfolder") or "")
    is_checkpoint = _holds_checkpoint(folder)
    if is_checkpoint and "config" not in options and not (folder / "config.json").exists():
        raise CheckpointError(f"{name!r} is a checkpoint with no config.json: pass config= too")
    kind = kind or class_of(name, options)
    if not derives_from(kind, "diffusers"):
        options["trust_remote_code"] = bool(options.get("trust_remote_code"))  # None would ask
    if is_checkpoint:
        with Reader.of(folder) as reader:
            yield _from_checkpoint(reader, name, kind, options)
        return
    with deferring_weights():
        found = kind.from_pretrained(name, **options)
    yield found


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    model_class: type | None = None,
    *,
    pg: ProcessGroup | None = None,
    device: torch.device | str | None = None,
    zero_stage: int | None = 0,
    **options: Any,
) -> Any:
    """Loads a model of transformers or diffusers straight into its shards. Every rank must call it.

    Args:
        name_or_folder: A name on the hub, a model's folder, or a Trainer's `checkpoint-N`.
        model_class: A model, pipeline or Auto class. By default, the one that the config names.
        pg: The mesh, with the same default as in `init_module`.
        device: Where the shards go.
        zero_stage: As for `init_module`.
        options: Those of `init_module` (`mode`, `compute_dtype`, ...) go there, and the others
            (`dtype`, `variant`, `revision`, config values, ...) to the library's loader.

    Returns:
        What the library's `from_pretrained` returns, with each model set up by `init_module`.

    Raises:
        CheckpointError: A rank could not read the files.

    Example:
        >>> model = spectp.hf.from_pretrained("HuggingFaceTB/SmolLM2-135M", zero_stage=3)
    """
    expect(pg, ProcessGroup | None, "pg must be a spectp.ProcessGroup")
    stage = 0 if zero_stage is None else zero_stage
    zero_settings(stage, options.get("compute_dtype"), options.get("offload", False))
    if incompatible := next(
        (key for key in _INCOMPATIBLE_OPTIONS if options.get(key) is not None), None
    ):
        raise ShardError(
            f"spectp places the weights itself: leave {incompatible} out, and use device="
        )
    if options.get("weights_only") is False:
        raise ShardError("spectp reads pickles only with weights_only=True")
    pg = pg or default_group(zero_stage)
    sharding = {
        key: options.pop(key) for key in inspect.signature(init_module).parameters if key in options
    }
    with ExitStack() as stack:
        with propagate_errors(pg.everyone, "from_pretrained", CheckpointError):
            name = os.fspath(name_or_folder)
            found = stack.enter_context(lazy_pretrained(name, model_class, **options))
        models = parts_of(found[0] if isinstance(found, tuple) else found)
        stack.enter_context(requiring_experts(models, pg))
        for model in models:
            model = model if device is None else model.to(device)
            init_module(model, pg=pg, zero_stage=zero_stage, **sharding)
    return found
