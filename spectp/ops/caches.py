"""Splits a plain key/value cache like the values that are first stored in it.

Left whole it would be right too, but every write would gather. The buffer changes in place, so
nothing else may refer to its memory.
"""

from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.ops.patterns import wrapped_dims
from spectp.tensor import dispatch
from spectp.tensor.placement import set_layout
from spectp.tensor.rules import rule_for
from spectp.tensor.wrapper import Sharded


def _is_unshared(buffer: Tensor, value: Sharded) -> bool:
    if value._meta.is_traced:  # one that enters the graph from outside cannot change its class
        return _torch.is_new_in_graph(buffer)
    # A view may be alive on some ranks only.
    shared = type(buffer) is not Tensor or not _torch.is_sole_owner(buffer)
    return not value._meta.pg.replica.union("a write to a cache", [shared])[0]


def _splitting_first(op: Any, buffer: Tensor, value: Any, indexed: set[int]) -> Any:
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
def _index_copy(op: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4:
        return None
    return _splitting_first(op, args[0], args[3], wrapped_dims(args[1], args[0].ndim))


@rule_for(Tensor.__setitem__)
def _set_item(op: Any, buffer: Tensor, index: Any, value: Any) -> Any:
    if type(index) is not tuple or not all(isinstance(one, slice | Tensor) for one in index):
        return None
    whole = [isinstance(one, slice) and one.start is one.stop is one.step is None for one in index]
    return _splitting_first(op, buffer, value, {dim for dim, one in enumerate(whole) if not one})
