"""The engine's hooks on a model. They take in new parameters, and mark its forward passes."""

import sys
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_module_registration_hook

from spectp import _torch, call_stack
from spectp.comm.agreement import serial_of_copy
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.context import adopt_all
from spectp.quantized.parameter import QuantizedParameter
from spectp.tensor import mixed_precision, unshard
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.wrapper import Sharded
from spectp.zero.all_gather import ParamAllGather
from spectp.zero.engine import Engine
from spectp.zero.generation import wait_after_generating
from spectp.zero.interrupted_steps import refuse_half_updated
from spectp.zero.new_parameters import agreed_new_parameters, has_new_parameters
from spectp.zero.outside_parameters import adopt_from_inputs, is_unmanaged
from spectp.zero.param_state import Sync, ZeroSettings, is_sharded
from spectp.zero.partition import splittable
from spectp.zero.root_hook import RootHook, entry_modules
from spectp.zero.storage import adopt_parameters
from spectp.zero.wrapper_module import is_wrapper, unwrapped


class ModelState(RootHook):
    """One for each model that is set up. `serial` names it, and is the same on all ranks."""

    def __init__(
        self, model: nn.Module | None, pg: ProcessGroup, settings: ZeroSettings, serial: int
    ) -> None:
        super().__init__(model)
        self.pg, self.settings, self._serial, self._copies = pg, settings, serial, 0
        self.all_gather: ParamAllGather | None = None
        self.is_container = False  # whether its module was only built around a model

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelState":
        """A model's copy is set up like it, at its first pass. A layer's copy may rejoin it."""
        if (model := memo.get(id(self.model()))) is None:
            return self
        self._copies += 1
        serial = serial_of_copy(self._serial, self._copies)
        clone = ModelState(model, self.pg, replace(self.settings, sync=Sync.FULL), serial)
        clone.is_container = self.is_container
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model may be loaded in any process, so its hooks do nothing there."""
        return ModelState, (None, None, ZeroSettings(), 0)

    def install(self, model: nn.Module) -> None:
        """Registers the hooks. A model whose ops gather or cast gets those around each pass too."""
        super().install(model)
        if self.pg.mesh.dp > 1:
            model.register_forward_pre_hook(self._look_at_inputs, with_kwargs=True)
            _watch_containers()
        if not self.settings.intercepts:
            return
        model.register_forward_pre_hook(self._begin_pass, with_kwargs=True)
        model.register_forward_hook(self._end_pass, always_call=True)
        parts = (part for main in entry_modules(model) for part in main.children())
        for part in dict.fromkeys(p for p in parts if next(p.parameters(), None) is not None):
            part.register_forward_pre_hook(self._begin_part, with_kwargs=True)
            part.register_forward_hook(self._end_part, always_call=True)
        for module in entry_modules(model):
            wait_after_generating(module, self._end_generation)

    def serve(self, model: nn.Module) -> None:
        """Tells each parameter its compute dtype, and from which bucket ops read it."""
        tensors = [t for t in splittable(model.parameters()) if isinstance(t, Sharded)]
        tensors = [tensor for tensor in tensors if tensor._meta.layout.is_data_parallel]
        for tensor in tensors:
            is_float = tensor._meta.dtype.is_floating_point
            tensor._compute_dtype = self.settings.compute_dtype if is_float else None
        for weight in model.parameters():
            if isinstance(weight, QuantizedParameter):
                weight._compute_dtype = self.settings.compute_dtype
        if (sharded := list(filter(is_sharded, tensors))) or self.settings.has_experts:
            if self.all_gather is None:
                self.all_gather = ParamAllGather(Engine.of(self.pg), self.settings, self._serial)
            lookups = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
            self.all_gather.serve(sharded, (p for one in lookups for p in one.parameters()))

    def _is_new(self, parameter: Tensor) -> bool:
        state = Engine.state_of(parameter)
        is_behind = state is not None and not state.settings.covers(self.settings)
        return is_behind or is_unmanaged(parameter)

    def begin(self, inputs: object, has_gradients: bool, *, is_compiled: bool) -> None:
        refuse_half_updated(model := self.model())
        # Where parameters are whole, one rank may evaluate by itself, also a frozen copy.
        intercepts = self.settings.intercepts
        if model is None or not (has_gradients or intercepts) or _torch.in_backward():
            return
        if not has_new_parameters(model, self._is_new):
            return
        if intercepts or any(parameter.requires_grad for parameter in model.parameters()):
            with torch.inference_mode(False), unshard.outside_model():
                self._adopt(model, is_compiled)

    def _adopt(self, model: nn.Module, is_compiled: bool) -> None:
        """The inputs of a compiled graph must stay as they are, so there nothing is split."""
        new = agreed_new_parameters(
            model, self._is_new, self.pg.axis(self.pg.mesh.data_axes.reduce)
        )
        if not is_compiled:
            adopt_all(model.modules())
        adopt_parameters(new, self.pg, self.settings, may_split=not is_compiled)
        if self.settings.intercepts:
            self.serve(model)

    @_torch.never_compiled_alone
    def _look_at_inputs(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if is_dynamo_compiling() or not torch.is_grad_enabled() or _torch.in_backward():
            return
        if self.model() is module:
            adopt_from_inputs((args, kwargs), self.pg)

    @_torch.hidden_from_compiler
    def _begin_pass(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        is_outermost = unshard.forward.enter(call_stack.module_call())
        if self.all_gather is not None:
            self.all_gather.begin_forward()
        if is_outermost and self.settings.compute_dtype is not None:
            mixed_precision.begin_casting((args, kwargs), self.settings.compute_dtype)

    @_torch.hidden_from_compiler
    def _end_pass(self, module: nn.Module, args: Args, output: object) -> None:
        unshard.forward.leave(call_stack.module_call())
        if self.settings.compute_dtype is not None and not unshard.forward:
            mixed_precision.end_casting()
        if self.all_gather is not None:
            has_failed = output is None and sys.exc_info()[0] is not None
            if has_failed or _torch.in_backward():
                self.all_gather.free()
            else:
                self.all_gather.end_forward()

    def _end_generation(self) -> None:
        if self.all_gather is not None and not unshard.forward:
            self.all_gather.end_generation()

    @_torch.never_compiled_alone
    def _begin_part(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """A pass may start further in: at an encoder, or at the model inside peft's."""
        if not (is_dynamo_compiling() or unshard.forward or _torch.in_backward()):
            self.begin(None, torch.is_grad_enabled(), is_compiled=False)
            self._begin_pass(module, args, kwargs)

    @_torch.never_compiled_alone
    def _end_part(self, module: nn.Module, args: Args, output: object) -> None:
        if not is_dynamo_compiling() and unshard.forward.frames[-1:] == [call_stack.module_call()]:
            self._end_pass(module, args, output)


def model_state(module: nn.Module) -> ModelState | None:
    """The ModelState of the model which `module` is, or is the main part of."""
    hooks = _torch.forward_hooks(unwrapped(module))
    return next((hook for hook in hooks if isinstance(hook, ModelState) and hook.pg), None)


def remove_hooks(module: nn.Module) -> None:
    wait_after_generating(module, None)
    _torch.drop_hooks(module, lambda hook: isinstance(getattr(hook, "__self__", hook), ModelState))


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """A module built around a model, as with a new head, has its own parameters taken in too."""
    if is_dynamo_compiling() or child is None or is_wrapper(parent):
        return
    inner = model_state(child)
    if inner is not None and inner.pg.mesh.dp > 1 and model_state(parent) is None:
        hook = ModelState(parent, inner.pg, ZeroSettings(), 0)
        hook.is_container = True
        parent.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
        _torch.reinsert_hooks(parent)


@cache
def _watch_containers() -> None:
    register_module_module_registration_hook(_on_new_child)
