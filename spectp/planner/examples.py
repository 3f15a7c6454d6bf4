"""Example inputs for models that describe their own, as transformers' do."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

_TEXT_SHAPE = (2, 8)


def self_describing(module: nn.Module) -> nn.Module | None:
    """`module`, or the outermost module in it, that has a config and can be saved with it."""
    marks = ("main_input_name", "config_name")  # of transformers, and of diffusers
    described = (sub for sub in module.modules() if any(hasattr(type(sub), m) for m in marks))
    return next((sub for sub in described if hasattr(sub, "config")), None)


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    parts = (getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder"))
    values = (getattr(one, name, None) for one in (config, *parts) for name in names)
    return next((value for value in values if value is not None), default)


def guesses(model: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Keyword arguments to try in turn, those that reach the most parameters first."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    weight = next((p for p in model.parameters() if p.is_floating_point()), torch.empty(0))
    device = "cpu" if weight.is_meta else weight.device
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, weight.dtype)

    def tokens(*shape: int) -> torch.Tensor:
        high = min(_setting(config, "vocab_size", default=32), 32)
        return torch.randint(min(3, high - 1), high, shape, generator=generator, device="cpu").to(
            device
        )

    def image() -> torch.Tensor:
        size = _setting(config, "image_size", default=224)
        sides = size if isinstance(size, list | tuple) else (size, size)
        frames = _setting(config, "num_frames")
        return noise(
            1, *([frames] if frames else []), _setting(config, "num_channels", default=3), *sides
        )

    def spectrogram() -> torch.Tensor:
        bins = _setting(config, "num_mel_bins", "input_feat_per_channel", default=80)
        return noise(1, bins, 2 * _setting(config, "max_source_positions", default=50))

    makers = {
        "input_ids": lambda: tokens(*_TEXT_SHAPE),
        "pixel_values": image,
        "input_features": spectrogram,
        "input_values": lambda: noise(1, 4000),
    }
    main = str(getattr(type(model), "main_input_name", None) and model.main_input_name)
    if main not in makers:
        return
    inputs = {main: makers[main]()}
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens(len(inputs[main]), _TEXT_SHAPE[1])
    if "pixel_values" in accepted and "input_ids" in accepted:
        yield inputs | {"input_ids": tokens(1, _TEXT_SHAPE[1]), "pixel_values": image()}
    yield inputs
    if main == "input_ids":
        yield inputs | {"attention_mask": torch.ones_like(inputs[main])}
        yield inputs | {main: inputs[main].unsqueeze(1)}  # multiple choice
    if main == "input_features":
        yield inputs | {main: inputs[main].transpose(1, 2)}
