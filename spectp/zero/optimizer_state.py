"""Lays an optimizer's state out like the parameter's shard, and keeps it in the same memory."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from spectp.spec.layout import Layout
from spectp.tensor.offload import is_offloaded, offloaded
from spectp.tensor.placement import placement
from spectp.tensor.redistribute import owning, shard_of
from spectp.tensor.wrapper import Sharded, assemble, is_lazy, layout_of, order_of
from spectp.zero.engine import Engine


def state_layout(parameter: Tensor) -> Layout:
    """The layout of optimizer state that has `parameter`'s shape."""
    state = Engine.state_of(parameter)
    return state.share.layout if state is not None and state.share else layout_of(parameter)


def offloaded_like(parameter: Tensor, value: Tensor) -> Tensor:
    """`value`, offloaded if `parameter` is and it can be."""
    can_offload = layout_of(value).is_data_parallel and not is_lazy(value)
    if is_offloaded(parameter) and isinstance(value, Sharded) and can_offload:
        return offloaded(value, parameter._meta.device)
    return value


def _shard_entries(parameter: Tensor, entries: dict[str, Any]) -> None:
    managed, layout = Engine.state_of(parameter), state_layout(parameter)
    if not layout or (pg := placement(parameter)[0] if managed is None else managed.pg) is None:
        return
    for key, value in entries.items():
        if not isinstance(value, Tensor):
            continue
        if layout_of(value) is not layout and value.shape == parameter.shape:
            is_dense = bool(layout_of(value)) or (type(value) is Tensor and not value.is_sparse)
            if is_dense and layout_of(value) != layout:
                shard = owning(shard_of(value, layout, pg), value)
                value = assemble(shard, layout, pg, order_of(parameter))
        entries[key] = offloaded_like(parameter, value)


@torch.no_grad()
def shard_optimizer_state(optimizer: Optimizer) -> None:
    """Splits the state that was made whole: before `init_module`, or by `load_state_dict`."""
    for parameter, entries in optimizer.state.items():
        if isinstance(parameter, Tensor) and isinstance(entries, dict):
            _shard_entries(parameter, entries)


@torch.no_grad()
def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    indices = (index for group in saved["param_groups"] for index in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    state = dict(saved["state"])
    for index, parameter in zip(indices, parameters, strict=False):  # torch checks the lengths
        if isinstance(state.get(index), dict):
            state[index] = dict(state[index])
            _shard_entries(parameter, state[index])
    return saved | {"state": state}


def shard_state_when_loaded(optimizer: Optimizer) -> None:
    """`load_state_dict` would otherwise move all of a whole state to the GPU."""
    optimizer.register_load_state_dict_pre_hook(_before_loading)
