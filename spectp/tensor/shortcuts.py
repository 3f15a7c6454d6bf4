"""Without gradients, a call that was seen before goes straight to the shards.

The first call of each signature takes the ordinary path, and is watched. If that path only applied
views, or ran the op on the shards as they were, later calls do just that and skip both trips
through the dispatcher. Only the functions listed here qualify: for others, the same call on the
shards could mean something else. Nothing qualifies under autocast, torch.func, forward-mode AD or
a dispatch mode. Of the ops that write in place, only the arithmetic of optimizers does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled, strided

from spectp import _torch
from spectp._torch import any_autocast, dispatch_mode_count, in_forward_ad, under_functorch
from spectp.spec.mesh import DP
from spectp.tensor import dispatch, functions
from spectp.tensor.arguments import Args, Kwargs, tensor_arguments
from spectp.tensor.classes import LazyView, ShardedParameter, ShardedTensor, wrap
from spectp.tensor.meta import Meta
from spectp.tensor.redistribute import assemble, layout_of
from spectp.tensor.registry import new_memo, remember
from spectp.tensor.steps import RuleStep, ViewStep

# Takes a call's arguments, with shards in place of sharded tensors, and the originals.
Shortcut = Callable[[list[Any], Kwargs, Args], Any]
Learner = Callable[[Any, Args, Kwargs, Any, list[Any]], Shortcut | None]

VIEWS = (
    "view reshape transpose permute unsqueeze squeeze flatten unflatten expand t chunk split "
    "unbind narrow contiguous to float __getitem__"
).split()
OPERATORS = "__add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __neg__".split()
_POINTWISE = "add sub mul div neg pow tanh sigmoid relu sqrt rsqrt exp".split()
_WRITES = "add_ sub_ mul_ div_ lerp_ addcmul_ addcdiv_".split()

LEARNERS: dict[Any, Learner] = {}
# These tell from the arguments alone, and so serve with gradients too: activation checkpointing
# needs a call to build the same graph the first time as the second.
PLANNERS: dict[Any, Callable[..., Shortcut | None]] = {}
_known: dict[Any, Shortcut | None] = new_memo()
_UNSEEN: Any = object()


def _unwrap(values: Any, key: list[Any]) -> list[Any]:
    """The values with shards for sharded tensors. Appends their signature to `key`."""
    shards = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor or kind is ShardedParameter:
            key.append(value._meta)
            value = value._local
        elif value is None or kind is int:
            key.append(value)
        elif kind is LazyView:
            key.append(kind)
        elif isinstance(value, Tensor):
            key += kind, value.shape, value.layout is strided and value.stride(), value.dtype
        elif kind is tuple or kind is list:
            key += kind, len(value)
            value = kind(_unwrap(value, key))
        elif kind is slice:
            key.append(kind)
            _unwrap((value.start, value.stop, value.step), key)
        else:  # of a float, only zero is special: as a dropout probability
            key += kind, value == 0 if kind is float else value
        shards.append(value)
    return shards


def find(function: Any, args: Args, kwargs: Kwargs) -> Shortcut | None:
    key = [function]
    _unwrap((*args, *kwargs, *kwargs.values()), key)
    try:
        return _known.get(tuple(key))
    except TypeError:
        return None


@_torch.hidden_from_compiler
def call(function: Any, args: Args, kwargs: Kwargs | None) -> Any:
    kwargs = kwargs or {}
    if (
        (function not in PLANNERS and (is_grad_enabled() or function not in LEARNERS))
        or any_autocast()
        or under_functorch()
        or in_forward_ad()
        or dispatch_mode_count()
    ):
        return functions.call(function, args, kwargs)
    key = [function]
    shards, named = _unwrap(args, key), kwargs
    if kwargs:
        _unwrap(kwargs, key)
        named = dict(zip(kwargs, _unwrap(kwargs.values(), key)))  # noqa: B905
    try:
        shortcut = _known.get(tuple(key), _UNSEEN)
    except TypeError:  # an argument that cannot be hashed
        shortcut = None
    if shortcut is _UNSEEN:
        if function in LEARNERS:
            return _learn(tuple(key), function, args, kwargs)
        with _torch.no_torch_function():
            qualifies = not kwargs and all(_is_simple(one) for one in args if one is not None)
            shortcut = PLANNERS[function](*args) if qualifies else None
        remember(_known, tuple(key), shortcut)
    if shortcut is None:
        return functions.call(function, args, kwargs)
    return shortcut(shards, named, args)


def _learn(key: tuple[Any, ...], function: Any, args: Args, kwargs: Kwargs) -> Any:
    with dispatch.watching() as seen:
        result = functions.call(function, args, kwargs)
    results = result if isinstance(result, tuple) else (result,)
    with _torch.no_torch_function():
        qualifies = all(map(_is_simple, (*tensor_arguments(args, kwargs), *results)))
        learned = LEARNERS[function](function, args, kwargs, result, seen) if qualifies else None
    remember(_known, key, learned)
    return result


def _is_simple(tensor: Any) -> bool:
    if not isinstance(tensor, ShardedTensor):
        return isinstance(tensor, Tensor) and not _torch.has_own_dispatch(tensor)
    return (
        type(tensor) is not LazyView
        and not layout_of(tensor).partial
        and not layout_of(tensor).on(DP)
    )


class View:
    """Applies `path` to the shard, then each of `last` to that; with none, returns the tensor."""

    def __init__(
        self, function: Any, path: Sequence[Any], last: Sequence[tuple[Any, Meta]], single: bool
    ) -> None:
        self._function, self._path, self._last, self._single = function, path, last, single
        # The one view and its Meta, if that is all there is.
        self.lone = None if path or not single else last[0] if last else (None, None)

    def __call__(self, shards: list[Any], named: Kwargs, args: Args) -> Any:
        base, local = args[0], shards[0]
        if not self._last:
            return base
        if not base._made_without_gradients and base.requires_grad:  # then so does the view
            with _torch.no_torch_function():
                return self._function(*args, **named)
        for view in self._path:
            local = view(local)
        results = []
        for view, meta in self._last:
            results.append(tensor := wrap(view(local), meta))
            tensor._viewed, tensor._made_without_gradients = base, True
        return results[0] if self._single else tuple(results)


class SameCall:
    """Calls `function` on the shards, for a result like `result`."""

    def __init__(self, function: Any, result: ShardedTensor) -> None:
        self._function, self._meta, self._strides = function, result._meta, result._local.stride()

    def __call__(self, shards: list[Any], named: Kwargs, args: Args) -> Any:
        return self.finish(self._function(*shards, **named))

    def finish(self, local: Tensor) -> Any:
        meta = self._meta
        if local.dtype is not meta.dtype or local.stride() != self._strides:
            return assemble(local, meta.layout, meta.pg, meta.order, meta.compute)
        result = wrap(local, meta)
        result._made_without_gradients = True
        return result


def _learn_view(
    function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]
) -> Shortcut | None:
    if len(tensor_arguments(args, kwargs)) != 1 or not isinstance(args[0], ShardedTensor):
        return None
    if result is args[0]:
        return View(function, (), (), single=True)
    current, views = args[0], []
    for step, tensors, made in seen:
        if not isinstance(step, ViewStep) or tensors[0] is not current:
            is_cast = function in (Tensor.to, Tensor.float, Tensor.contiguous)
            return _learn_pointwise(function, args, kwargs, result, seen) if is_cast else None
        views.append(step.views)
        current = made
    if not views:
        return None
    return View(
        function, [view for ((view, _),) in views[:-1]], views[-1], isinstance(result, Tensor)
    )


def _learn_pointwise(
    function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]
) -> Shortcut | None:
    if len(seen) != 1 or type(result) is not ShardedTensor:
        return None
    step = seen[0][0]
    if not isinstance(step, RuleStep) or step.written is not None or step.solution.summed:
        return None
    is_same = all(move is None for move in step.moves) and step.large_op is None
    return SameCall(function, result) if is_same else None


def _learn_write(
    function: Any, args: Args, kwargs: Kwargs, result: Any, seen: list[Any]
) -> Shortcut | None:
    step = seen[0][0] if len(seen) == 1 else None
    step = step.step if isinstance(step, dispatch.Writing) else None
    if not isinstance(step, RuleStep) or step.written != 0 or not layout_of(args[0]):
        return None
    if any(move is not None for move in step.moves):
        return None

    def write(shards: list[Any], named: Kwargs, args: Args) -> Any:
        dispatch.announce_write(tensor := args[0])
        function(*shards, **named)
        torch.autograd.graph.increment_version(tensor)
        return tensor

    return write


LEARNERS |= {getattr(Tensor, name): _learn_write for name in _WRITES}
LEARNERS |= {getattr(Tensor, name): _learn_view for name in VIEWS}
LEARNERS |= {getattr(Tensor, name): _learn_pointwise for name in OPERATORS + _POINTWISE}
LEARNERS |= {getattr(torch, name): _learn_pointwise for name in _POINTWISE}
LEARNERS |= dict.fromkeys((torch.cat, F.silu, F.gelu, F.relu), _learn_pointwise)
