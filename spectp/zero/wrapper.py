"""What ShardedModel and ShardedDataParallel have in common."""

from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from typing_extensions import Self

from spectp import _torch, devices
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import ShardError, expect
from spectp.quantized.converting import with_parts
from spectp.quantized.finding import quantized_weights, stored_tensors, warn_of_unknown
from spectp.spec.mesh import DP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import SpecParameter
from spectp.tensor.placement import Placements, placement
from spectp.tensor.unshard import is_zero_sharded
from spectp.zero.gradients import Policy
from spectp.zero.partition import data_group, share_of, splittable
from spectp.zero.placing import (
    agree_on_kernels,
    check_same_everywhere,
    make_equal,
    place_parameters,
)
from spectp.zero.reducer import reducer_for


def is_on_data_axis(module: nn.Module) -> bool:
    return any(map(is_zero_sharded, stored_tensors(module.parameters())))


def join_group(
    module: nn.Module, pg: ProcessGroup | None, *, synchronize: bool, split: bool
) -> ProcessGroup:
    """Puts `module` on the data axis: checked, materialised, with the first rank's values."""
    expect(module, nn.Module, "expected an nn.Module")
    if is_on_data_axis(module):
        raise ShardError(
            "this model is in a ShardedModel already, which averages its gradients too"
        )
    pg = data_group(module.parameters(), pg)
    check_same_everywhere(module, pg, {})
    devices.match_module(module)
    adopt_all(module.modules())
    if split:
        warn_of_unknown(
            one for one in quantized_weights(module) if not isinstance(one.weight, SpecParameter)
        )
    with_parts(module, {}, pg)
    placements: Placements = {}
    to_split = set(map(id, splittable(module.parameters()))) if split else ()
    for parameter in stored_tensors(module.parameters()):
        if synchronize and not isinstance(parameter, DeferredTensor):
            make_equal(local_tensor(parameter), pg.axis(DP))
        if isinstance(parameter, SpecParameter):
            _, layout, compute = placement(parameter)
            share = share_of(parameter, pg) if id(parameter) in to_split else None
            placements[parameter] = (share.layout if share else layout), compute
    place_parameters(module, placements, pg, pg.axis(DP) if synchronize else None)
    if split:
        agree_on_kernels(module, pg)
    return pg


class Wrapper(nn.Module):
    """Stands in for `module`: the same children, names and attributes, with no prefix."""

    module: nn.Module
    pg: ProcessGroup

    def __init__(self, module: nn.Module, pg: ProcessGroup, policy: Policy) -> None:
        super().__init__()
        vars(self).update(module=module, pg=pg, _policy=policy, training=module.training)
        _torch.share_members(self, module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance`: peft, for one, to know which layer is the head."""
        return type(vars(self).get("module", self))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes inside only accumulate, in whole gradients; the next one averages."""
        return reducer_for(self.pg).pausing(self.parameters())

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "module" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["module"], name)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ZeRO's, DDP's and torch.compile's wrappers."""
    expect(model, nn.Module, "expected an nn.Module")
    is_wrapper = isinstance(model, Wrapper | nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_wrapper else _torch.uncompiled(model)
    return model if inner is model else unwrapped(inner)
