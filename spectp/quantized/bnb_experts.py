"""bitsandbytes' 4-bit parameters, which `replace_parameter_4bit` makes of a stack of experts.

The library keeps plain codes in a parametrization, which dequantises all of them on each access.
That parametrization gets a forward of ours.
"""

import weakref
from math import prod
from typing import Any

import torch
from bitsandbytes.nn.parametrize import Bnb4bitParametrization
from torch import Tensor, nn

from spectp.quantized.bnb_formats import FourBit, four_bit_parts
from spectp.quantized.formats import Parts, QuantizedFormat
from spectp.quantized.parameter import dequantized


class _State:
    """Stands in for the `quant_state` that the library saves, which would keep all the scales."""

    def __init__(self, holder: nn.Module) -> None:
        self._holder = weakref.ref(holder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _State, (self._holder(),)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        weight: Any = self._holder().original  # type: ignore[union-attr]
        format, parts = weight._place.format, {k: v.detach() for k, v in weight._parts().items()}
        return getattr(format.state(parts, format.everything), name)


def _forward(weight: Tensor) -> Tensor:
    return weight if weight.is_floating_point() else dequantized(weight)  # floats are a trial's


class FourBitStack(FourBit, of=Bnb4bitParametrization):
    """`FourBit` with a leading dim of experts."""

    _parameter_class = None
    dims = {"codes": (0, 1, 2), "absmax": (0, 1, 2)}  # type: ignore[dict-item]  # noqa: RUF012

    @classmethod
    def take(cls, weight: Tensor, module: Any) -> tuple[QuantizedFormat, Parts] | None:
        state = module[0].quant_state
        if len(state.shape) != 3 or prod(state.shape[1:]) % state.blocksize or weight.is_meta:
            return None
        format = cls.of_state(state, weight.dtype)
        is_by_rows = state.shape[2] % state.blocksize == 0
        format.steps = (1, 1, state.blocksize) if is_by_rows else (1, None, None)
        return format, four_bit_parts(weight.data, state, *format._blocks()[:2])

    def _blocks(self) -> tuple[int, ...]:
        count, rows, columns = self.shape
        if columns % self.blocksize:  # blocks then run on through an expert's rows
            return count, 1, rows * columns // self.blocksize
        return count, rows, columns // self.blocksize

    def _float_dtype(self, weight: Tensor) -> torch.dtype:
        return self.dtype

    def _float_forward(self, module: Any) -> None:
        module[0].forward = _forward

    def _forward(self, module: Any) -> None:
        module[0].forward, module[0].quant_state = _forward, _State(module)
