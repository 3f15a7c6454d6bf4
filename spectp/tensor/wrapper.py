"""A sharded tensor's state: a wrapper with the whole shape, around a shard and its Meta.

The public classes build on this one, and on the dispatcher, which in turn makes their instances.
So they stand above it, in `classes.py`, and are found here by name.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import torch

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.spec.layout import WHOLE, Layout
from spectp.spec.specs import ComputeSpec
from spectp.tensor.meta import Meta, Order, dense_strides, describe, in_order, memory_order

CLASSES: dict[str, Any] = {}


class ParamSource(Protocol):
    """Where the data-parallel engine has a sharded parameter's gathered copy."""

    def read(self, dtype: torch.dtype) -> torch.Tensor | None:
        """The tensor without its ZeRO split, or None if the caller must gather it itself."""


class Sharded(torch.Tensor):
    """The base of all split tensors. `_local` is this rank's shard, and `_meta` describes it."""

    _meta: Meta
    _local: torch.Tensor
    _viewed: "Sharded | None" = None  # see `link_view`
    # Of a slice on context ranks: the same slice without their cut. See `traded_view.py`.
    _uncut: Callable[[], torch.Tensor] | None = None
    # The engine sets these two on a parameter.
    _param_source: ParamSource | None = None
    _compute_dtype: torch.dtype | None = None

    # Answered here because each would otherwise be a trip through __torch_function__.
    shape = property(lambda self: self._meta.shape)
    dtype = property(lambda self: self._meta.dtype)
    device = property(lambda self: self._meta.device)
    ndim = property(lambda self: len(self._meta.shape))
    grad = _torch.own_property("grad")
    is_sparse = False

    def dim(self) -> int:
        return len(self._meta.shape)

    def size(self, dim: Any = None) -> Any:
        return self._meta.shape if dim is None else self._meta.shape[dim]


class Composite(torch.Tensor):
    """A tensor that is held as several others, which may be sharded: see `spectp.quantized`."""

    _parts: Callable[[], dict[str, torch.Tensor]]
    _whole: Callable[[], torch.Tensor]
    _own: Callable[[], torch.Tensor]


def wrap(local: Any, meta: Meta, cls: type | None = None) -> Any:
    cls = cls or CLASSES["ShardedTensor"]
    tensor = _torch.make_wrapper(
        cls, meta.shape, meta.strides, None, None, meta.dtype, torch.strided, meta.device
    )
    tensor._meta, tensor._local = meta, local
    return tensor


def link_view(tensor: torch.Tensor) -> None:
    """Gives a shortcut's view, which torch does not know of, the version counter of its base.

    This happens before the view is written to or saved, so that autograd still detects in-place
    changes.
    """
    if (base := vars(tensor).pop("_viewed", None)) is not None:
        _torch.share_version(tensor, base)


def layout_of(tensor: torch.Tensor) -> Layout:
    return tensor._meta.layout if isinstance(tensor, Sharded) else WHOLE


def group_of(*tensors: object) -> ProcessGroup:
    return next(t._meta.pg for t in tensors if isinstance(t, Sharded))


def order_of(tensor: torch.Tensor) -> Order:
    if isinstance(tensor, Sharded):
        return tensor._meta.order
    return memory_order(tensor.shape, tensor.stride())


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, Sharded) and tensor._meta.is_lazy


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's data: for a lazy view, that of its source."""
    if not isinstance(tensor, Sharded):
        return tensor
    return (tensor._source.tensor if tensor._meta.is_lazy else tensor)._local  # type: ignore[attr-defined]


def meta_for(
    local: torch.Tensor,
    layout: Layout,
    pg: ProcessGroup,
    order: Order | None = None,
    compute: ComputeSpec | None = None,
) -> Meta:
    traced = _torch.is_traced(local)
    make = _meta_for.__wrapped__ if traced else _meta_for
    return make(local.shape, local.dtype, local.device, traced, layout, pg, order, compute)


@lru_cache(maxsize=4096)
def _meta_for(
    local_shape: torch.Size, dtype: torch.dtype, device: torch.device, traced: bool, *placed: Any
) -> Meta:
    layout, pg, order, compute = placed
    sizes = {split.dim: split.cut.size for split in layout.splits}
    shape = tuple([sizes.get(dim, size) for dim, size in enumerate(local_shape)])
    strides = dense_strides(shape, order)
    return describe(pg, shape, strides, dtype, device, layout, compute, traced, False, 1)


def assemble(
    local: torch.Tensor,
    layout: Layout,
    pg: ProcessGroup,
    order: Order | None = None,
    compute: ComputeSpec | None = None,
) -> torch.Tensor:
    """The tensor whose shard is `local`: sharded, or plain if `layout` splits nothing."""
    local = in_order(local, order)
    return wrap(local, meta_for(local, layout, pg, order, compute)) if layout else local
