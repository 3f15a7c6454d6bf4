"""The commonest shortcuts once more, as methods of the class, which skip `__torch_function__`.

Between two products a model's code runs on cold caches, where every frame and every tuple costs
microseconds. These methods decide nothing: they replay what `shortcuts` has learned, and hand any
call that they have not seen to it.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, is_grad_enabled, strided

from spectp import _torch
from spectp._torch import any_autocast, in_forward_ad, no_torch_function, under_functorch
from spectp._torch import raw_requires_grad as requires_grad
from spectp.tensor import shortcuts
from spectp.tensor.classes import ShardedTensor, wrap
from spectp.tensor.registry import new_memo, remember


def _slowly(function: Any, args: Any, kwargs: Any) -> Any:
    if is_grad_enabled() or not _torch.torch_function_enabled():
        return function(*args, **kwargs)
    return shortcuts.call(function, args, kwargs)


def _learned(function: Any, args: Any, kwargs: Any, kind: type) -> Any:
    shortcut = None if is_grad_enabled() else shortcuts.find(function, args, kwargs)
    return shortcut if type(shortcut) is kind else None


def _view_method(function: Any) -> Callable[..., Any]:
    known = new_memo()  # by Meta: the arguments seen, each with its view

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_grad_enabled():
            if type(self) is ShardedTensor and function is not Tensor.__getitem__:
                with no_torch_function():  # which has nothing to add to a view
                    if requires_grad(self):
                        return function(self, *args, **kwargs)
        elif not (kwargs or in_forward_ad()) and type(self) is ShardedTensor:
            for seen, view, meta in known.get(self._meta, ()):
                if _same(seen, args) and (self._made_without_gradients or not self.requires_grad):
                    if view is None:
                        return self
                    out = wrap(view(self._local), meta)
                    out._viewed, out._made_without_gradients = self, True
                    return out
            shortcut = _learned(function, (self, *args), kwargs, shortcuts.View)
            earlier = known.get(self._meta, ())
            if shortcut and shortcut.lone and len(earlier) < 8 and _is_unmistakable(function, args):
                remember(known, self._meta, (*earlier, (args, *shortcut.lone)))
        return _slowly(function, (self, *args), kwargs)

    return method


def _is_unmistakable(function: Any, args: tuple[Any, ...]) -> bool:
    """`x[1]`, `x[True]` and `x[tensor([1])]` have equal arguments, and different results."""
    if function is not Tensor.__getitem__:
        return True
    index = args[0] if type(args[0]) is tuple else args
    return all(one is None or one is ... or type(one) is slice for one in index)


def _same(seen: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
    try:
        return seen == args
    except (RuntimeError, ValueError):  # an array among the arguments
        return False


def _arithmetic_method(function: Any) -> Callable[..., Any]:
    known = new_memo()

    def method(self: Any, *others: Any) -> Any:
        key: Any
        other: Any = others[0] if others else None
        kind = type(other)
        if is_grad_enabled():
            if type(self) is kind is ShardedTensor:
                with no_torch_function():  # which is there for plain operands
                    if requires_grad(self) and requires_grad(other):
                        return function(self, other)
            return function(self, *others)
        if any_autocast() or in_forward_ad() or type(self) is not ShardedTensor:
            return _slowly(function, (self, *others), {})
        if kind is ShardedTensor:
            key, other = (self._meta, other._meta), other._local
        elif kind is Tensor and other.layout is strided and not under_functorch():
            key = (self._meta, other.shape, other.stride(), other.dtype)
        else:
            key = (self._meta, kind) if other is None or kind is float or kind is int else None
        shortcut = known.get(key)
        if shortcut is None:
            shortcut = key and _learned(function, (self, *others), {}, shortcuts.SameCall)
            if shortcut:
                remember(known, key, shortcut)
            return _slowly(function, (self, *others), {})
        return shortcut.finish(function(self._local, other) if others else function(self._local))

    return method


for _names, _make in ((shortcuts.VIEWS, _view_method), (shortcuts.OPERATORS, _arithmetic_method)):
    for _name in _names:
        _method = _torch.hidden_from_compiler(_make(getattr(Tensor, _name)))
        _method.__name__, _method.__doc__ = _name, getattr(Tensor, _name).__doc__
        setattr(ShardedTensor, _name, _method)
