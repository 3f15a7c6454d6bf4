"""Splits optimizer state that was made whole: before `init_module`, or by `load_state_dict`."""

from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from spectp import _torch
from spectp.tensor.classes import ShardedParameter
from spectp.tensor.redistribute import owning, shard_of
from spectp.tensor.wrapper import assemble


@_torch.hidden_from_compiler
def _split_like_parameters(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedParameter) and isinstance(state, dict):
            meta = parameter._meta
            for key, value in state.items():
                if (
                    type(value) is torch.Tensor
                    and value.shape == meta.shape
                    and not value.is_sparse
                ):
                    shard = owning(shard_of(value, meta.layout, meta.pg), value)
                    state[key] = assemble(shard, meta.layout, meta.pg, meta.order)


@cache
def watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_split_like_parameters)
