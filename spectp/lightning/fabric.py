"""The strategy for `lightning.Fabric`."""

from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any

from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from spectp import call_stack
from spectp.checkpoint.blocks import optimizer_state
from spectp.lightning.common import OnMesh
from spectp.tensor.boundaries import full_tensor
from spectp.zero.interrupted_steps import refuse_half_updated
from spectp.zero.optimizer_state import shard_state_when_loaded
from spectp.zero.wrappers import no_sync


class FabricStrategy(OnMesh, DDPStrategy):
    """A strategy for `lightning.Fabric`. It takes the arguments of `Strategy`.

    Example:
        >>> fabric = lightning.Fabric(strategy=FabricStrategy(tp_degree=2), devices=4)
    """

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        """Registers nothing, so that names such as "ddp" keep meaning Lightning's own strategy."""

    @property
    def distributed_sampler_kwargs(self) -> Any:
        """With one data rank, a loader keeps its own order."""
        options = super().distributed_sampler_kwargs
        return options if options["num_replicas"] > 1 else None

    def setup_environment(self) -> None:
        super().setup_environment()
        self._check_world()
        self._backward_sync_control: Any = SimpleNamespace(no_backward_sync=self._accumulating)

    def _accumulating(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
        return no_sync(module, reduce_scatter=True) if enabled else nullcontext()

    def module_to_device(self, module: nn.Module) -> None:
        """Fabric's set-up would move the whole model. `setup_module` moves only its shards."""
        if not call_stack.is_called_by(Fabric.setup, Fabric.setup_module):
            super().module_to_device(module)

    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        shard_state_when_loaded(optimizer)
        return optimizer

    def setup_module(self, module: nn.Module) -> Any:
        self._parallelize(module, self.precision.precision)
        return module

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor):
            return tensor
        return super().all_reduce(full_tensor(tensor), self._data_group(group), reduce_op)

    def get_module_state_dict(self, module: nn.Module) -> dict[str, Any]:
        refuse_half_updated(module)
        return module.state_dict()

    def get_optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer_state(optimizer)

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        converted = self._convert_stateful_objects_in_state(state, filter=filter or {})
        self._save_whole(converted, path, storage_options)
