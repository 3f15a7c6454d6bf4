"""Plain gradient averaging, and ZeRO stage 2."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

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
from spectp.zero.gradients import Policy
from spectp.zero.late_parameters import keep_managing
from spectp.zero.optimizer import ShardedOptimizer
from spectp.zero.reducer import reducer_for
from spectp.zero.wrapper import Wrapper, join_group

M = TypeVar("M", bound=nn.Module)
_from_first_rank = _torch.define_composite(  # an op, so that a compiled forward has no break
    "from_first_data_rank(Tensor values, str group) -> Tensor",
    lambda values, group: transfer("broadcast", values, Along(GROUPS[group], DP)),
)


def data_parallel(module: M, pg: ProcessGroup | None = None) -> M:
    """From now on, backward averages `module`'s gradients over the data ranks. Returns `module`."""
    pg = join_group(module, pg, synchronize=True, split=False)
    keep_managing(module, pg, Policy())
    return module


class ShardedDataParallel(Wrapper):
    """During backward, each rank is left with only its share of every averaged gradient.

    `.grad` is then a SpecTensor split on the data axis, like the optimizer's state. Gradients
    travel in buckets of `reduce_buffer_size` elements, or one by one if that is 0.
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
                "optimizer use spectp.zero.data_parallel"
            )
        if type(reduce_buffer_size) is not int or reduce_buffer_size < 0:
            raise ShardError(
                f"reduce_buffer_size must be 0 or more elements, not {reduce_buffer_size!r}"
            )
        pg = join_group(module, optimizers[0].pg, synchronize=sync_models_at_startup, split=False)  # type: ignore[union-attr]
        super().__init__(module, pg, Policy(scatters=True, bucket=reduce_buffer_size))
        self._broadcast_buffers, self._started = broadcast_buffers, False
        self._group = pg.key
        keep_managing(module, pg, self._policy)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._started = True
        if self._broadcast_buffers and torch.is_grad_enabled():
            self.sync_buffers()
        return self.module(*args, **kwargs)

    def sync_buffers(self) -> None:
        """Gives every data rank the first one's buffers."""
        shards = (local_tensor(buffer).data for buffer in self.module.buffers())
        for bucket in buckets(shards if self.pg.mesh.dp > 1 else (), lambda t: t, BUCKET_ELEMENTS):
            copy_back(bucket, _from_first_rank(flattened(bucket), self._group))

    def refresh_trainable(self) -> None:
        """Averages the gradients of new parameters now; the next forward pass would see to it."""
        reducer_for(self.pg).manage(self.module.parameters(), self._policy)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        devices = {parameter.device for parameter in self.parameters()} if self._started else ()
        if any(fn(torch.empty(0, device=device)).device != device for device in devices):
            raise ShardError(
                "a ShardedDataParallel cannot change device after its first forward pass, because "
                "the optimizer's state would stay behind: move it before. Casts are fine"
            )
        super()._apply(fn, recurse)
        self.refresh_trainable()
        return self
