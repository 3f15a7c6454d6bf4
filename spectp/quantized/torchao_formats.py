"""torchao's quantised matrices. This file is imported only once torchao has been."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from math import lcm
from typing import Any

import torch
from torch import Tensor, nn
from torchao.prototype.quantization.int4 import Int4OpaqueTensor
from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
from torchao.quantization import Float8Tensor, Int8Tensor, IntxUnpackedToInt8Tensor, PerRow
from torchao.utils import TorchAOBaseTensor

from spectp.deferred.substitution import substituting
from spectp.deferred.tensors import DeferredTensor
from spectp.quantized import int4_packing
from spectp.quantized.formats import Parts, QuantizedFormat
from spectp.quantized.parameter import QuantizedParameter
from spectp.spec.layout import Ranges, shape_of
from spectp.tensor import backends

_OF_INPUT = "act_quant_kwargs", "activation_quantization", "act_mapping_type"
_GPU_ROWS = 16
_MOST_PACKED_ROWS = 64  # torch's int4 kernel interleaves this many with AVX-512, else half


class TorchaoParameter(QuantizedParameter, TorchAOBaseTensor):
    def dequantize(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._operand().dequantize(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        place: Any = vars(self).get("_place")
        if place and (name in place.layouts or name in place.format.settings):
            return getattr(self._operand(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


class Blockwise(QuantizedFormat, of=(Int8Tensor, Float8Tensor, IntxUnpackedToInt8Tensor)):
    """One code for each element, and one scale for each block of them."""

    _parameter_class = TorchaoParameter
    dims: Any = {"qdata": (0, 1), "scale": (0, 1), "zero_point": (0, 1)}  # noqa: RUF012
    kind: Any
    settings: dict[str, Any]

    @classmethod
    def take(cls, weight: Any, module: nn.Module) -> tuple[QuantizedFormat, Parts] | None:
        is_stack = weight.ndim == 3 and cls is Blockwise
        if weight.ndim != 2 and not is_stack:
            return None
        names, settings = weight.__tensor_flatten__()
        kind, parts = type(weight), {name: getattr(weight, name) for name in names}
        format = cls(weight.shape, kind=kind, settings=settings)
        format.passes_gradients = not any(settings.get(name) for name in _OF_INPUT)
        if not format.passes_gradients or parts.keys() - cls.dims.keys():
            format.steps = cls.steps[0], None
        # With quantised inputs, a GPU's products fail on other numbers of rows, or use the CPU.
        if not format.passes_gradients and weight.shape[-2] % _GPU_ROWS == 0:
            format.steps = lcm(format.steps[0] or 1, _GPU_ROWS), None
        by_input = getattr(settings.get("act_quant_kwargs"), "granularity", None)
        is_by_token = isinstance(by_input, PerRow) and by_input.dim == -1
        format._treats_tokens_apart = format.passes_gradients or is_by_token
        if is_stack:
            # Where tokens are quantised too, only the library's kernel can multiply an expert.
            step = 1 if format.steps[1] else None
            format.dims, format.steps = dict.fromkeys(cls.dims, (0, 1, 2)), (1, step, step)
            is_by_expert = settings["block_size"][0] in (1, weight.shape[0])
            return (format, parts) if format._treats_tokens_apart and is_by_expert else None
        return format, parts

    @property
    def encoding(self) -> str:
        block = " x ".join(map(str, self.settings["block_size"]))
        width = self.settings.get("target_dtype")
        return f"{self.kind.__name__}{f' of {width}' * bool(width)} in blocks of {block}"

    def build(self, parts: Parts, ranges: Ranges) -> Tensor:
        shape, settings = torch.Size(shape_of(ranges)), dict(self.settings)
        settings["block_size"] = type(block := settings["block_size"])(map(min, block, shape))
        settings |= {"shape": shape} if "shape" in settings else {}
        return self.kind.__tensor_unflatten__(parts, settings, shape, None)

    def linear(self, x: Tensor, shard: Any, bias: Tensor | None, is_inference: bool) -> Tensor:
        is_by_row = self.kind is Int8Tensor and self.steps[1] and shard.scale.shape[1] == 1
        if is_by_row and backends.fits_int8_product(x, shard.qdata):
            result = backends.int8_product(x, shard.qdata) * shard.scale.flatten()
            return (result if bias is None else result + bias).to(x.dtype)
        return super().linear(x, shard, bias, is_inference)

    def dequantize(self, shard: Any) -> Tensor:
        return shard.dequantize()


class PackedInt4(Blockwise, of=Int4OpaqueTensor):
    """For the CPU. A row's codes are spread over the whole block of rows."""

    dims = {"qdata": (0, None), "scale_and_zero": (None, 0, None)}  # noqa: RUF012
    steps = _MOST_PACKED_ROWS, None
    dequantize = QuantizedFormat.dequantize
    _is_differentiable = False

    @property
    def encoding(self) -> str:
        return f"{super().encoding}, packed for {int4_packing.native()}"

    def _recoders(self, encoding: str) -> dict[str, Callable[[Tensor], Tensor]]:
        rest, _, packing = encoding.partition(", packed for ")
        is_alike = rest == super().encoding
        return {"qdata": partial(int4_packing.repacked, packing=packing)} if is_alike else {}

    @classmethod
    def take(cls, weight: Any, module: nn.Module) -> tuple[QuantizedFormat, Parts] | None:
        return None if weight.act_mapping_type else super().take(weight, module)


def _flatten_deferred(flatten: Any, state: dict[str, Any]) -> Any:
    deferred = {name: one for name, one in state.items() if isinstance(one, DeferredTensor)}
    tensors, metadata = flatten(state | dict.fromkeys(deferred, torch.empty(0)))
    return tensors | deferred, metadata


def saving_deferred() -> AbstractContextManager[None]:
    """Lets torchao flatten deferred tensors for safetensors, which it otherwise refuses."""
    return substituting(flatten_tensor_state_dict, _flatten_deferred)
