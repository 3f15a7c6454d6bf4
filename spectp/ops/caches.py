"""Splits a buffer like the values that are first stored in it.

That is a key/value cache, the result that a scan fills position by position, or the copy that
offloads an activation. Left as it is, it would be right too, but every write would gather. The
buffer changes in place, so nothing else may refer to its memory.
"""

from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.ops.patterns import wrapped_dims
from spectp.spec.layout import Layout
from spectp.spec.mesh import CP
from spectp.tensor import dispatch, saved_tensors
from spectp.tensor.arguments import OpLike
from spectp.tensor.boundaries import redistribute
from spectp.tensor.placement import install, set_layout
from spectp.tensor.rules import rule_for
from spectp.tensor.wrapper import Sharded, is_lazy, layout_of, stored


def _is_unshared(buffer: Tensor, value: Sharded) -> bool:
    if value._meta.is_traced:  # one that enters the graph from outside cannot change its class
        return _torch.is_new_in_graph(buffer)
    # A view may be alive on some ranks only.
    memory = stored(buffer)
    is_own = type(memory) is Tensor and _torch.is_sole_owner(memory)
    shared = not (is_own and _torch.has_one_reference(buffer))
    return not value._meta.pg.replica.union("a write to a cache", [shared])[0]


def _splitting_first(op: OpLike, buffer: Tensor, value: Any, indexed: set[int]) -> Any:
    """A write that first splits a plain key/value cache like `value`. None for other buffers."""
    if isinstance(buffer, Sharded) or not isinstance(value, Sharded):
        return None
    layout = value._meta.layout
    by_heads = buffer.ndim == value.ndim == 4 and layout.dims <= {1, 2} - indexed
    if not (by_heads and dispatch.holds_its_value(value)):
        return None
    if any(buffer.shape[dim] != value.shape[dim] for dim in layout.dims):
        return None

    def write(buffer: Tensor, *args: Any) -> Any:
        if not (torch.is_grad_enabled() or buffer.requires_grad) and _is_unshared(buffer, args[-1]):
            with torch.inference_mode(buffer.is_inference()):
                set_layout(buffer, args[-1]._meta.pg, layout, None)
        return dispatch.through_aten(op, (buffer, *args), {})

    return write


@rule_for(Tensor.index_copy_)
def _index_copy(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4:
        return None
    return _splitting_first(op, args[0], args[3], wrapped_dims(args[1], args[0].ndim))


def _one_position(op: OpLike, buffer: Tensor, index: tuple[Any, ...], value: Any) -> Any:
    """For `buffer[:, position] = value`, where context ranks have each some channels of `value`."""
    *before, position = index
    if type(position) is not int or any(
        type(one) is not slice or one != slice(None) for one in before
    ):
        return None
    at, is_usual = len(before), all(map(dispatch.holds_its_value, (buffer, value)))
    if not is_usual or value.shape != buffer.shape[:at] + buffer.shape[at + 1 :]:
        return None
    layout = Layout.of(s._replace(dim=s.dim + (s.dim >= at)) for s in layout_of(value).splits)
    if layout.on(CP) is None or value._meta.is_traced:
        return None

    def write(buffer: Tensor, index: Any, value: Any) -> Any:
        pg, is_laid_out = value._meta.pg, layout == layout_of(buffer)
        if not (is_laid_out or buffer.requires_grad) and _is_unshared(buffer, value):
            with torch.inference_mode(buffer.is_inference()):
                set_layout(buffer, pg, layout, None)
        dispatch.through_aten(op, (buffer, index, value), {})
        if buffer.grad_fn is not None and layout == layout_of(buffer):
            # A gradient that came cut along the sequence would be gathered for each position.
            buffer.grad_fn.register_prehook(
                lambda grads: tuple(g if g is None else redistribute(g, layout, pg) for g in grads)
            )

    return write


@rule_for(Tensor.copy_)
def _offloading_copy(op: Any, buffer: Tensor, value: Any, *_: object, **__: object) -> Any:
    is_alike = isinstance(value, Sharded) and buffer.shape == value.shape
    if isinstance(buffer, Sharded) or not is_alike or is_lazy(value) or value._meta.is_traced:
        return None

    def write(buffer: Tensor, value: Any, *rest: Any, **options: Any) -> Any:
        if saved_tensors.is_packing() and _torch.is_sole_owner(buffer):
            meta, is_pinned = value._meta, buffer.is_pinned()
            shard = buffer.new_empty(meta.local_shape, pin_memory=is_pinned)
            install(buffer, shard, meta.pg, meta.layout.summed, None)
        return dispatch.through_aten(op, (buffer, value, *rest), options)

    return write


@rule_for(Tensor.__setitem__)
def _set_item(op: OpLike, buffer: Tensor, index: Any, value: Any) -> Any:
    if isinstance(value, Sharded) and (
        write := _one_position(
            op, buffer, index if type(index) is tuple and index else (index,), value
        )
    ):
        return write
    if type(index) is not tuple or not all(isinstance(one, slice | Tensor) for one in index):
        return None
    whole = [isinstance(one, slice) and one.start is one.stop is one.step is None for one in index]
    return _splitting_first(op, buffer, value, {dim for dim, one in enumerate(whole) if not one})
