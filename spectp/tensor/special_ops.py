"""The ATen ops that no rule can describe: those on lazy views, and views that are not ordinary."""

from contextlib import nullcontext
from typing import Any

import torch

from spectp import _torch
from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.tensor import backends, mixed_precision, unshard
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    OpLike,
    map_tensors,
    quietly_written,
    tensor_arguments,
    tensors_in,
    with_tensors,
    written_tensors,
)
from spectp.tensor.boundaries import full_tensor, hook_leaf, unhook_leaf
from spectp.tensor.fallback import gathering_for, run_gathered
from spectp.tensor.lazy_view import defer
from spectp.tensor.redistribute import resolve_lazy
from spectp.tensor.rules import entry_for
from spectp.tensor.wrapper import CLASSES, Sharded, is_lazy, layout_of

aten = torch.ops.aten
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


def is_view(op: _torch.Op) -> bool:
    return op.is_view or op is aten._unsafe_view.default


def defer_view(op: _torch.Op, tensor: Sharded, /, *args: Any, **kwargs: Any) -> Any:
    if op is aten.as_strided.default:
        is_part = _torch.view_base(tensor).numel() != tensor.numel()
        if is_part or not _torch.is_dense(tensor._meta.placeholder()):
            raise ShardError("as_strided needs a sharded tensor's whole memory: clone() it first")
    return defer(op if op.is_view else aten.view.default, tensor, *args, **kwargs)


def change_view(op: _torch.Op, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """`t_`, `unsqueeze_` and their like: the tensor becomes the view."""
    if _torch.op_name(op).startswith("resize") and not kwargs:
        shape = torch.Size(getattr(args[0], "shape", args[0]))
        if not isinstance(tensor, Sharded) or shape == tensor.shape:
            return tensor if shape == tensor.shape else tensor.resize_(shape)
    variant: Any = getattr(aten, _torch.op_name(op).removesuffix("_"), None)
    if not isinstance(tensor, Sharded) or not any(one.is_view for one in _torch.overloads(variant)):
        raise ShardError(
            f"{op} cannot repoint or resize a sharded tensor; use copy_ or a new tensor"
        )
    view = variant(tensor, *args, **kwargs)
    _torch.restride_wrapper(tensor, view._meta.shape, view._meta.strides)
    vars(tensor).pop("_declared", None)
    vars(tensor).update(vars(view))
    if is_lazy(view):
        tensor.__class__ = CLASSES["LazyView"]
    if unhook_leaf(tensor):
        hook_leaf(tensor, tensor._meta.pg)
    return tensor


def run_on_lazy_views(op: _torch.Op, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that has a lazy view among its arguments, after computing that view."""
    if is_view(op):
        return defer_view(op, *args, **kwargs)
    if any(map(is_lazy, written_tensors(op, args, kwargs))):
        return run_gathered(op, *args, **kwargs)
    name = _torch.op_name(op)
    if name == "_to_copy" and (cast := mixed_precision.lazily_cast(args[0], kwargs)) is not None:
        return cast
    if name in _SHAPE_ONLY or name.startswith("new_"):
        meta = args[0]._meta
        values = [torch.empty_like(meta.placeholder(), device=meta.device)]
    else:
        tensors = tensor_arguments(args, kwargs)
        is_usual = all(isinstance(t._source, unshard.Unsharded) for t in tensors if is_lazy(t))
        with nullcontext() if is_usual else gathering_for(op, filter(is_lazy, tensors)):
            values = list(map(resolve_lazy, tensors))
    args, kwargs = with_tensors(args, kwargs, values)
    is_plain = all(type(t) is torch.Tensor and t.layout is torch.strided for t in values)
    with _torch.respecting_conj_and_neg():
        return (backends.kernel_for(op, (), None) if is_plain else op)(*args, **kwargs)


def call_with_out(function: OpLike, args: Args, kwargs: Kwargs) -> Any:
    """Runs a function that has an `out=` argument, above autograd.

    On wrappers, many of torch's functions lose what they write to `out`, or ask what it aliases. So
    one that has no rule, and would gather anyway, gets whole tensors.
    """
    name = function.__name__.partition(".")[0]
    forms = _torch.overloads(getattr(aten, name, None))
    with _torch.no_torch_function():
        if any("out" in _torch.argument_names(op) and entry_for(op) for op in forms):
            return function(*args, **kwargs)
        tensors = {id(tensor): tensor for tensor in tensor_arguments(args, kwargs)}
        with gathering_for(name, tensors.values()):
            wholes = {key: full_tensor(tensor) for key, tensor in tensors.items()}
        whole_args, whole_kwargs = map_tensors(lambda tensor: wholes[id(tensor)], args, kwargs)
        result = function(*whole_args, **whole_kwargs)
        outs = {
            id(wholes[id(out)]): out
            for out in tensors_in([kwargs["out"], quietly_written(name, args)])
        }
        for out in (out for out in outs.values() if isinstance(out, Sharded)):
            if wholes[id(out)].shape != out.shape:
                raise ShardError("out= would resize a sharded tensor; give one of the right shape")
            out.copy_(wholes[id(out)])
    return _torch.tree_map_only(torch.Tensor, lambda one: outs.get(id(one), one), result)


def note_slices(source: torch.Tensor, results: Any) -> None:
    """Records `source`'s layout on its slices' autograd nodes, for their gradients to return to."""
    layout = layout_of(source)
    for result in tensors_in([results]):
        node = None if layout_of(result) is layout else result.grad_fn
        while node and node is not source.grad_fn and node.next_functions:
            node.metadata[__name__] = layout
            node = node.next_functions[0][0]


def sliced_layout() -> Layout | None:
    """In a slice's backward: what `note_slices` has left there."""
    node = _torch.running_node()
    return node and node.metadata.get(__name__)
