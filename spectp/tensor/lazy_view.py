"""Views that no layout can express, such as one row of a tensor split by rows.

A gathered copy would lose writes: `w.data[5].zero_()` must reach `w`. So the view is kept as its
source and the chain of view ops, and is computed whenever it is read.
"""

from typing import Any, NamedTuple

import torch

from spectp import _torch
from spectp.spec.layout import WHOLE, Layout
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.classes import LazyView, ShardedTensor, wrap
from spectp.tensor.meta import Meta, describe
from spectp.tensor.redistribute import gathered, shard_of


class Link(NamedTuple):
    op: _torch.Op
    args: Args
    kwargs: Kwargs
    output: int | None  # which one, if there are several


def follow(tensor: torch.Tensor, chain: tuple[Link, ...]) -> torch.Tensor:
    for op, args, kwargs, index in chain:
        result = op(tensor, *args, **kwargs)
        tensor = result if index is None else result[index]
    return tensor


class Source:
    """The sharded data behind some lazy views."""

    def __init__(self, tensor: ShardedTensor) -> None:
        self.tensor = wrap(tensor._local, tensor._meta)  # `tensor` itself may be reshaped in place

    def read(self) -> torch.Tensor:
        return gathered(self.tensor)

    def write(self, value: torch.Tensor) -> None:
        meta = self.tensor._meta
        with _torch.tracking_versions():
            self.tensor._local.copy_(shard_of(value, meta.layout, meta.pg))

    def view(self, chain: tuple[Link, ...]) -> torch.Tensor:
        with _torch.no_torch_function():
            value = follow(self.read(), chain)
        return value._source.view(value._chain) if isinstance(value, LazyView) else value


def lazy(
    source: Source, chain: tuple[Link, ...], like: torch.Tensor, meta: Meta, layout: Layout = WHOLE
) -> LazyView:
    """A view with the shape, strides and dtype of `like`, and the group and device of `meta`."""
    meta = describe(
        meta.pg, like.shape, like.stride(), like.dtype, meta.device, layout, meta.compute
    )
    view: LazyView = wrap(like, meta, LazyView)
    del view._local
    view._source, view._chain = source, chain
    return view


def defer(op: _torch.Op, args: Args, kwargs: Kwargs) -> Any:
    """The result of the view op `op`, as lazy views."""
    base, rest = args[0], args[1:]
    source, chain = (base._source, base._chain) if type(base) is LazyView else (Source(base), ())
    shapes = op(base._meta.placeholder(), *rest, **kwargs)

    def view(like: torch.Tensor, index: int | None) -> LazyView:
        return lazy(source, (*chain, Link(op, rest, kwargs, index)), like, base._meta)

    if isinstance(shapes, torch.Tensor):
        return view(shapes, None)
    return [view(like, index) for index, like in enumerate(shapes)]
