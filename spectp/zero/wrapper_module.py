"""A module that stands in for a model, and the way back to the model inside any wrapper."""

import copy
import inspect
from types import MethodType
from typing import Any

from torch import nn
from typing_extensions import Self

from spectp import _torch
from spectp.comm.process_group import ProcessGroup
from spectp.errors import expect


class Wrapper(nn.Module):
    """Stands in for `module`: the same children, names and attributes, with no prefix."""

    module: nn.Module
    pg: ProcessGroup

    def __init__(self, module: nn.Module, pg: ProcessGroup) -> None:
        super().__init__()
        vars(self).update(module=module, pg=pg, training=module.training)
        _torch.share_members(self, module)

        def forward(wrapper: Wrapper, *args: Any, **kwargs: Any) -> Any:
            wrapper._before_forward()
            return wrapper.module(*args, **kwargs)

        # Trainers read the signature, to know which columns of a dataset the model takes.
        own = inspect.Parameter("_wrapper", inspect.Parameter.POSITIONAL_ONLY)
        theirs = inspect.signature(module.forward).parameters.values()
        forward.__signature__ = inspect.Signature([own, *theirs])  # type: ignore[attr-defined]
        self.forward = MethodType(forward, self)

    def _before_forward(self) -> None:
        pass

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Libraries ask `isinstance`: peft, for one, to know which layer is the head."""
        return type(vars(self).get("module", self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = object.__new__(type(self))
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone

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


def is_wrapper(module: nn.Module) -> bool:
    is_parallel = isinstance(module, Wrapper | nn.parallel.DistributedDataParallel)
    return is_parallel or _torch.is_compiled_wrapper(module)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ZeRO's, DDP's and torch.compile's wrappers."""
    expect(model, nn.Module, "expected an nn.Module")
    is_parallel = isinstance(model, Wrapper | nn.parallel.DistributedDataParallel)
    inner: Any = model.module if is_parallel else _torch.uncompiled(model)
    return model if inner is model else unwrapped(inner)
