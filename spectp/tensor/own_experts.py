"""Lets a module's own code run on a rank that has only some of its experts.

Tokens have travelled to their experts by then, so the module needs no other rank's. It still counts
all experts and uses their global numbers. So each of its weights becomes an `OwnExperts`, which has
the whole shape and holds this rank's part of dim 0. A function of such tensors is one of two kinds:

* It picks experts, as `weight[expert]` and the grouped product do, and gives an ordinary tensor.
* It treats each expert by itself, as a transpose or the addition of an adapter does. It runs on the
  parts, and gives an `OwnExperts` again.

Autograd records the ops on the parts, so backward knows nothing of this file but `_OwnPart`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.call_stack import OpenCalls, current_call
from spectp.errors import ShardError
from spectp.spec.cut import Cut
from spectp.spec.layout import Layout
from spectp.spec.mesh import EP
from spectp.tensor import unshard
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    OpLike,
    function_name,
    map_tensors,
    tensor_arguments,
)
from spectp.tensor.bare_shards import from_shard, to_shard
from spectp.tensor.lazy_view import lazy
from spectp.tensor.meta import Meta, dense_strides
from spectp.tensor.wrapper import Sharded, assemble, layout_of


class _Computing(OpenCalls):
    """The calls of experts on rows that have travelled to this rank."""

    divisor = 1  # of the weights' gradients


computing = _Computing()
_DESCRIPTIONS = frozenset(
    "shape dtype device ndim layout is_cpu is_cuda is_meta is_sparse is_nested itemsize size dim "
    "numel stride element_size is_floating_point is_complex __len__ __hash__".split()
)


def compute(function: Callable[..., Any], *args: Any, divisor: int = 1) -> Any:
    """Calls `function`, in which weights that are split by experts stand for this rank's own."""
    call, computing.divisor = current_call(), divisor
    computing.enter(call)
    unshard.forward.enter(call)
    try:
        return function(*args)
    finally:
        computing.leave(call)
        unshard.forward.leave(call)


