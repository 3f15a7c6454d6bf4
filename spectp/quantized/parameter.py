"""The parameter that stands for a quantised weight, with the whole one's shape and dtype.

Its parts are ordinary frozen SpecParameters, so placing, ZeRO-3 and checkpoints need not know what
they mean. The library's tensor is built around them for the moment of each use.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spectp import _torch
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.errors import ShardError
from spectp.quantized import product, stacks
from spectp.quantized.cutting import Steps, blocks_of, part_layout
from spectp.quantized.formats import Parts, QuantizedFormat
from spectp.spec.layout import Layout, Ranges, ranges_of, shape_of
from spectp.spec.specs import ComputeSpec
from spectp.tensor.arguments import Args, Kwargs, function_name, map_tensors, tensors_in
from spectp.tensor.bare_shards import from_shard
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import ShardedTensor, SpecParameter
from spectp.tensor.flattening import group_cache_key
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import Composite, layout_of

aten = torch.ops.aten
_ALIASING = aten.detach.default, aten.alias.default
# For modules that never call F.linear. It is an op so that the compiler records it as it is.
module_product = _torch.define_composite(
    "quantized_linear(Tensor x, Tensor weight, Tensor? bias, bool is_inference) -> Tensor",
    product.linear,
)
# For a parametrization, which turns a stack of experts' codes into floats.
dequantized = _torch.define_composite("dequantized(Tensor weight) -> Tensor", stacks.as_operand)
_READS_A_STACK = frozenset(
    "transpose mT permute __getitem__ select index_select unbind _grouped_mm grouped_mm_fallback "
    "bmm baddbmm matmul __matmul__ einsum add".split()
)


@dataclass(frozen=True)
class Place:
    """All that the ranks know about a quantised weight. It holds only values."""

    format: QuantizedFormat = field(compare=False, repr=False)
    description: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # of the parts, by name
    dtype: torch.dtype
    steps: Steps
    group: str
    layout: Layout
    compute: ComputeSpec | None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Place":
        return self

    @property
    def pg(self) -> ProcessGroup:
        return GROUPS[self.group]

    @cached_property
    def ranges(self) -> Ranges:
        return ranges_of(self.format.shape, self.layout, self.pg.mesh, self.pg.rank())

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """The layout of each part."""
        return {k: part_layout(self.format, k, shape, self.layout) for k, shape in self.shapes}

    @cached_property
    def attributes(self) -> dict[bool, list[str]]:
        return {bare: [_attribute(k, bare) for k in self.layouts] for bare in (False, True)}

    @cached_property
    def row_count(self) -> int:
        return shape_of(self.ranges)[0]


def wrap(place: Place, parts: Parts, shape: Any) -> Any:
    kind = place.format._parameter_class or QuantizedParameter
    device = next(iter(parts.values())).device
    weight = _torch.make_wrapper(kind, shape, dtype=place.dtype, device=device)
    vars(weight).update(
        _place=place, _held=parts, _declared=(place.pg, place.layout, place.compute)
    )
    return weight


@cache
def _attribute(name: str, is_bare: bool) -> str:
    """The compiler finds inner tensors by attribute: a part, or its bare shard."""

    @_torch.hidden_from_compiler
    def get(weight: Any) -> Tensor:
        part = weight._held[name] if name in weight._held else weight._parts()[name]
        return vars(part).get("_local", part) if is_bare else part

    setattr(QuantizedParameter, key := f"_{'shard' if is_bare else 'part'}_{name}", property(get))
    return key


def _unflatten(cls: type, inner: Parts, context: Any, shape: Sequence[int], strides: Any) -> Any:
    place, is_bare = context
    parts = {name: inner[_attribute(name, is_bare)] for name in place.layouts}
    if is_bare:
        parts = {k: from_shard(parts[k], layout, place.pg) for k, layout in place.layouts.items()}
    return wrap(place, parts, shape)


class QuantizedParameter(Composite, SpecParameter):
    """Products run on its shard. Any other op gets the library's tensor, around sharded parts."""

    _place: Place
    _held: Parts  # shared with its aliases
    _compute_dtype: torch.dtype | None = None

    def _parts(self) -> Parts:
        return self._held

    def _local_parts(self) -> Parts:
        """This tensor rank's shard of each part. Under ZeRO-3, this gathers them."""
        with _torch.no_torch_function():
            return {
                name: shard_of(part, layout_of(part).without_zero, self._place.pg).detach()
                for name, part in self._parts().items()
            }

    def _shard(self) -> Tensor:
        """Libraries make no empty tensors, so a rank with no rows gets one block of zeros."""
        place, parts = self._place, self._local_parts()
        if place.row_count:
            return place.format.build(parts, place.ranges)
        rows = place.steps[0] or 1
        for name, whole in self._parts().items():
            if (dim := blocks_of(place.format, name, whole.shape).get(0)) is not None:
                shape = list(parts[name].shape)
                shape[dim] = rows * whole.shape[dim] // place.format.shape[0]
                parts[name] = parts[name].new_zeros(shape)
        return place.format.build(parts, [[(0, rows)], place.ranges[1]])

    def _own(self) -> Tensor:
        if any(layout_of(part).zero_split for part in self._parts().values()):
            raise ShardError(
                "under ZeRO-3, a rank's part of a quantised weight is no tensor of its library: "
                "use spectp.full_tensor, on all ranks"
            )
        return self._shard() if self._place.row_count else self.new_empty(0)

    def _whole(self) -> Tensor:
        parts = {name: full_tensor(part).detach() for name, part in self._parts().items()}
        return self._place.format.build(parts, self._place.format.everything)

    def _multiply(self, x: Tensor, bias: Tensor | None, is_inference: bool) -> Tensor:
        format, dtype = self._place.format, self._place.dtype
        is_lowered = any(getattr(part, "_compute_dtype", None) for part in self._held.values())
        # A quantised weight cannot be cast to the compute dtype, so the input is cast instead.
        if is_lowered and dtype.is_floating_point:
            bias = None if bias is None else bias.to(dtype)
            return format.linear(x.to(dtype), self._shard(), bias, is_inference).to(x.dtype)
        return format.linear(x, self._shard(), bias, is_inference)

    def _operand(self) -> Tensor:
        parts = {name: part.detach() for name, part in self._parts().items()}
        return self._place.format.as_operand(parts)

    def _with(self, change: Callable[[Tensor], Tensor]) -> Any:
        parts = {name: SpecParameter(change(part), False) for name, part in self._parts().items()}
        return wrap(self._place, parts, self.shape)

    def _showing(self, shown: Callable[[Tensor], Tensor]) -> Any:
        return wrap(self._place, {k: shown(v) for k, v in self._parts().items()}, self.shape)

    def _cast(self, dtype: torch.dtype) -> Any:
        """Casts as the library does, which may change the scales or nothing."""
        cast = aten._to_copy.default(self._operand(), dtype=dtype)
        if not self._place.dtype.is_floating_point:
            return cast
        format, parts = type(self._place.format).take(cast, nn.Identity())  # type: ignore[misc]
        place = replace(self._place, format=format, description=format.description)
        parts = {name: SpecParameter(part, False) for name, part in parts.items()}
        return wrap(replace(place, dtype=cast.dtype), parts, self.shape)

    @classmethod
    @_torch.hidden_from_compiler
    def __torch_function__(
        cls, func: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is module_product:
            return product.linear(*args)
        if func is dequantized:
            return stacks.as_operand(*args)
        if function_name(func) in _READS_A_STACK and any(map(_is_stack, tensors_in(args))):
            args, kwargs = map_tensors(_as_stack_operand, args, kwargs)
            return func(*args, **kwargs)
        if func is F.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            weight = named["weight"]
            if isinstance(weight, QuantizedParameter) and weight._place.dtype.is_floating_point:
                return product.linear(named["input"], weight, named.get("bias"))
        is_layer = getattr(func, "__module__", "") == F.__name__  # libraries know these by name
        if is_layer or any(issubclass(kind, ShardedTensor) for kind in types):
            args, kwargs = map_tensors(_as_operand, args, kwargs)
            return func(*args, **kwargs)
        with _torch.no_torch_function():
            return func(*args, **kwargs)

    @classmethod
    @_torch.hidden_from_compiler
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if func in _ALIASING:
            alias = wrap(first._place, first._held, first.shape)
            vars(alias).update(_public_attributes(first))
            return alias
        if func is aten.clone.default:
            return first._with(torch.clone)
        if func is aten._to_copy.default:
            moved = first._with(lambda part: part.detach().to(kwargs.get("device")))
            dtype = kwargs.get("dtype") or first.dtype
            return moved if dtype == first.dtype else moved._cast(dtype)
        if _torch.op_name(func).startswith("new_"):
            return func(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
        operands, kwargs = map_tensors(_as_operand, args, kwargs)
        result = func(*operands, **kwargs)
        return first if _torch.written_arguments(func) and first is not operands[0] else result

    @_torch.hidden_from_compiler
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Place, bool]]:
        """Gives the compiler bare shards unless ZeRO-3 splits them, as wrappers guard slowly."""
        for part in self._parts().values():
            if isinstance(part, ShardedTensor) and part._meta.layout.is_data_parallel:
                return self._place.attributes[False], (self._place, False)
        return self._place.attributes[True], (self._place, True)

    __tensor_unflatten__: Any = _torch.UnflattenMethod(_torch.hidden_from_compiler(_unflatten))

    def _stable_hash_for_caching(self) -> str:
        keys = [
            part._stable_hash_for_caching() if isinstance(part, ShardedTensor) else part.shape
            for part in self._parts().values()
        ]
        return repr((self._place, keys, self.device, group_cache_key(self._place.group)))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, QuantizedParameter) or value._place.layout != self._place.layout:
            raise ShardError(
                "a split quantised weight cannot take other values as its .data. To merge an "
                "adapter, export it and merge it in one process"
            )
        for name, part in self._parts().items():
            part.data = value._parts()[name]
        with _torch.no_torch_function():
            _torch.set_data(self, value)
        self._place = value._place

    # The libraries' own methods would wrap this tensor in their class.
    to, cpu, cuda, xpu = Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.xpu

    def set_tensor_spec(self, *args: Any, **kwargs: Any) -> None:
        raise ShardError("a quantised weight is cut by init_module: give it the spec in plan=")

    def redistribute(self, *args: Any, **kwargs: Any) -> Any:
        raise ShardError("a quantised weight cannot be redistributed: use spectp.full_tensor")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            clone = wrap(self._place, copy.deepcopy(self._parts(), memo), self.shape)
            vars(clone).update(_public_attributes(self))
            memo[id(self)] = clone
        return memo[id(self)]

    __reduce_ex__: Any = ShardedTensor.__reduce_ex__
    data_ptr = ShardedTensor.data_ptr

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SpecParameter({self._place.description}, {self.dist_spec})"


def _as_operand(tensor: Tensor) -> Tensor:
    return tensor._operand() if isinstance(tensor, QuantizedParameter) else tensor


def _is_stack(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedParameter) and tensor.ndim == 3


def _as_stack_operand(tensor: Tensor) -> Tensor:
    return stacks.as_operand(tensor) if _is_stack(tensor) else tensor


def _public_attributes(weight: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if not name.startswith("_")}
