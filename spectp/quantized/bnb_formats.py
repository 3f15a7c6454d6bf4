"""bitsandbytes' linear layers. This file is imported only once bitsandbytes has been.

Their forward calls the library's kernels directly, where no tensor can step in. So each layer gets
a forward of ours, which calls the same kernels on the shard.
"""

import copy
from collections.abc import Mapping
from functools import partial
from math import gcd
from typing import Any, ClassVar

import bitsandbytes as bnb
import torch
import torch.nn.functional as F
from bitsandbytes import functional
from torch import Tensor, nn

from spectp import _torch
from spectp.quantized.formats import Parts, QuantizedFormat
from spectp.quantized.parameter import QuantizedParameter, module_product
from spectp.spec.layout import Ranges, shape_of
from spectp.tensor.placement import install, placement
from spectp.tensor.unshard import is_zero_sharded

_REPACKED_ROWS = 32  # the AVX-512 bfloat16 kernel interleaves this many
_REPACKED: Any = object()  # its key among the held parts


def _forward(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if not isinstance(weight, QuantizedParameter):
        return type(module).forward(module, x)
    is_inference = not module.training
    if isinstance(module, bnb.nn.Linear4bit):
        is_inference = is_inference and module.support_avx512bf16_for_cpu and not x.requires_grad
    dtype = getattr(module, "compute_dtype", None) or x.dtype
    bias = None if bias is None else bias.to(dtype)
    return module_product(x.to(dtype), weight, bias, is_inference).to(x.dtype)


def _unpacked(codes: Tensor, state: Any) -> Tensor:
    """The codes in their usual order. The library would also quantise the scales again."""
    state = copy.copy(state)
    state.original_nested = False
    return functional._convert_weight_packed_for_cpu_inverse(codes, state)[0]


# peft and transformers tell these two by name, and by the library's class.
class Params4bit(QuantizedParameter, bnb.nn.Params4bit):
    @property
    def quant_state(self) -> Any:
        format: Any = self._place.format
        return format.state({k: v.detach() for k, v in self._parts().items()}, format.everything)

    def _parts(self) -> Parts:
        if _REPACKED in self._held:
            codes, state, part = self._held.pop(_REPACKED)
            with torch.inference_mode(False), torch.no_grad():
                rows = _unpacked(codes, state).view(torch.uint8).view(state.shape[0], -1)
                install(part, rows[: self._place.row_count].clone(), *placement(part))
            self._held["codes"] = part
        return self._held

    def _multiply(self, x: Tensor, bias: Tensor | None, is_inference: bool) -> Tensor:
        """Where the library would repack the codes for its CPU kernel, ours give way to those."""
        format: Any = self._place.format
        rows, is_possible = self._place.row_count, format.shape[1] % format.blocksize == 0
        if not (is_inference and is_possible and rows and x.is_cpu) or _torch.is_traced(x):
            return super()._multiply(x, bias, False)
        if (repacked := self._held.get(_REPACKED)) is None:
            with torch.inference_mode(False), torch.no_grad():
                repacked = self._repack()
        result = bnb.matmul_4bit(x.contiguous(), repacked[0], repacked[1])[..., :rows]
        return result.contiguous() if bias is None else result + bias

    def _repack(self) -> Any:
        shard: Any = self._shard()
        state, (rows, columns) = copy.copy(shard.quant_state), shard.quant_state.shape
        extra = -rows % _REPACKED_ROWS
        state.shape = torch.Size((rows + extra, columns))
        codes = F.pad(shard.data.view(torch.uint8).flatten(), (0, extra * columns // 2))
        state.absmax = F.pad(state.absmax, (0, extra * columns // state.blocksize))
        repacked = functional._convert_weight_packed_for_cpu(codes, state)
        if not is_zero_sharded(self._held["codes"]):
            empty = nn.Parameter(codes.new_empty(0), False)
            vars(empty)["_declared"] = placement(self._held.pop("codes"))
            self._held[_REPACKED] = (*repacked, empty)  # type: ignore[assignment]
        return repacked


class Int8Params(QuantizedParameter, bnb.nn.Int8Params):
    CB = property(lambda self: self._parts()["codes"].detach())
    SCB = property(lambda self: self._parts()["scales"].detach())


def four_bit_parts(codes: Tensor, state: Any, *rows: int) -> Parts:
    parts = {
        "codes": codes.view(-1).view(torch.uint8).view(*rows, -1),
        "absmax": state.absmax.view(*rows, -1),
        "quant_map": state.code,
    }
    if not state.nested:
        return parts
    nested = state.state2
    return parts | {
        "nested_absmax": nested.absmax,
        "nested_map": nested.code,
        "offset": state.offset,
    }


class FourBit(QuantizedFormat, of=bnb.nn.Params4bit):
    """Blocks run through the flat matrix. Double quantisation scales runs of 256 of them."""

    _parameter_class: ClassVar[Any] = Params4bit
    dims = {"codes": (0, 1), "absmax": (0, 1)}  # noqa: RUF012
    blocksize: int
    quant_type: str
    dtype: torch.dtype
    storage: torch.dtype
    nested_blocksize: int | None

    @classmethod
    def of_state(cls, state: Any, storage: torch.dtype) -> "FourBit":
        return cls(
            state.shape,
            blocksize=state.blocksize,
            quant_type=state.quant_type,
            dtype=state.dtype,
            storage=storage,
            nested_blocksize=state.state2.blocksize if state.nested else None,
        )

    @classmethod
    def take(cls, weight: Any, module: nn.Module) -> tuple[QuantizedFormat, Parts] | None:
        if type(module).forward is not bnb.nn.Linear4bit.forward or weight.is_meta:
            return None
        if not weight.bnb_quantized:
            weight.to(weight.device)
        bnb.nn.modules.fix_4bit_weight_quant_state_from_module(module)
        state = weight.quant_state
        if getattr(state, "packing_format_for_cpu", False):
            weight.data = _unpacked(weight.data, state)
            state.absmax, state.dtype = state.absmax.t().flatten().float(), state.original_dtype
            state.packing_format_for_cpu = False
        rows, columns = state.shape
        step = state.blocksize // gcd(columns, state.blocksize)  # rows that end with a block
        format = cls.of_state(state, weight.dtype)
        # That CPU kernel rounds its result to bfloat16, which a partial sum must not be.
        needs_rows = step > 1 or (weight.is_cpu and module.support_avx512bf16_for_cpu)
        format._treats_tokens_apart = True
        format.steps = (rows if rows % step else step), None if needs_rows else state.blocksize
        return format, four_bit_parts(weight.data, state, 1 if rows % step else rows // step)

    @property
    def encoding(self) -> str:
        nested = f", doubly quantised in runs of {self.nested_blocksize}"
        return f"{self.quant_type} in blocks of {self.blocksize}" + nested * bool(
            self.nested_blocksize
        )

    def _blocks(self) -> tuple[int, ...]:
        """The shape of the whole weight's scales."""
        step = self.blocksize // gcd(self.shape[1], self.blocksize)
        return self.shape[0] // step, step * self.shape[1] // self.blocksize

    def _scales(self, parts: Parts, ranges: Ranges) -> Tensor:
        """The shard's scales as floats, as it holds no whole block of double-quantised ones."""
        codes = parts["absmax"]
        blocks = torch.zeros((), dtype=torch.int64, device=codes.device)
        for pairs, size, count in zip(ranges, self.shape, self._blocks(), strict=True):
            spans = [(start * count // size, (start + n) * count // size) for start, n in pairs]
            indices = torch.cat([torch.arange(*span, device=codes.device) for span in spans])
            blocks = blocks[..., None] * count + indices
        runs = parts["nested_absmax"][blocks // (self.nested_blocksize or 1)]
        return parts["nested_map"][codes.int()] * runs + parts["offset"]

    def state(self, parts: Parts, ranges: Ranges) -> Any:
        """The library's `QuantState` for the shard that covers `ranges`."""
        state = partial(
            functional.QuantState,
            shape=torch.Size(shape_of(ranges)),
            code=parts["quant_map"],
            blocksize=self.blocksize,
            quant_type=self.quant_type,
            dtype=self.dtype,
        )
        if self.nested_blocksize is None:
            return state(parts["absmax"].view(-1))
        if shape_of(ranges) != self.shape:
            return state(self._scales(parts, ranges).view(-1))
        nested = functional.QuantState(
            parts["nested_absmax"],
            code=parts["nested_map"],
            blocksize=self.nested_blocksize,
            dtype=parts["offset"].dtype,
        )
        return state(parts["absmax"].view(-1), offset=parts["offset"], state2=nested)

    def as_operand(self, parts: Parts) -> Tensor:
        codes = parts["codes"].view(-1)
        return (codes if self.storage == torch.uint8 else codes.view(self.storage)).view(-1, 1)

    def build(self, parts: Parts, ranges: Ranges) -> Tensor:
        codes, state = parts["codes"].view(-1, 1), self.state(parts, ranges)
        if _torch.is_traced(codes):
            vars(codes)["quant_state"] = state
            return codes
        codes = self.as_operand(parts) if state.shape == self.shape else codes
        settings = self.blocksize, state.nested, self.quant_type, codes.dtype
        return bnb.nn.Params4bit(codes, False, state, *settings, bnb_quantized=True)

    def linear(self, x: Tensor, shard: Any, bias: Tensor | None, is_inference: bool) -> Tensor:
        return bnb.matmul_4bit(x, shard, shard.quant_state, bias=bias)

    def dequantize(self, shard: Any) -> Tensor:
        return functional.dequantize_4bit(shard, shard.quant_state)

    def _parts_in(self, state: Mapping[str, Tensor]) -> Parts:
        rest = {key.removeprefix("weight."): one for key, one in state.items() if key != "weight"}
        saved = functional.QuantState.from_dict(rest, "cpu")
        is_alike = saved.quant_type == self.quant_type
        return four_bit_parts(state["weight"], saved, 1) if is_alike else {}

    def _forward(self, module: Any) -> Any:
        module.quant_state = None  # a second reference to the whole weight's scales
        return partial(_forward, module)


def _llm_int8(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    threshold: float,
    is_inference: bool,
) -> Tensor:
    state = bnb.MatmulLtState(CB=codes, SCB=scales)
    state.has_fp16_weights, state.is_training = False, not is_inference
    return bnb.matmul(x, codes, state=state, threshold=threshold, bias=bias)


# The number of outliers depends on the data, which the compiler cannot follow.
_llm_int8_in_graph = _torch.define_op(
    "llm_int8(Tensor x, Tensor codes, Tensor scales, Tensor? bias, float threshold, "
    "bool is_inference) -> Tensor",
    _llm_int8,
    lambda x, codes, *_: x.new_empty(*x.shape[:-1], codes.shape[0]),
)


class EightBit(QuantizedFormat, of=bnb.nn.Int8Params):
    """LLM.int8, which scales each row of the input and looks for outliers in it."""

    _parameter_class = Int8Params
    dims = {"codes": (0, 1), "scales": (0,)}  # noqa: RUF012
    steps = 1, None
    encoding = "LLM.int8"
    threshold: float

    @classmethod
    def take(cls, weight: Any, module: Any) -> tuple[QuantizedFormat, Parts] | None:
        is_linear = type(module).forward is bnb.nn.Linear8bitLt.forward
        if not is_linear or weight.has_fp16_weights or weight.is_meta:
            return None
        if weight.dtype != torch.int8:
            weight.to(weight.device)
        scales = module.state.SCB if weight.SCB is None else weight.SCB
        format = cls(weight.shape, threshold=float(module.state.threshold))
        format._treats_tokens_apart = not format.threshold  # an outlier marks its whole column
        return format, {"codes": weight.data, "scales": scales.to(weight.device)}

    def as_operand(self, parts: Parts) -> Tensor:
        return parts["codes"]

    def build(self, parts: Parts, ranges: Ranges) -> Tensor:
        codes = parts["codes"]
        if _torch.is_traced(codes):
            vars(codes).update(CB=codes.detach(), SCB=parts["scales"])
            return codes
        return bnb.nn.Int8Params(codes, False, CB=codes, SCB=parts["scales"])

    def linear(self, x: Tensor, shard: Any, bias: Tensor | None, is_inference: bool) -> Tensor:
        multiply = _llm_int8_in_graph if _torch.is_traced(x) else _llm_int8
        return multiply(x, shard.CB, shard.SCB, bias, self.threshold, is_inference)

    def dequantize(self, shard: Any) -> Tensor:
        return shard.CB * (shard.SCB.unsqueeze(1) * (1 / 127))

    def _parts_in(self, state: Mapping[str, Tensor]) -> Parts:
        return {"codes": state["weight"], "scales": state["SCB"]}

    def _forward(self, module: Any) -> Any:
        module.state.reset_grads()  # it refers to the whole weight
        return partial(_forward, module)
