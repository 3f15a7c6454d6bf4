"""The strategy for `lightning.Trainer`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import lightning
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from spectp.checkpoint.blocks import optimizer_state
from spectp.lightning.common import OnMesh
from spectp.tensor.boundaries import full_tensor
from spectp.tensor.classes import ShardedTensor
from spectp.zero.interrupted_steps import refuse_half_updated
from spectp.zero.optimizer_state import shard_state_when_loaded
from spectp.zero.wrappers import no_sync


def _make_whole(module: nn.Module, state: dict[str, Any], *_: object) -> None:
    state.update(apply_to_collection(dict(state), ShardedTensor, full_tensor))


class Strategy(OnMesh, DDPStrategy):
    """A strategy for `lightning.Trainer` that sets the module up with `init_module`.

    Args:
        pg: The mesh. By default that of the degrees, or of a model that is split already.
        tp_degree: How many ranks split each weight.
        cp_degree: How many ranks split each sequence.
        zero_stage: As for `init_module`. If it is above 0 and no mesh is given, all ranks are data
            ranks.
        dp_replicate_degree: How many copies of the ZeRO state there are.
        compute_dtype: As for `init_module`.
        ep_degree: How many data ranks share one set of experts.
        offload: As for `init_module`.
        options: The arguments of Lightning's `DDPStrategy`, such as `start_method`.

    Example:
        >>> trainer = lightning.Trainer(strategy=Strategy(tp_degree=2), devices=4)
    """

    strategy_name = "spectp"
    model: Any

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Registers nothing, so that names such as "ddp" keep meaning Lightning's own strategy."""

    @property
    def is_distributed(self) -> bool:
        """Whether a loader needs a DistributedSampler. With one data rank, it keeps its order."""
        return not self._has_ranks or self.pg.dp_world_size() > 1

    _has_ranks = False

    def setup(self, trainer: lightning.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self._parallelizer.follow(self.model)
        self._check_world()
        self._has_ranks, is_fitting = True, trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync and self.pg.dp_world_size() > 1:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self._parallelize(self.model, self.precision_plugin.precision)
        if is_fitting:
            self.setup_optimizers(trainer)
            for optimizer in self.optimizers:
                shard_state_when_loaded(optimizer)
        self.setup_precision_plugin()

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with no_sync(self.model, reduce_scatter=True):
            yield

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return super().reduce(full_tensor(tensor), self._data_group(group), reduce_op)

    def on_validation_start(self) -> None:
        self._barrier()
        self._parallelizer.align_buffers(self.model)

    on_test_start = on_predict_start = on_validation_start

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        predictions = super().predict_step(*args, **kwargs)
        return apply_to_collection(predictions, ShardedTensor, full_tensor, allow_frozen=True)

    def on_predict_end(self) -> None:
        self._barrier()  # some data ranks have had a batch fewer

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return optimizer_state(getattr(optimizer, "optimizer", optimizer))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        refuse_half_updated(self.model)
        self._save_whole(checkpoint, filepath, storage_options)

    def teardown(self) -> None:
        super().teardown()
        if self._start_method != "popen" and self._has_ranks:
            # The launcher is about to hand the weights to the process that started the ranks.
            self.model.register_state_dict_post_hook(_make_whole)
