"""What each value of --quantize asks transformers for."""

from typing import Any

import torch

from spectp import devices
from spectp.errors import missing_extra

_TORCHAO = "int8", "int8-dynamic", "int4", "float8"
NAMES = (*_TORCHAO, "nf4", "fp4", "llm-int8")
_INT4_GROUP = 64


def _torchao_config(name: str) -> Any:
    with missing_extra("torchao"):
        from torchao import quantization
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    if name == "int4" and devices.count():  # the packed kernel is for CPUs
        return quantization.IntxWeightOnlyConfig(torch.int4, quantization.PerGroup(_INT4_GROUP))  # type: ignore[attr-defined]
    if name == "int4":
        return PrototypeInt4WeightOnlyConfig(group_size=_INT4_GROUP)
    return {
        "int8": quantization.Int8WeightOnlyConfig,
        "int8-dynamic": quantization.Int8DynamicActivationInt8WeightConfig,
        "float8": quantization.Float8WeightOnlyConfig,
    }[name]()


def quantizing(name: str | None) -> dict[str, Any]:
    """Options for `from_pretrained`."""
    import transformers

    if name is None:
        return {}
    if name in _TORCHAO:
        return {"quantization_config": transformers.TorchAoConfig(_torchao_config(name))}
    with missing_extra("bitsandbytes"):
        import bitsandbytes  # noqa: F401
    options: Any = {"load_in_4bit": True, "bnb_4bit_quant_type": name}
    options = {"load_in_8bit": True} if name == "llm-int8" else options
    return {"quantization_config": transformers.BitsAndBytesConfig(**options)}
