"""A quantised stack of experts' matrices, as the ops of a model get it.

Where only the weight is quantised, that is a lazy view of floats, so the rules for floats apply. It
dequantises this rank's shard on each read, and autograd keeps no floats for backward.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.errors import ShardError
from spectp.spec.layout import ranges_of, shape_of
from spectp.spec.mesh import EP
from spectp.tensor import own_experts, unshard
from spectp.tensor.lazy_view import lazy
from spectp.tensor.meta import Meta, dense_strides, describe
from spectp.tensor.redistribute import shard_of
from spectp.tensor.wrapper import Sharded, assemble, layout_of, stored, wrap


def _library_shard(weight: Any, is_own: bool) -> Tensor | None:
    """The library's tensor for all experts, or this rank's. None if it would be empty."""
    place = weight._place
    pg, layout = place.pg, place.layout if is_own else place.layout.unsharded
    ranges = ranges_of(place.format.shape, layout, pg.mesh, pg.rank())
    parts = {}
    with _torch.no_torch_function():
        for name, part in weight._parts().items():
            goal = layout_of(part).without_zero if is_own else layout_of(part).unsharded
            parts[name] = shard_of(part, goal, pg).detach()
    return None if 0 in shape_of(ranges) else place.format.build(parts, ranges)


class _Dequantized(unshard.Unsharded):
    """The source of a lazy view of floats. With `is_own`, it has only this rank's experts."""

    def __init__(self, weight: Any, meta: Meta, is_own: bool) -> None:
        self._weight, self._meta, self._is_own = weight, meta, is_own
        self.dtype, self.compute_dtype = meta.dtype, weight._compute_dtype
        self.tensor = wrap(stored(next(iter(weight._parts().values()))), meta)

    def _floats(self) -> Tensor:
        meta = self._meta
        if (shard := _library_shard(self._weight, self._is_own)) is None:
            return torch.zeros(meta.local_shape, dtype=self.dtype, device=meta.device)
        return self._weight._place.format.dequantize(shard).to(self.dtype).contiguous()

    def read(self) -> Tensor:
        return assemble(self._floats(), self._meta.layout, self._meta.pg, None, self._meta.compute)

    def write(self, value: Tensor) -> None:
        raise ShardError("quantised experts cannot be written to")

    @cached_property
    def root(self) -> Sharded:
        return wrap(self._floats(), self._meta.replace(dtype=self.dtype))


def as_operand(weight: Any) -> Tensor:
    """What a model's op gets in place of a quantised stack."""
    place, format = weight._place, weight._place.format
    split = place.layout.on(EP) if own_experts.computing else None
    dtype = (unshard.in_model() and weight._compute_dtype) or format._float_dtype(weight)
    is_traced = _torch.is_traced(stored(next(iter(weight._parts().values()))))
    fields = dense_strides(format.shape), dtype, weight.device, place.layout, place.compute
    meta = describe(place.pg, format.shape, *fields, is_traced, False, 1)
    if split is None and not format.passes_gradients:
        return weight._operand()
    if split is None:
        source = _Dequantized(weight, meta := meta.replace(layout=place.layout.unsharded), False)
        return source.read() if is_traced else lazy(source, (), meta)
    # A format that also quantises the tokens needs its library's own kernels.
    part = None if format.passes_gradients else _library_shard(weight, is_own=True)
    if part is None:
        part = lazy(_Dequantized(weight, meta := own_experts.meta_of_part(meta), True), (), meta)
    own = own_experts.own_range(split.cut, place.pg.coordinate(EP))
    return own_experts.OwnExperts.of(part, own, split.cut.size)
