"""ZeRO stage 1 behind the interface of fairscale's OSS."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import ShardError
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import placement, set_layout
from spectp.zero.engine import Engine
from spectp.zero.optimizer_state import shard_optimizer_state, shard_state_when_loaded
from spectp.zero.optimizer_step import parameters_of, sync_gradients, watch_optimizers
from spectp.zero.param_state import ZeroSettings
from spectp.zero.setup import data_group
from spectp.zero.storage import adopt_parameters


@cache
def _combined(ours: type, stock: type) -> type:
    return type(stock.__name__, (ours, stock), {})


class ShardedOptimizer(torch.optim.Optimizer):
    """Makes `optim(params, **defaults)`, with its state sharded over the data ranks.

    From now on, backward averages these parameters' gradients. The result is an instance of the
    optimizer's own class too. Every rank must make it.

    Args:
        params: Parameters or groups, as for any optimizer. They get the first rank's values.
        optim: An optimizer class, or a function that makes an optimizer.
        pg: The mesh. By default the parameters' own, or else all ranks as data ranks.
        defaults: The optimizer's own arguments, such as `lr`.

    Example:
        >>> optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-3)
    """

    _consolidated: dict[str, Any] | None = None

    def __new__(
        cls,
        params: ParamsT | None = None,
        optim: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        pg: ProcessGroup | None = None,
        **defaults: Any,
    ) -> Any:
        if params is None:  # `copy` makes its objects so
            return super().__new__(cls)
        if isinstance(optim, torch.optim.Optimizer) or not callable(optim):
            raise ShardError(
                "optim must be an optimizer class, such as torch.optim.AdamW, not an instance"
            )
        optimizer = optim(params, **defaults)
        optimizer.__class__ = _combined(cls, type(optimizer))  # type: ignore[arg-type]
        return optimizer

    def __init__(
        self,
        params: ParamsT,
        optim: Callable[..., torch.optim.Optimizer] = torch.optim.SGD,
        pg: ProcessGroup | None = None,
        **defaults: Any,
    ) -> None:
        self.pg = data_group(parameters_of(self), pg)
        self.refresh_trainable()
        shard_state_when_loaded(self)
        self.register_step_pre_hook(lambda own, *_: setattr(own, "_consolidated", None))

    def refresh_trainable(self) -> None:
        """Shards the state of parameters that were put into `param_groups` directly."""
        watch_optimizers()
        by_settings, first = dict[ZeroSettings, dict[Tensor, str]](), ZeroSettings(stage=1)
        for parameter in parameters_of(self):
            if isinstance(parameter, DeferredTensor):
                raise ShardError("the model is lazy: call init_module before making its optimizer")
            if type(parameter) in (nn.Parameter, SpecParameter) and not placement(parameter)[0]:
                set_layout(parameter, self.pg, *placement(parameter)[1:])
            if (state := Engine.state_of(parameter)) is None or state.settings.stage < 1:
                by_settings.setdefault(state.settings if state else first, {})[parameter] = ""
        for settings, parameters in by_settings.items():
            adopt_parameters(parameters, self.pg, replace(settings, stage=1), may_split=False)
        shard_optimizer_state(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, whose new parameters get the first rank's values."""
        super().add_param_group(param_group)
        self.refresh_trainable()

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips the averaged gradients by their total norm. Every rank must call it.

        Args:
            max_norm: The largest norm to allow.
            norm_type: Which p-norm to use.

        Returns:
            The total norm before clipping.
        """
        sync_gradients(parameters_of(self), self.pg)
        return nn.utils.clip_grad_norm_(parameters_of(self), max_norm, norm_type)

    def consolidate_state_dict(self, recipient_rank: int = 0) -> None:
        """Gathers the state, so that `state_dict` is whole on one rank until the next step.

        Every rank must call it.

        Args:
            recipient_rank: The rank that gets the state, or -1 for all.
        """
        if not -1 <= recipient_rank < self.pg.world_size():
            raise ShardError(f"recipient_rank must be -1 or below {self.pg.world_size()}")
        receives = recipient_rank in (-1, self.pg.rank())

        def whole(tensor: Tensor) -> Tensor | None:
            value = full_tensor(tensor)
            return value.to("cpu", copy=True) if receives else None

        state = _torch.tree_map_only(Tensor, whole, self.sharded_state_dict())
        self._consolidated = state if receives else None

    def sharded_state_dict(self) -> dict[str, Any]:
        """Returns the state dict with sharded tensors, even after `consolidate_state_dict`."""
        return super().state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state without communication: sharded, unless it was consolidated."""
        present = self.sharded_state_dict()
        return present | {"state": self._consolidated["state"]} if self._consolidated else present

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, or that of a stock optimizer over the same parameters."""
        super().load_state_dict(state_dict)
        self._consolidated = None
        shard_optimizer_state(self)
