"""Ops that treat each element by itself, copies, and tensors made like another."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F

from spectp import _torch
from spectp.ops.patterns import broadcast_dims, broadcast_shape
from spectp.tensor import backends
from spectp.tensor.arguments import Args, Kwargs, OpLike, tensor_arguments, written_tensors
from spectp.tensor.meta import Order, dense_strides, memory_order
from spectp.tensor.rules import FAMILIES, Rule, methods, rule_for
from spectp.tensor.wrapper import Sharded, assemble, order_of, stored

aten = torch.ops.aten

# Pointwise, though torch does not tag them so.
_UNTAGGED = frozenset(
    "_to_copy copy fill zero masked_fill where floor_divide rsub gelu gelu_backward hardswish "
    "hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward leaky_relu "
    "leaky_relu_backward elu elu_backward softplus softplus_backward mish mish_backward celu "
    "threshold native_dropout_backward polar complex eq ne lt le gt ge __and__ __or__ __xor__ "
    "_prelu_kernel lerp abs empty_like zeros_like ones_like full_like".split()
)


def _result_order(
    tensors: Sequence[torch.Tensor], ndim: int, memory_format: Any = None
) -> Order | None:
    """The memory order in which one process would get the result."""
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return (0, *range(2, ndim), 1)
    orders = [order_of(tensor) for tensor in tensors]
    if memory_format == torch.contiguous_format or all([*o] == sorted(o) for o in orders):
        return None
    if len(tensors) == 1:
        return orders[0]
    shapes = [
        [1 if _torch.guard_or_false(n == 1) else 2 for n in tensor.shape] for tensor in tensors
    ]
    with _torch.no_dispatch_modes():  # ask torch, on tiny tensors that are laid out alike
        tiny = [
            torch.empty_strided(shape, dense_strides(shape, order), device="cpu")
            for shape, order in zip(shapes, orders, strict=True)
        ]
        result = reduce(torch.mul, tiny)
    return memory_order(result.shape, result.stride())


def _is_linear(op: _torch.Op, args: Args, kwargs: Kwargs) -> bool:
    name = _torch.op_name(op).removesuffix("_")
    if name == "_to_copy":
        # A narrowing cast is not linear: it would round each rank's partial sum.
        dtype = kwargs.get("dtype") or args[0].dtype
        return bool(dtype.is_floating_point and dtype.itemsize >= args[0].dtype.itemsize)
    return name in ("clone", "neg") or (name == "add" and isinstance(args[1], torch.Tensor))


def pointwise(op: OpLike, *args: Any, **kwargs: Any) -> Rule | None:
    tensors = tensor_arguments(args, kwargs)
    full = broadcast_shape(tensor.shape for tensor in tensors)
    if full is None or any(tensor.shape != full for tensor in written_tensors(op, args, kwargs)):
        return None
    return Rule(
        [broadcast_dims(tensor.shape, full) for tensor in tensors],
        [range(len(full))] * 2,  # frexp has two results
        linear=isinstance(op, _torch.Op) and _is_linear(op, args, kwargs),
        order=_result_order(tensors, len(full), kwargs.get("memory_format")),
    )


def _family(op: _torch.Op) -> Callable[..., Rule | None] | None:
    name = _torch.op_name(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    if op.namespace == "aten" and name in _UNTAGGED:
        return pointwise
    variant = getattr(getattr(aten, name, None), _torch.overload_name(op), op)
    tags = {*op.tags, *(variant.tags if op.namespace == "aten" else ())}
    varies = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    return pointwise if torch.Tag.pointwise in tags and not varies else None


FAMILIES.append(_family)
_COMMON = "add sub mul div neg pow tanh sigmoid relu sqrt rsqrt exp"
_OPTIMIZERS_WRITES = "add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_"
_FUNCTIONS: list[OpLike] = [F.silu, F.gelu, F.relu, *(getattr(torch, n) for n in _COMMON.split())]


@rule_for(shortcuts=[*methods(_COMMON), *methods(_OPTIMIZERS_WRITES), *_FUNCTIONS])
def _common(op: OpLike, *args: Any, **kwargs: Any) -> Rule | None:
    if any(value is True for value in (*args, *kwargs.values())):  # inplace=True
        return None
    is_large = any(backends.is_large(t.shape, stored(t)) for t in tensor_arguments(args, kwargs))
    if is_large and not written_tensors(op, args, kwargs):
        return None  # Only the ATen op accepts the preallocated memory for large results.
    return pointwise(op, *args, **kwargs)


@rule_for(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
def _new(op: _torch.Op, tensor: torch.Tensor, size: Sequence[int], *rest: Any, **_: object) -> Any:
    """The new tensor is split where it lines up with the old, as optimizer state should be."""
    if not isinstance(tensor, Sharded):
        return None
    pg, strided = tensor._meta.pg, op is aten.new_empty_strided.default
    layout = tensor._meta.layout.lined_up(tensor.shape, size)
    shape = layout.local_shape(size, pg.mesh, pg.rank())
    order = memory_order(size, rest[0]) if strided else None

    def make(tensor: Sharded, size: Sequence[int], *rest: Any, **kwargs: Any) -> Any:
        if not layout:
            return op(tensor._local, size, *rest, **kwargs)
        rest = (dense_strides(shape, order),) if strided else rest
        return assemble(op(tensor._local, shape, *rest, **kwargs), layout, pg, order)

    return make
