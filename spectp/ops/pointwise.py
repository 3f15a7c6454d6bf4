"""Ops that treat each element by itself, copies, and tensors made like another."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

from spectp import _torch
from spectp.ops.patterns import broadcast_dims, broadcast_shape
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments, written_tensors
from spectp.tensor.meta import Order, dense_strides, memory_order
from spectp.tensor.redistribute import assemble, order_of
from spectp.tensor.registry import RULE_FAMILIES, Step, handler_for
from spectp.tensor.rules import Rule

aten = torch.ops.aten

# Pointwise, though torch does not tag them so.
_UNTAGGED = frozenset(
    "_to_copy copy fill zero masked_fill where floor_divide rsub gelu gelu_backward hardswish "
    "hardswish_backward hardsigmoid hardsigmoid_backward hardtanh hardtanh_backward leaky_relu "
    "leaky_relu_backward elu elu_backward softplus softplus_backward mish mish_backward celu "
    "threshold native_dropout_backward polar complex eq ne lt le gt ge __and__ __or__ __xor__ "
    "_prelu_kernel lerp abs empty_like zeros_like ones_like full_like".split()
)


def result_order(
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
    shapes = [[min(size, 2) for size in tensor.shape] for tensor in tensors]
    with _torch.no_dispatch_modes():  # ask torch, on tiny tensors that are laid out alike
        tiny = [
            torch.empty_strided(shape, dense_strides(shape, order), device="cpu")
            for shape, order in zip(shapes, orders, strict=True)
        ]
        result = reduce(torch.mul, tiny)
    return memory_order(result.shape, result.stride())


def _is_linear(name: str, args: Args, kwargs: Kwargs) -> bool:
    if name == "_to_copy":
        return bool(kwargs.get("dtype", args[0].dtype).is_floating_point)
    return name in ("clone", "neg") or (name == "add" and isinstance(args[1], torch.Tensor))


def pointwise_rule(op: _torch.Op, *args: Any, **kwargs: Any) -> Rule | None:
    tensors = tensor_arguments(args, kwargs)
    full = broadcast_shape(tensor.shape for tensor in tensors)
    if full is None or any(tensor.shape != full for tensor in written_tensors(op, args, kwargs)):
        return None
    return Rule(
        [broadcast_dims(tensor.shape, full) for tensor in tensors],
        [range(len(full))] * 2,  # frexp has two results
        linear=_is_linear(_torch.op_name(op).removesuffix("_"), args, kwargs),
        order=result_order(tensors, len(full), kwargs.get("memory_format")),
    )


def _family(op: _torch.Op) -> Callable[..., Rule | None] | None:
    name = _torch.op_name(op)
    name = name if name.endswith("__") else name.removesuffix("_")
    if op.namespace == "aten" and name in _UNTAGGED:
        return partial(pointwise_rule, op)
    twin = getattr(getattr(aten, name, None), _torch.overload_name(op), op)
    tags = {*op.tags, *(twin.tags if op.namespace == "aten" else ())}
    varies = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output} & tags
    return partial(pointwise_rule, op) if torch.Tag.pointwise in tags and not varies else None


RULE_FAMILIES.append(_family)


@handler_for(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty_strided)
def _new(op: _torch.Op, tensor: Any, size: Sequence[int], *rest: Any, **_: Any) -> Step:
    """The new tensor is split where it lines up with the old, as optimizer state should be."""
    meta, strided = tensor._meta, op is aten.new_empty_strided.default
    layout = meta.layout.lined_up(meta.shape, size)
    shape = layout.local_shape(size, meta.pg.mesh, meta.pg.rank())
    order = memory_order(tuple(size), tuple(rest[0])) if strided else None

    def step(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        if not layout:
            return op(args[0]._local, *args[1:], **kwargs)
        rest = (dense_strides(shape, order),) if strided else args[2:]
        return assemble(op(args[0]._local, shape, *rest, **kwargs), layout, meta.pg, order)

    return step
