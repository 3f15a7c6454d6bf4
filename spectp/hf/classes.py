"""Which class, of transformers or diffusers, a folder or a hub name holds."""

import json
import os
import re
from pathlib import Path
from typing import Any

from spectp.errors import CheckpointError, missing_extra

_HUB_OPTIONS = ("cache_dir", "revision", "token", "subfolder", "local_files_only", "force_download")
_BY_ADAPTER_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}


def hub_options(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _HUB_OPTIONS if key in options}


def _read_json(name: str, file: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """A JSON file of a folder or of a model on the hub. None if it has no such file."""
    hub, path = hub_options(options), Path(name, options.get("subfolder") or "", file)
    if not os.path.isdir(name):
        with missing_extra("transformers"):
            from huggingface_hub import errors, hf_hub_download
        try:
            path = Path(hf_hub_download(name, file, **hub))
        except errors.EntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise OSError(
                f"there is no folder {name!r}, and the hub gave no model of that name: {error}"
            ) from error
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else None
    except (ValueError, TypeError, RecursionError) as error:
        raise CheckpointError(f"cannot read {str(path)!r}: {error}") from error


def class_of(name: str, options: dict[str, Any]) -> Any:
    """The class to call `from_pretrained(name, **options)` on. No code of the model's own runs."""
    given = options.get("config")
    if hasattr(given, "to_dict"):
        return _of_transformers(given.to_dict(), options)  # type: ignore[union-attr]
    config = _read_json(os.fspath(given or name), "config.json", options)
    if config is not None and "_class_name" not in config:
        return _of_transformers(config, options)
    if config is not None or _read_json(name, "model_index.json", options) is not None:
        with missing_extra("diffusers"):
            import diffusers
        if config is None:
            return diffusers.DiffusionPipeline
        return getattr(diffusers, str(config["_class_name"]), diffusers.AutoModel)
    if (adapter := _read_json(name, "adapter_config.json", options)) is None:
        where = "it has no config.json" if os.path.isdir(name) else "the hub gave no config.json"
        absent = "" if os.path.isdir(name) else f"there is no folder {name!r}, and "
        raise CheckpointError(f"cannot load {name!r}: {absent}{where}")
    if not (base := adapter.get("base_model_name_or_path")):
        raise CheckpointError(
            f"{name!r} holds only an adapter, and does not name its base model: load that, and "
            "call load_adapter on it"
        )
    with missing_extra("trl"):
        import peft  # noqa: F401  (without it, transformers would not look for the base)
        import transformers
    if adapter.get("task_type") in _BY_ADAPTER_TASK:
        return getattr(transformers, _BY_ADAPTER_TASK[adapter["task_type"]])
    if _read_json(base, "config.json", options) is None:
        raise CheckpointError(f"{base!r}, the base model of {name!r}, has no config.json")
    return class_of(base, options)


def _of_transformers(config: dict[str, Any], options: dict[str, Any]) -> Any:
    """The class that the config's `architectures` name, or the Auto class for their task."""
    with missing_extra("transformers"):
        import transformers
    if not (names := config.get("architectures")):
        return transformers.AutoModel
    own = {str(code).rpartition(".")[2]: auto for auto, code in config.get("auto_map", {}).items()}
    model_type = str(config.get("model_type"))
    for name in map(str, names):
        named = getattr(transformers, name, None)
        made_for = getattr(named, "config_class", None)
        is_known = made_for is not None and (
            model_type not in transformers.CONFIG_MAPPING
            or issubclass(transformers.CONFIG_MAPPING[model_type], made_for)
        )
        if name in own and (options.get("trust_remote_code") or not is_known):
            return getattr(transformers, own[name])
        if is_known and (model_type in transformers.CONFIG_MAPPING or not own):
            return named
        task = re.search(r"For[A-Z]\w+$", name)
        if task and hasattr(transformers, f"AutoModel{task[0]}"):
            return getattr(transformers, f"AutoModel{task[0]}")
    raise CheckpointError(
        f"transformers has no {names[0]} for a model of type {model_type!r}: pass the class to "
        "use as model_class=, such as transformers.AutoModelForCausalLM"
    )
