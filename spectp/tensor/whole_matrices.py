"""Gathers a matrix once, for optimizers that iterate on whole matrices, such as Muon and Shampoo.

They begin with the product of a matrix and its own transpose. Left split, that product and all that
follow would each communicate. So within a step, that product gathers the matrix and gives a plain
result, and later products with the same matrix use the same copy.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from spectp import _torch
from spectp.tensor import unshard
from spectp.tensor.redistribute import gathered
from spectp.tensor.wrapper import Sharded, is_lazy


class _Copy(NamedTuple):
    shard: "weakref.ref[Tensor]"
    version: int
    whole: Tensor


_latest: list[_Copy] = []  # at most one


def _matrix_behind(tensor: Sharded) -> Any:
    """The sharded tensor whose dims `tensor` has in some order, or None."""
    if is_lazy(tensor) or tensor._meta.is_traced or _torch.is_inference(tensor):
        return None
    base: Any = _torch.view_base(tensor if tensor._viewed is None else tensor._viewed)
    if not isinstance(base, Sharded) or is_lazy(base) or base._meta.layout.partial:
        return None
    dims = [sorted(zip(m.strides, m.shape, strict=True)) for m in (tensor._meta, base._meta)]
    return base if dims[0] == dims[1] and base.ndim > 1 and dims[0][0][0] else None


def _is_copied(base: Sharded) -> bool:
    shard: Tensor = base._local
    version = _torch.version(shard)
    return any(one.shard() is shard and one.version == version for one in _latest)


def whole_operands(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """Plain tensors for those of a product in an optimizer's step, if all are one matrix."""
    if unshard.in_model():  # a closure is running
        return None
    with _torch.no_torch_function():
        sharded = [tensor for tensor in tensors if isinstance(tensor, Sharded)]
        base, *others = map(_matrix_behind, sharded)
        if base is None or any(other is not base for other in others):
            return None
        if not _is_copied(base):
            if len({tensor._meta.strides for tensor in sharded}) < 2:
                return None
            whole = gathered(base)
            if whole.stride() != base.stride():
                whole = whole.new_empty_strided(base.shape, base.stride()).copy_(whole)
            _latest[:] = [_Copy(weakref.ref(base._local), _torch.version(base._local), whole)]
        view = _latest[0].whole.as_strided
        return [view(t.shape, t.stride()) if isinstance(t, Sharded) else t for t in tensors]


def forget() -> None:
    _latest.clear()
