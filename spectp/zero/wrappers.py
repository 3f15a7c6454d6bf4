"""The engine behind the interfaces of DDP, fairscale's ShardedDataParallel, and FSDP."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
from torch import nn
from typing_extensions import Self

from spectp import _torch
from spectp.comm.buckets import BUCKET_ELEMENTS, buckets, copy_back, flattened
from spectp.comm.collectives import Along, transfer
from spectp.comm.process_group import GROUPS, ProcessGroup
from spectp.errors import ShardError
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.flattening import group_cache_key
from spectp.tensor.wrapper import is_lazy
from spectp.zero.engine import Engine, syncing
from spectp.zero.model_state import model_state
from spectp.zero.optimizer import ShardedOptimizer
from spectp.zero.param_state import Sync, ZeroSettings, is_sharded
from spectp.zero.setup import set_up_data_axes, zero_settings
from spectp.zero.wrapper_module import Wrapper, unwrapped

M = TypeVar("M", bound=nn.Module)
_from_first_rank = _torch.define_composite(  # an op, so that a compiled forward has no break
    "from_first_data_rank(Tensor values, str group, str cache_key) -> Tensor",
    lambda values, group, _: transfer("broadcast", values, Along(GROUPS[group], DP)),
)


def data_parallel(module: M, pg: ProcessGroup | None = None) -> M:
    """Sets `module` up at stage 0: backward averages its gradients over the data ranks.

    Args:
        module: The model, which is changed in place. Its tensor split stays.
        pg: The mesh. By default the model's own, or else all ranks as data ranks.

    Returns:
        `module` itself.
    """
    set_up_data_axes(module, pg, zero_settings(0))
    return module


def no_sync(module: nn.Module, *, reduce_scatter: bool = False) -> AbstractContextManager[None]:
    """Returns a context in which backward only accumulates. The next pass outside it reduces.

    Meanwhile `.grad` is this rank's own. Every rank must enter the context.

    Args:
        module: A model that `init_module` has set up.
        reduce_scatter: At stages 2 and 3, keeps reduce-scattering, so that gradients stay sharded
            between passes. Only hybrid sharding's all-reduce between copies is then put off.

    Example:
        >>> with spectp.zero.no_sync(model):
        ...     model(first).loss.backward()
        >>> model(last).loss.backward()
    """
    module = unwrapped(module)
    states = model_state(module), *map(Engine.state_of, module.parameters())
    settings = [state.settings for state in states if state is not None]
    scatters = reduce_scatter and any(one.stage >= 2 for one in settings)
    return syncing(settings, Sync.WITHIN_COPY if scatters else Sync.NONE)


class _WithNoSync(Wrapper):
    def no_sync(self) -> AbstractContextManager[None]:
        """Returns the context of `spectp.zero.no_sync` for this model."""
        return no_sync(self.module)


def _inside_ours(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, Wrapper) else module


class ShardedModel(_WithNoSync):
    """Sets `module` up at stage 3, in place: each parameter is gathered only while an op reads it.

    Args:
        module: The model. Its tensor split stays.
        pg: The mesh. By default the model's own, or else all ranks as data ranks.
        compute_dtype: As for `init_module`.

    Example:
        >>> model = ShardedModel(model)
        >>> optimizer = torch.optim.AdamW(model.parameters())
    """

    def __init__(
        self,
        module: nn.Module,
        pg: ProcessGroup | None = None,
        *,
        compute_dtype: torch.dtype | None = None,
    ) -> None:
        module = _inside_ours(module)
        super().__init__(module, set_up_data_axes(module, pg, zero_settings(3, compute_dtype)))


class ShardedDataParallel(_WithNoSync):
    """Sets `module` up at stage 2, in place: a rank keeps only its shard of each gradient.

    Args:
        module: The model. Its tensor split stays.
        optimizer: Its ShardedOptimizer, or a list of them.
        broadcast_buffers: Gives all ranks the first one's buffers before each pass with gradients.
        sync_models_at_startup: Gives all ranks the first one's parameters and buffers now.
        reduce_buffer_size: How many elements of gradients travel together; 0 sends each alone.

    Example:
        >>> optimizer = ShardedOptimizer(model.parameters(), torch.optim.AdamW)
        >>> model = ShardedDataParallel(model, optimizer)
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: ShardedOptimizer | Sequence[ShardedOptimizer],
        broadcast_buffers: bool = True,
        sync_models_at_startup: bool = True,
        reduce_buffer_size: int = BUCKET_ELEMENTS,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not optimizers or not all(isinstance(one, ShardedOptimizer) for one in optimizers):
            raise ShardError(
                "ShardedDataParallel needs a ShardedOptimizer, or a list of them; with a stock "
                "optimizer use init_module(model, zero_stage=2)"
            )
        if type(reduce_buffer_size) is not int or reduce_buffer_size < 0:
            raise ShardError(
                f"reduce_buffer_size must be 0 or more elements, not {reduce_buffer_size!r}"
            )
        module, settings = _inside_ours(module), ZeroSettings(2, None, reduce_buffer_size)
        pg = set_up_data_axes(module, optimizers[0].pg, settings, sync_models_at_startup)  # type: ignore[union-attr]
        super().__init__(module, pg)
        self._broadcast_buffers, self._started, self._group = broadcast_buffers, False, pg.key

    def _before_forward(self) -> None:
        self._started = True
        if self._broadcast_buffers and torch.is_grad_enabled():
            self.sync_buffers()

    def sync_buffers(self) -> None:
        """Gives every data rank the first one's buffers. Sharded buffers are left alone."""
        whole = (b for b in self.module.buffers() if not (is_sharded(b) or is_lazy(b)))
        shards = (local_tensor(buffer).data for buffer in whole)
        key = group_cache_key(self._group) if torch.compiler.is_dynamo_compiling() else ""
        for bucket in buckets(shards if self.pg.mesh.dp > 1 else (), lambda t: t, BUCKET_ELEMENTS):
            copy_back(bucket, _from_first_rank(flattened(bucket), self._group, key))

    def refresh_trainable(self) -> None:
        """Takes in new parameters now, as the next forward pass would."""
        if (state := model_state(self.module)) is not None:
            state.begin(None, has_gradients=True, is_compiled=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        devices = {parameter.device for parameter in self.parameters()} if self._started else ()
        if any(fn(torch.empty(0, device=device)).device != device for device in devices):
            raise ShardError(
                "a ShardedDataParallel cannot change device after its first forward pass, because "
                "the optimizer's state would stay behind: move it before. Casts are fine"
            )
        return super()._apply(fn, recurse)
