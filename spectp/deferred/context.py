"""The context in which a model is built."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from spectp.comm.launch import choose_device
from spectp.deferred.subclasses import deferring_subclasses
from spectp.deferred.tensors import DeferredParameter, DeferredTensor, DeferringMode
from spectp.errors import ShardError
from spectp.tensor.classes import SpecParameter


def adopt(module: nn.Module, name: str, parameter: Tensor) -> None:
    """Makes `parameter` a SpecParameter, in place, that knows `module` holds it."""
    if type(parameter) is nn.Parameter:
        parameter.__class__ = SpecParameter
    elif type(parameter) is DeferredTensor:
        parameter.__class__ = DeferredParameter
    if isinstance(parameter, SpecParameter):
        parameter.note_holder(module)


def adopt_all(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for name, parameter in module.named_parameters(recurse=False):
            adopt(module, name, parameter)


class ShardInitContext:
    """A context in which to build a model. Its parameters stay whole until `init_module`.

    Args:
        lazy: Whether to put off allocating them. `init_module` then makes only each rank's shards,
            with the values that an ordinary build would have had.
        device: The default device inside the context.
        dtype: The default floating point dtype inside the context.

    Example:
        >>> with spectp.ShardInitContext(lazy=True):
        ...     model = BertForMaskedLM(config)
        >>> spectp.init_module(model)
    """

    def __init__(
        self,
        lazy: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ShardError(f"dtype must be a floating point torch.dtype, not {dtype!r}")
        self._lazy, self._dtype = lazy, dtype
        self._device = None if device is None else torch.device(device)
        self._stacks: list[ExitStack] = []

    def __enter__(self) -> "ShardInitContext":
        choose_device()
        with ExitStack() as stack:
            if self._device is not None:
                stack.enter_context(self._device)
            if self._dtype is not None:
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self._dtype)
            if self._lazy:
                stack.enter_context(DeferringMode())
                stack.enter_context(deferring_subclasses())
            stack.enter_context(register_module_parameter_registration_hook(adopt))
            self._stacks.append(stack.pop_all())
        return self

    def __exit__(self, *error: object) -> None:
        self._stacks.pop().close()
