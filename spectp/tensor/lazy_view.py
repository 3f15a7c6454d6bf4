"""Views that no layout can express, such as one row of a tensor split by rows.

A gathered copy would lose writes: `w.data[5].zero_()` must reach `w`. So the view is kept as its
source and the chain of view ops, and is computed whenever it is read.
"""

from typing import Any, NamedTuple

import torch

from spectp import _torch
from spectp.spec.layout import WHOLE, Layout
from spectp.tensor.arguments import Args, Kwargs, OpLike
from spectp.tensor.meta import Meta
from spectp.tensor.redistribute import gathered, resolve_lazy, shard_of
from spectp.tensor.wrapper import CLASSES, Sharded, stored, wrap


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

    def __init__(self, tensor: Sharded) -> None:
        # A new wrapper is kept, because `tensor` itself may be reshaped in place.
        self.tensor = wrap(tensor._local, tensor._meta)

    def pin(self) -> "Source":
        """Takes a reference to the shard that torch counts, which keeps the tensor's layout."""
        self._reference = self.tensor._local.detach()
        return self

    @property
    def root(self) -> Sharded:
        """What a compiled graph gets as its input."""
        return self.tensor

    def read(self) -> torch.Tensor:
        return gathered(self.tensor)

    def write(self, value: torch.Tensor) -> None:
        meta = self.tensor._meta
        with _torch.tracking_versions():
            self.tensor._local.copy_(shard_of(value, meta.layout, meta.pg))

    def view(self, chain: tuple[Link, ...]) -> torch.Tensor:
        with _torch.no_torch_function():
            return resolve_lazy(follow(self.read(), chain))


def lazy(source: Source, chain: tuple[Link, ...], meta: Meta) -> Any:
    view = wrap(None, meta.replace(is_lazy=True), CLASSES["LazyView"])
    view._source, view._chain = source, chain
    return _torch.set_conj_and_neg(view, (link.op for link in chain))


def source_and_chain(tensor: Any) -> tuple[Source, tuple[Link, ...]]:
    return (tensor._source, tensor._chain) if tensor._meta.is_lazy else (Source(tensor).pin(), ())


def placeholders(op: OpLike, base: Sharded, rest: Args, kwargs: Kwargs) -> tuple[torch.Tensor, Any]:
    """A meta tensor like `base`, and what the view op `op` makes of it. Bad arguments raise."""
    with _torch.shapes_only(stored(base), (*base.shape, *base._meta.strides, rest, kwargs)):
        whole = base._meta.placeholder()
        return whole, op(whole, *rest, **kwargs)


def described(like: torch.Tensor, base: Meta, **changes: Any) -> Meta:
    """The Meta of a view of `base` that has the shape, strides and dtype of `like`."""
    return base.replace(shape=like.shape, strides=like.stride(), dtype=like.dtype, **changes)


def _layout_of_view(op: _torch.Op, base: Sharded, rest: Args) -> Layout:
    """The transpose of a weight that ZeRO has yet to gather shows rules its tensor split."""
    if op is not torch.ops.aten.transpose.int or not base._meta.is_lazy:
        return WHOLE
    first, second = (dim % max(base.ndim, 1) for dim in rest)
    swapped, splits = {first: second, second: first}, base._meta.layout.splits
    return Layout.of(split._replace(dim=swapped.get(split.dim, split.dim)) for split in splits)


def defer(op: _torch.Op, base: Sharded, *rest: Any, **kwargs: Any) -> Any:
    """The result of the view op `op`, as lazy views."""
    return defer_from(*source_and_chain(base), op, base, rest, kwargs)


def defer_from(
    source: Source,
    chain: tuple[Link, ...],
    op: _torch.Op,
    base: Sharded,
    rest: Args,
    kwargs: Kwargs,
) -> Any:
    _, shapes = placeholders(op, base, rest, kwargs)

    def view(like: torch.Tensor, index: int | None) -> torch.Tensor:
        meta = described(like, base._meta, layout=_layout_of_view(op, base, rest))
        return lazy(source, (*chain, Link(op, rest, kwargs, index)), meta)

    if isinstance(shapes, torch.Tensor):
        return view(shapes, None)
    return [view(like, index) for index, like in enumerate(shapes)]