class OwnExperts(Tensor):
    """Dim 0 runs through `count` experts, of which `part` has those in `own`."""

    part: Tensor
    own: range
    count: int

    @classmethod
    def of(cls, part: Tensor, own: range, count: int, rows: int = 1) -> "OwnExperts":
        """Each expert has so many `rows` of dim 0."""
        shape = count * rows, *part.shape[1:]
        tensor: OwnExperts = _torch.make_wrapper(cls, shape, dtype=part.dtype, device=part.device)
        tensor.part, tensor.own, tensor.count = part, own, count
        return tensor

    @classmethod
    def __torch_function__(
        cls, func: OpLike, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpLike, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        raise _unsupported(func)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OwnExperts(shape={list(self.shape)}, {self.own})"


def _unsupported(function: OpLike) -> ShardError:
    return ShardError(
        f"{function_name(function)} cannot run on the experts of one rank. Use an implementation "
        "of the experts that is written in torch's own ops, or leave ep_degree out"
    )


def own_range(shares: Cut, rank: int) -> range:
    """The experts of the rank at this place of the expert axis."""
    start = sum(shares.sizes[:rank])
    return range(start, start + shares.sizes[rank])


def meta_of_part(meta: Meta) -> Meta:
    """The Meta of this rank's experts as a tensor of their own, which may still be split."""
    pg, layout = meta.pg, meta.layout
    of_experts = Layout().keeping(EP, layout)
    shape = of_experts.local_shape(meta.shape, pg.mesh, pg.rank())
    splits = (
        split._replace(cut=of_experts.local_cut(split, pg.mesh, pg.rank()))
        for split in layout.unsharded.splits
    )
    strides = dense_strides(shape, meta.order)
    return meta.replace(shape=shape, strides=strides, layout=Layout.of(splits))


class _OwnSource(unshard.Unsharded):
    def read(self) -> Tensor:
        meta = meta_of_part(self.tensor._meta)
        return assemble(self.gathered_by_zero(), meta.layout, meta.pg, meta.order, meta.compute)

    def write(self, value: Tensor) -> None:
        raise ShardError("experts cannot write to their weights: leave ep_degree out")


class _OwnPart(torch.autograd.Function):
    """Forward: a lazy view of this rank's experts. Backward: their gradient, as a shard of all."""

    @staticmethod
    def forward(ctx: Any, weight: Sharded, dtype: torch.dtype) -> Tensor:
        ctx.whole, ctx.part = weight._meta, meta_of_part(weight._meta)
        ctx.divisor = computing.divisor
        return lazy(_OwnSource(weight, dtype), (), ctx.part.replace(dtype=dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        pg, layout = ctx.whole.pg, ctx.whole.layout.without_zero
        local = to_shard(grad, ctx.part.layout, pg)
        return from_shard(
            local / ctx.divisor if ctx.divisor > 1 else local, layout, pg, ctx.whole.order
        ), None


def _as_own(tensor: Any) -> Tensor:
    if (split := layout_of(tensor).on(EP)) is None:
        return tensor
    with _torch.no_torch_function():
        part = _OwnPart.apply(tensor, tensor.dtype)
    return OwnExperts.of(part, own_range(split.cut, tensor._meta.pg.coordinate(EP)), split.cut.size)


def _zeros(like: OwnExperts, *leading: int) -> Tensor:
    """Zeros in place of another rank's experts, whose results this rank does not use."""
    zero = torch.zeros((), dtype=like.dtype, device=like.device)
    return zero.expand((*leading, *like.shape[1:]))


def _pick(weights: OwnExperts, index: Any) -> Any:
    index, *rest = index if isinstance(index, tuple) else (index,)
    own = weights.own
    if isinstance(index, Tensor) and index.ndim:
        part = weights.part if own else _zeros(weights, 1)
        return part[((index - own.start).clamp(0, len(part) - 1), *rest)]
    expert = range(weights.count)[int(index)]
    return weights.part[(expert - own.start, *rest)] if expert in own else _zeros(weights)[(*rest,)]


def _grouped(
    function: OpLike, x: Tensor, weights: OwnExperts, offs: Tensor, **options: Any
) -> Tensor:
    if not weights.own:
        return x.new_zeros(len(x), weights.shape[-1])
    return function(x, weights.part, offs[weights.own.start : weights.own.stop], **options)


def _picks_experts(index: object) -> bool:
    first = index[0] if isinstance(index, tuple) else index
    return isinstance(first, int) or (isinstance(first, Tensor) and first.dtype != torch.bool)


def _reshaped(function: OpLike, tensor: OwnExperts, args: Args) -> OwnExperts:
    shape = torch.empty(tensor.shape, device="meta").reshape(*args).shape
    rows, rest = divmod(shape[0], tensor.count)
    if rest:
        raise _unsupported(function)
    part = tensor.part.reshape(len(tensor.own) * rows, *shape[1:])
    return OwnExperts.of(part, tensor.own, tensor.count, rows)


def _on_parts(function: OpLike, first: OwnExperts, args: Args, kwargs: Kwargs) -> Any:
    """Runs a function that treats each expert by itself on this rank's experts alone."""
    own, rows = first.own, len(first) // first.count

    def part_of(tensor: Tensor) -> Tensor:
        if isinstance(tensor, OwnExperts):
            return tensor.part
        is_by_expert = tensor.ndim == first.ndim and len(tensor) == len(first)
        return tensor[own.start * rows : own.stop * rows] if is_by_expert else tensor

    def whole(part: Tensor) -> Tensor:
        if part.shape[:1] != (len(own) * rows,):
            raise _unsupported(function)
        return OwnExperts.of(part, own, first.count, rows)

    args, kwargs = map_tensors(part_of, args, kwargs)
    return _torch.tree_map_only(Tensor, whole, function(*args, **kwargs))


def call(function: OpLike, args: Args, kwargs: Kwargs) -> Any:
    """Runs a torch function, some of whose arguments are split by experts."""
    if (name := function_name(function)) in _DESCRIPTIONS:
        with _torch.no_torch_function():
            return function(*args, **kwargs)
    args, kwargs = map_tensors(_as_own, args, kwargs)
    first = next(t for t in tensor_arguments(args, kwargs) if isinstance(t, OwnExperts))
    if "grouped_mm" in name and first is args[1]:
        return _grouped(function, *args, **kwargs)
    if first is args[0]:
        if name == "__getitem__" and _picks_experts(args[1]):
            return _pick(first, args[1])
        if name in ("select", "index_select") and args[1:2] == (0,):
            return _pick(first, args[2])
        if name == "unbind" and args[1:] in ((), (0,)) and not kwargs:
            return tuple(_pick(first, expert) for expert in range(first.count))
        if name in ("view", "reshape"):
            return _reshaped(function, first, args[1:])
    is_custom = any(op.namespace != "aten" for op in _torch.overloads(function))
    if is_custom or name in ("data_ptr", "untyped_storage", "__dlpack__"):
        raise _unsupported(function)
    return _on_parts(function, first, args, kwargs)
