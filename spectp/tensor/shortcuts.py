"""Without gradients, a call that was seen before goes straight to the shards.

The first call of each signature takes the ordinary path, and is watched. If that path only applied
views, or ran the op on the shards as they were, later calls do just that and skip both trips through
the dispatcher. Only the functions listed here qualify: for others, the same call on the shards could
mean something else. Nothing qualifies under autocast, torch.func or forward-mode AD, and no op that
writes in place does.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.spec.mesh import DP
from spectp.tensor import dispatch, functions
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments, with_tensors
from spectp.tensor.classes import LazyView, ShardedParameter, ShardedTensor, wrap
from spectp.tensor.redistribute import assemble, layout_of
from spectp.tensor.registry import new_memo, remember
from spectp.tensor.steps import RuleStep, ViewStep

Shortcut = Callable[[Args, Kwargs], Any]
Learner = Callable[[Any, Args, Kwargs, Any, list[Any]], Shortcut | None]

_VIEWS = "view reshape transpose permute unsqueeze squeeze flatten unflatten expand t chunk split "
_VIEWS += "unbind narrow contiguous to float __getitem__"
_OPERATORS = "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__ __pow__"
_POINTWISE = "add sub mul div neg pow tanh sigmoid relu rsqrt exp"

LEARNERS: dict[Any, Learner] = {}
_known: dict[Any, Shortcut | None] = new_memo()
_UNSEEN: Any = object()


def _key(values: Any) -> tuple[Any, ...]:
    key: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or kind is ShardedParameter:
            key.append(value._meta)
        elif kind is int or value is None:
            key.append(value)
        elif kind is tuple or kind is list:
            key.append((kind, _key(value)))
        elif kind is slice:
            key.append((slice, _key((value.start, value.stop, value.step))))
        elif kind is float:
            key.append((float, value == 0))  # a dropout probability of zero is another op
        elif kind is not LazyView and isinstance(value, Tensor):
            key.append((kind, value.shape, value.layout is torch.strided and value.stride(), value.dtype))
        else:
            key.append((kind, None if kind is LazyView else value))
    return tuple(key)


@_torch.hidden_from_compiler
def call(function: Any, args: Args, kwargs: Kwargs) -> Any:
    if function not in LEARNERS or _torch.needs_full_dispatch():
        return functions.call(function, args, kwargs)
    key = (function, _key(args), _key(kwargs.items()) if kwargs else None)
    try:
        shortcut = _known.get(key, _UNSEEN)
    except TypeError:  # an argument that cannot be hashed
        shortcut = None
    if shortcut is None:
        return functions.call(function, args, kwargs)
    if shortcut is not _UNSEEN:
        return shortcut(args, kwargs)
    with dispatch.watching() as seen:
        result = functions.call(function, args, kwargs)
    outputs = result if isinstance(result, tuple) else (result,)
    everything = (*tensor_arguments(args, kwargs), *outputs)
    with _torch.no_torch_function():
        simple = all(map(_is_simple, everything))
        remember(_known, key, LEARNERS[function](function, args, kwargs, result, seen) if simple else None)
    return result


def _is_simple(tensor: Any) -> bool:
    if not isinstance(tensor, ShardedTensor):
        return isinstance(tensor, Tensor) and not _torch.has_own_dispatch(tensor)
    return type(tensor) is not LazyView and not layout_of(tensor).partial and not layout_of(tensor).on(DP)


def _learn_view(function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]) -> Shortcut | None:
    if len(tensor_arguments(args, kwargs)) != 1 or not isinstance(args[0], ShardedTensor):
        return None
    if result is args[0]:
        return lambda args, kwargs: args[0]
    current, views = args[0], []
    for step, tensors, made in seen:
        if not isinstance(step, ViewStep) or tensors[0] is not current:
            return _learn_copy(function, args, kwargs, result, seen)
        views.append(step.views)
        current = made
    if not views:
        return None
    path, last = [view for ((view, _),) in views[:-1]], views[-1]
    single = isinstance(result, Tensor)

    def shortcut(args: Args, kwargs: Kwargs) -> Any:
        base = args[0]
        if base._viewed is None and base.requires_grad:  # so would the view
            with _torch.no_torch_function():
                return function(*args, **kwargs)
        local = base._local
        for view in path:
            local = view(local)
        results = []
        for view, meta in last:
            results.append(tensor := wrap(view(local), meta))
            tensor._viewed = base
        return results[0] if single else tuple(results)

    return shortcut


def _learn_copy(function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]) -> Shortcut | None:
    is_cast = function in (Tensor.to, Tensor.float, Tensor.contiguous)
    return _learn_pointwise(function, args, kwargs, result, seen) if is_cast else None


def _learn_pointwise(function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]) -> Shortcut | None:
    if len(seen) != 1 or type(result) is not ShardedTensor:
        return None
    step = seen[0][0]
    if not isinstance(step, RuleStep) or step.written is not None or step.solution.summed:
        return None
    return same_call(function, args, kwargs, result) if all(m is None for m in step.moves) else None


def same_call(function: Any, args: Args, kwargs: Kwargs, result: ShardedTensor) -> Shortcut:
    """The shortcut that calls `function` on the shards, for a result like `result`."""
    meta, strides = result._meta, result._local.stride()
    nested = any(isinstance(value, list | tuple) for value in args) or bool(tensor_arguments((), kwargs))

    def shortcut(args: Args, kwargs: Kwargs) -> Any:
        if nested:
            shards = [t._local if isinstance(t, ShardedTensor) else t for t in tensor_arguments(args, kwargs)]
            args, kwargs = with_tensors(args, kwargs, shards)
            local = function(*args, **kwargs)
        else:
            local = function(*[a._local if isinstance(a, ShardedTensor) else a for a in args], **kwargs)
        if local.stride() != strides or local.dtype is not meta.dtype:
            return assemble(local, meta.layout, meta.pg, meta.order, meta.compute)
        return wrap(local, meta)

    return shortcut


def _override(name: str) -> None:
    """As a method of the class, a call is spared even the trip through `__torch_function__`."""
    function = getattr(Tensor, name)

    @_torch.hidden_from_compiler
    def method(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() or not _torch.torch_function_enabled():
            return function(*args, **kwargs)
        return call(function, args, kwargs)

    method.__name__, method.__doc__ = name, function.__doc__
    setattr(ShardedTensor, name, method)


for _names, _learner in ((_VIEWS, _learn_view), (f"{_OPERATORS} {_POINTWISE}", _learn_pointwise)):
    for _name in _names.split():
        LEARNERS[getattr(Tensor, _name)] = _learner
        _override(_name)
LEARNERS |= {getattr(torch, name): _learn_pointwise for name in _POINTWISE.split()}
LEARNERS |= dict.fromkeys((torch.cat, F.silu, F.gelu, F.relu), _learn_pointwise)
