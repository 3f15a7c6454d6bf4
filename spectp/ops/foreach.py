"""Ops on lists of tensors: foreach, the fused optimizers and GradScaler's check."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from spectp import _torch
from spectp.comm.collectives import all_reduce_over, stack_over
from spectp.ops.reductions import local_norm, norm_of_norms
from spectp.spec.layout import Layout
from spectp.tensor.arguments import tensor_arguments, written_tensors
from spectp.tensor.boundaries import local_tensor, reduce_partial
from spectp.tensor.fallback import run_gathered
from spectp.tensor.meta import dense_strides, in_order
from spectp.tensor.redistribute import gathered, shard_of
from spectp.tensor.rules import FAMILIES, rule_for
from spectp.tensor.wrapper import Sharded, assemble, group_of, layout_of, order_of, stored

aten = torch.ops.aten
_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
_NOT_POINTWISE = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")


def _is_tensor_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], torch.Tensor)


def _is_empty(shard: torch.Tensor) -> bool:
    return _torch.statically_known_true(shard.numel() == 0)


def _one_by_one(op: _torch.Op, /, *args: Any, **kwargs: Any) -> Any:
    """For lists whose tensors broadcast or are laid out apart: the ordinary op on each row."""
    single = getattr(aten, _torch.op_name(op).removeprefix("_foreach_"), None)
    if single is None or (len(args) > 3 and isinstance(args[3], torch.Tensor)):
        return run_gathered(op, *args, **kwargs)
    results = []
    for index in range(len(args[0])):
        row = [value[index] if isinstance(value, list) else value for value in args]
        scaled = {"value": row.pop()} if len(row) == 4 else {}  # addcmul and addcdiv
        results.append(single(*row, **kwargs, **scaled))
    return None if _torch.written_arguments(op) else results


def _on_shards(op: _torch.Op, *args: Any, **kwargs: Any) -> Any:
    """Runs the op on shards. Each tensor takes the layout of its counterpart in the first list."""
    lists = [value for value in args if _is_tensor_list(value)]
    leaders, fused = args[0], _torch.op_name(op).startswith("_fused")
    if not _is_tensor_list(leaders) or any(len(tensors) != len(leaders) for tensors in lists):
        return None
    if not any(map(layout_of, tensor_arguments(args, kwargs))):
        return None
    rows = [(leader, t) for tensors in lists for leader, t in zip(leaders, tensors, strict=True)]
    if any(layout_of(t).partial or (t.ndim and t.shape != leader.shape) for leader, t in rows):
        return None if fused else partial(_one_by_one, op)
    if not fused and any(t.ndim and layout_of(t) != layout_of(leader) for leader, t in rows):
        return partial(_one_by_one, op)
    pg = group_of(*tensor_arguments(args, kwargs))
    layouts, orders = [layout_of(t) for t in leaders], [order_of(t) for t in leaders]

    empty = {i: dense_strides(t.shape) for i, t in enumerate(map(stored, leaders)) if _is_empty(t)}

    def shards(value: Any, changed: list[Any]) -> Any:
        if not _is_tensor_list(value):
            return gathered(value) if isinstance(value, Sharded) else value
        locals_ = list(map(stored, value))
        for index, tensor in enumerate(value if fused else ()):
            place = layouts[index], orders[index]
            if tensor.ndim and (layout_of(tensor), order_of(tensor)) != place:
                locals_[index] = in_order(shard_of(tensor, layouts[index], pg), orders[index])
                changed.append((tensor, locals_[index], *place))
        # CUDA's kernels ask for equal strides even of empty shards, whose strides are arbitrary.
        for index in empty:
            if locals_[index].ndim:
                locals_[index] = locals_[index].as_strided(locals_[index].shape, empty[index])
        return locals_

    def run(*args: Any, **kwargs: Any) -> Any:
        changed: list[Any] = []
        results = op(*[shards(value, changed) for value in args], **kwargs)
        if results is not None:
            rows = zip(results, layouts, orders, strict=True)
            return [assemble(local, layout, pg, order) for local, layout, order in rows]
        written = {id(tensor): tensor for tensor in written_tensors(op, args, kwargs)}
        for tensor, local, layout, order in changed:
            if id(tensor) in written:
                tensor.copy_(assemble(local, layout, pg, order))
        # Cached gathers compare the shard's version, which foreach ops do not bump.
        torch.autograd.graph.increment_version(t._local for t in written.values() if layout_of(t))
        return None

    return run


def _family(op: _torch.Op) -> Callable[..., Any] | None:
    name = _torch.op_name(op)
    is_optimizer = name in ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
    is_foreach = name.startswith("_foreach_") and name not in _NOT_POINTWISE
    takes_out = "out" in _torch.argument_names(op)
    return _on_shards if (is_optimizer or is_foreach) and not takes_out else None


def _split_axes(tensors: Sequence[torch.Tensor]) -> list[str]:
    return sorted({axis for tensor in tensors for axis in layout_of(tensor).axes})


def _norms(tensors: list[Any], ord: Any = 2, dtype: Any = None) -> Any:
    """One collective an axis for the whole list."""
    pg, tensors = group_of(*tensors), [reduce_partial(tensor) for tensor in tensors]
    layouts: list[Layout] = [layout_of(tensor) for tensor in tensors]
    shards = [local_tensor(tensor) for tensor in tensors]
    norms = torch.stack([local_norm(t, ord, list(range(t.ndim)), False, dtype) for t in shards])
    for axis in _split_axes(tensors):
        is_split = torch.tensor([axis in layout.axes for layout in layouts], device="cpu")
        is_split = is_split.to(norms.device, non_blocking=True)
        norms = torch.where(is_split, norm_of_norms(stack_over(norms, pg, axis), ord), norms)
    pairs = zip(norms.unbind(), shards, strict=True)
    return [norm.to((dtype or shard.dtype).to_real(), copy=True) for norm, shard in pairs]


def _unscale(grads: list[Any], found: torch.Tensor, scale: torch.Tensor) -> None:
    """An overflow in any shard must skip the step on every rank."""
    _UNSCALE([local_tensor(grad) for grad in grads], found, scale)
    found.copy_(all_reduce_over(found, group_of(*grads), _split_axes(grads), "max"))


FAMILIES.append(_family)
rule_for(aten._foreach_norm.Scalar)(lambda *_, **__: _norms)
rule_for(_UNSCALE)(lambda *_: _unscale)
