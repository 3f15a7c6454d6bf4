"""The ATen level: finds the step for each op that meets a sharded tensor, and remembers it.

In order: a handler, the op's decomposition, a rule; or else gathering, which is always right.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from spectp import _torch
from spectp.errors import ShardError
from spectp.tensor import data_axis
from spectp.tensor.aliases import note_write
from spectp.tensor.arguments import Args, Kwargs, with_tensors, written_tensors
from spectp.tensor.classes import LazyView, ShardedTensor
from spectp.tensor.fallback import gathering_for, run_gathered
from spectp.tensor.lazy_view import defer
from spectp.tensor.redistribute import group_of, layout_of, settled
from spectp.tensor.registry import Step, find_rule, find_step, new_memo, remember
from spectp.tensor.rules import solve
from spectp.tensor.steps import RuleStep, last_gather

aten = torch.ops.aten
_steps: dict[Any, Step] = new_memo()
_VIEW_ALIASES = {aten._unsafe_view.default: aten.view.default}
_SHAPE_ONLY = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")


def signature(values: Iterable[Any], tensors: list[Any]) -> tuple[Any, ...]:
    """All that a step may depend on. Collects the tensors on the way."""
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int or value is None:
            key.append(value)
        elif isinstance(value, ShardedTensor):
            tensors.append(value)
            key.append(value._meta if kind is not LazyView else kind)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride() if not value.is_sparse else None, value.dtype))
        elif kind is list or kind is tuple:
            key.append(signature(value, tensors))
        else:
            key.append(kind if kind is float or kind is complex else value)
    return tuple(key)


class _Watch(threading.local):
    seen: list[Any] | None = None


_watch = _Watch()


@contextmanager
def watching() -> Iterator[list[Any]]:
    """Yields a list of (step, tensors, result), one for each op that this thread dispatches."""
    outer, _watch.seen = _watch.seen, []
    try:
        yield _watch.seen
    finally:
        _watch.seen = outer


def run(op: _torch.Op, args: Args, kwargs: Kwargs) -> Any:
    tensors: list[Any] = []
    key = (op, signature(args, tensors), (kwargs and signature(kwargs.items(), tensors)) or None)
    step = _steps.get(key)
    if step is None:
        with _torch.no_torch_function():
            step = _prepare(op, args, kwargs, tensors)
        if _torch.written_arguments(op):
            step = Writing(step)
        remember(_steps, key, step)
    if op.is_view and torch.is_inference_mode_enabled() and not _is_inference(tensors[0]):
        # The view of a normal tensor is normal, or the two could not share a version counter.
        with torch.inference_mode(False), torch.no_grad():
            result = step(op, args, kwargs, tensors)
    else:
        result = step(op, args, kwargs, tensors)
    if _watch.seen is not None:
        _watch.seen.append((step, tensors, result))
    return result


def _is_inference(tensor: torch.Tensor) -> bool:
    with _torch.no_torch_function():
        return tensor.is_inference()


def announce_write(tensor: ShardedTensor) -> None:
    """Tells whatever remembers `tensor` that it is about to change."""
    last_gather.note_write(tensor)
    note_write(tensor)


class Writing:
    """A step that writes."""

    def __init__(self, step: Step) -> None:
        self.step = step

    def __call__(self, op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        for tensor in written_tensors(op, args, kwargs):
            if isinstance(tensor, ShardedTensor):
                announce_write(tensor)
        return self.step(op, args, kwargs, tensors)


def _prepare(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Step:
    if "c10d" in op.namespace:
        raise ShardError(
            "torch.distributed's collectives do not take sharded tensors: pass them "
            "spectp.local_tensor(t) or spectp.full_tensor(t)"
        )
    if _torch.is_composite(op):
        return _decompose
    if torch.Tag.inplace_view in op.tags:
        return _change_view
    if any(type(tensor) is LazyView for tensor in tensors):
        return _run_on_lazy_views
    if len({t._meta.pg.mesh for t in tensors if isinstance(t, ShardedTensor)}) > 1:
        return run_gathered
    if any(tensor.is_sparse for tensor in tensors):
        return run_gathered
    if any(map(data_axis.is_data_split, tensors)):
        return partial(_run_on_data_axis, [])
    return _choose(op, args, kwargs, tensors)


def _choose(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Step:
    step = find_step(op, args, kwargs)
    if step is not None:
        return step
    if op.is_view or op in _VIEW_ALIASES:
        return _defer
    rule, written = find_rule(op, args, kwargs), written_tensors(op, args, kwargs)
    if rule is None or len(rule.inputs) != len(tensors) or len(written) > 1:
        return run_gathered
    if any(len(dims) != tensor.ndim for dims, tensor in zip(rule.inputs, tensors, strict=True)):
        return run_gathered
    target = next(i for i, t in enumerate(tensors) if t is written[0]) if written else None
    pg = group_of(*tensors)
    solution = solve(rule, tensors, target, pg)
    if target is not None and (solution.inputs[target] != layout_of(written[0]) or solution.summed):
        return run_gathered
    casts = op is aten._to_copy.default  # autocast's copy of a weight is still that weight
    return RuleStep(solution, tensors, pg, target, tensors[0]._meta.compute if casts else None)


def _defer(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    if op is aten.as_strided.default:
        with _torch.no_torch_function():
            base = _torch.view_base(args[0])
            if base.numel() != args[0].numel() or not _torch.is_dense(args[0]._meta.placeholder()):
                raise ShardError(
                    "as_strided needs a sharded tensor's whole memory: clone() it first"
                )
    return defer(_VIEW_ALIASES.get(op, op), args, kwargs)


def _decompose(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    with _torch.no_torch_function():
        return _torch.decompose(op, *args, **kwargs)


def _change_view(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    """`t_`, `unsqueeze_` and their like: the tensor becomes the view."""
    tensor, name = args[0], _torch.op_name(op).removesuffix("_")
    twin = getattr(aten, name, None)
    is_view = any(overload.is_view for overload in _torch.overloads(twin))
    if twin is None or not is_view or not isinstance(tensor, ShardedTensor):
        raise ShardError(
            f"{op} cannot repoint or resize a sharded tensor; use copy_ or a new tensor"
        )
    with _torch.no_torch_function():
        view = twin(*args, **kwargs)
        _torch.restride_wrapper(tensor, view._meta.shape, view._meta.strides)
    for name in ("_local", "_declared"):
        vars(tensor).pop(name, None)
    vars(tensor).update(vars(view))
    if type(view) is LazyView:
        tensor.__class__ = LazyView
    return tensor


def _run_on_lazy_views(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
    if op.is_view or op in _VIEW_ALIASES:
        return _defer(op, args, kwargs, tensors)
    if any(type(tensor) is LazyView for tensor in written_tensors(op, args, kwargs)):
        return run_gathered(op, args, kwargs, tensors)
    with _torch.no_torch_function():
        name = _torch.op_name(op)
        if name in _SHAPE_ONLY or name.startswith("new_"):
            meta = tensors[0]._meta
            values = [torch.empty_like(meta.placeholder(), device=meta.device)]
        else:
            values = [_read(op, tensor) for tensor in tensors]
        args, kwargs = with_tensors(args, kwargs, values)
        return op(*args, **kwargs)


def _read(op: _torch.Op, tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, LazyView) or isinstance(tensor._source, data_axis.Borrowed):
        return settled(tensor)
    with gathering_for(op):
        return settled(tensor)


def _run_on_data_axis(
    on_shards: list[Step], op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]
) -> Any:
    if data_axis.must_borrow(op, tensors, written_tensors(op, args, kwargs)):
        tensors = [data_axis.borrow(t) if data_axis.is_data_split(t) else t for t in tensors]
        return _run_on_lazy_views(op, *with_tensors(args, kwargs, tensors), tensors)
    if not on_shards:
        with _torch.no_torch_function():
            on_shards.append(_choose(op, args, kwargs, tensors))
    return on_shards[0](op, args, kwargs, tensors)
