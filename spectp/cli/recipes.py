"""A layout in the forms that a user can paste: Python, and YAML for `ParallelConfig`."""

from argparse import Namespace

import torch

from spectp.planner.sizing.estimator import Degrees


def _settings(layout: Degrees, options: Namespace, dtype: torch.dtype | None) -> dict[str, object]:
    given = {"zero_stage": layout.zero_stage, "compute_dtype": dtype, "offload": options.offload}
    return {key: value for key, value in given.items() if value}


def _group(layout: Degrees) -> str:
    degrees = f"tp_degree={layout.tensor}, cp_degree={layout.context}, dp_degree={layout.data}"
    return f"spectp.ProcessGroup({degrees}{f', ep_degree={layout.expert}' * (layout.expert > 1)})"


def _arguments(layout: Degrees, options: Namespace, dtype: torch.dtype | None) -> str:
    given = _settings(layout, options, dtype)
    given |= {"mode": options.mode} if options.mode != "auto" else {}
    given |= {"sequence_parallel": True} if options.sequence_parallel else {}
    return "".join(f", {key}={value!r}" for key, value in given.items())


def one_line(layout: Degrees, options: Namespace, compute_dtype: torch.dtype | None) -> str:
    arguments = _arguments(layout, options, compute_dtype)
    return f"spectp.init_module(model, pg={_group(layout)}{arguments})"


def as_python(
    layout: Degrees, options: Namespace, stored: torch.dtype, compute_dtype: torch.dtype | None
) -> str:
    arguments = f"dtype={stored}, pg=pg{_arguments(layout, options, compute_dtype)}"
    arguments += ", quantization_config=..." * bool(options.quantize)
    lines = [
        f"pg = {_group(layout)}",
        f"model = spectp.hf.from_pretrained({options.model!r}, {arguments})",
    ]
    lines += ["model.gradient_checkpointing_enable()"] * options.checkpointing
    adapters = f'peft.LoraConfig(r={options.lora}, target_modules="all-linear")'
    lines += [f"model = peft.get_peft_model(model, {adapters})"] * bool(options.lora)
    return "\n".join(lines)


def as_yaml(layout: Degrees, options: Namespace, compute_dtype: torch.dtype | None) -> str:
    degrees = {"tp_degree": layout.tensor, "cp_degree": layout.context, "ep_degree": layout.expert}
    given = degrees | _settings(layout, options, compute_dtype)
    return "\n".join(f"{k}: {str(v).removeprefix('torch.').lower()}" for k, v in given.items())
