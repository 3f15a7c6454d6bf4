"""The function level, above autograd: a few composites, and the way in for plain tensors."""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F

from spectp import _torch
from spectp.spec.layout import Layout
from spectp.tensor import data_axis
from spectp.tensor.aliases import note_use_with_gradients
from spectp.tensor.arguments import Args, Kwargs, map_tensors, tensor_arguments, with_tensors
from spectp.tensor.boundaries import enter, from_shard, summed, to_shard
from spectp.tensor.classes import ShardedParameter, ShardedTensor
from spectp.tensor.redistribute import group_of, layout_of
from spectp.tensor.registry import FUNCTION_RULES, FUNCTIONS
from spectp.tensor.rules import Rule, Solution, solve

# These call other functions, or users' code, that must find __torch_function__ switched on.
_REENTERED = {torch.Tensor.backward, torch.autograd.grad, F.multi_head_attention_forward}
# These compute nothing from their plain arguments, or hand one back.
_PASSIVE = frozenset(
    "__get__ __set__ __delete__ __hash__ to type_as view_as reshape_as expand_as broadcast_tensors "
    "atleast_1d atleast_2d atleast_3d meshgrid register_hook register_post_accumulate_grad_hook "
    "requires_grad_ retain_grad is_floating_point is_complex numel stride is_contiguous "
    "element_size _has_compatible_shallow_copy_type".split()
)
_CASTS = {
    torch.Tensor.to,
    torch.Tensor.type_as,
    *(getattr(torch.Tensor, n).__get__ for n in ("T", "mT")),
}
_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()
) | {"__setitem__"}


@lru_cache(maxsize=4096)
def _first_operand(function: Any) -> int | None:
    """The position of the first argument that `function` only reads; None if it reads none."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in _PASSIVE:
        return None
    return int(name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")))


def call(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function in _REENTERED:
        results = _torch.without_override_check(function)(*args, **kwargs)
        return _torch.tree_map_only(ShardedTensor, summed, results)
    with _torch.no_torch_function():
        first = _first_operand(function)
        if data_axis.in_model() and (first == 0 or function in _CASTS):
            args, kwargs = map_tensors(_in_compute_dtype, args, kwargs)
        if first is None or _torch.under_functorch():
            return function(*args, **kwargs)
        if torch.is_grad_enabled():
            for tensor in tensor_arguments(args, kwargs):
                if type(tensor) is ShardedTensor and not _torch.raw_requires_grad(tensor):
                    note_use_with_gradients(tensor)
        result = NotImplemented
        if function in FUNCTIONS:
            result = FUNCTIONS[function](function, *args, **kwargs)
        if result is NotImplemented:
            result = run_whole(function, args, kwargs)
        return summed(result) if type(result) is ShardedTensor else result


def _in_compute_dtype(tensor: torch.Tensor) -> torch.Tensor:
    lowered = isinstance(tensor, ShardedParameter) and tensor.dtype != tensor._meta.dtype
    return data_axis.Cast.apply(tensor) if lowered else tensor


def run_whole(function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs `function` on the shards if it has a rule, and else leaves it to the ATen level."""
    tensors = tensor_arguments(args, kwargs)
    if function in FUNCTION_RULES and on_tensor_axes(tensors):
        rule = FUNCTION_RULES[function](*args, **kwargs)
        if rule is not None and [len(dims) for dims in rule.inputs] == [t.ndim for t in tensors]:
            return run_on_shards(function, rule, args, kwargs)
    if torch.is_grad_enabled() and len(tensors) > 1 and "out" not in kwargs:
        skipped = len(tensor_arguments(args[: _first_operand(function)], {}))
        plain = [not isinstance(t, ShardedTensor) and t.requires_grad for t in tensors[skipped:]]
        if any(plain) and any(layout_of(tensor).on_tensor_axes for tensor in tensors):
            pg = group_of(*tensors)
            pairs = zip(tensors[skipped:], plain, strict=True)
            tensors[skipped:] = [enter(t, pg) if is_plain else t for t, is_plain in pairs]
            args, kwargs = with_tensors(args, kwargs, tensors)
    return function(*args, **kwargs)


def on_tensor_axes(tensors: list[Any]) -> bool:
    """Are some of `tensors` split along the tensor axes of one mesh, and of no other mesh?"""
    meshes = {t._meta.pg.mesh for t in tensors if isinstance(t, ShardedTensor)}
    return len(meshes) == 1 and any(layout_of(tensor).on_tensor_axes for tensor in tensors)


def run_on_shards(function: Any, rule: Rule, args: Args, kwargs: Kwargs) -> Any:
    """Calls `function` on bare shards, so that its backward runs on them too."""
    tensors = tensor_arguments(args, kwargs)
    pg = group_of(*tensors)
    known = [data_axis.borrow(t) if data_axis.is_data_split(t) else t for t in tensors]
    solution = solve(rule, known, None, pg)
    shards = [
        to_shard(tensor, layout, pg, solution.axes - layout.axes)
        for tensor, layout in zip(tensors, solution.inputs, strict=True)
    ]
    if rule.addend is not None and not solution.adds:
        addend = shards[rule.addend]
        shards[rule.addend] = torch.where(addend.new_zeros((), dtype=torch.bool), addend, 0)
    if any(shard.numel() == 0 < t.numel() for shard, t in zip(shards, tensors, strict=True)):
        result = _idle(function, args, kwargs, solution, shards)
    else:
        args, kwargs = with_tensors(args, kwargs, shards)
        result = (rule.local or function)(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return from_shard(result, solution.outputs[0], pg, rule.order)
    outputs = zip(result, solution.outputs, strict=True)
    return tuple(summed(from_shard(out, layout, pg, rule.order)) for out, layout in outputs)


def _idle(
    function: Any, args: Args, kwargs: Kwargs, solution: Solution, shards: list[torch.Tensor]
) -> Any:
    """The result on a rank with no share of the work, where many kernels would fail.

    It depends on every input, because this rank must still join the collectives of backward.
    """
    pg = group_of(*tensor_arguments(args, kwargs))
    dtype = computing_dtype(next((s for s in shards if s.is_floating_point()), shards[0]))

    def placeholder(tensor: torch.Tensor) -> torch.Tensor:
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=kind, device="meta")

    args, kwargs = map_tensors(placeholder, args, kwargs)
    shapes = (solution.rule.local or function)(*args, **kwargs)
    zero = sum(shard.flatten()[:0].sum() for shard in shards if shard.requires_grad)

    def zeros(like: torch.Tensor, layout: Layout) -> torch.Tensor:
        shape = layout.local_shape(like.shape, pg.mesh, pg.rank())
        return (shards[0].new_zeros(shape, dtype=like.dtype) + zero).to(like.dtype)

    if isinstance(shapes, torch.Tensor):
        return zeros(shapes, solution.outputs[0])
    return tuple(map(zeros, shapes, solution.outputs))


def computing_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The dtype in which a product would use `tensor`, given autocast."""
    device = tensor.device.type
    lowered = tensor.is_floating_point() and tensor.dtype != torch.float64
    if lowered and torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype
