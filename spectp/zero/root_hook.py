"""A forward pre-hook for a whole model, which also runs inside a compiled graph."""

import weakref

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from spectp import _torch
from spectp.tensor.arguments import Args, Kwargs

_LISTS = (nn.ModuleList, nn.Sequential)
_HOOKS: "weakref.WeakValueDictionary[int, RootHook]" = weakref.WeakValueDictionary()
# Its first argument is on the CPU, so Inductor runs it before what a CUDA graph replays.
_begin_in_graph = _torch.define_effect(
    "begin_pass(Tensor handle, Tensor[] inputs, bool has_gradients) -> ()",
    lambda handle, *rest: _HOOKS[int(handle)].begin(*rest, is_compiled=True),
    lambda *_: None,
)


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def entry_modules(model: nn.Module) -> list[nn.Module]:
    """`model`, its largest part, and the main part of that, down to a list of layers.

    Wrappers such as peft's call a forward() directly, and generate() calls an inner module.
    """
    found = [model, *sorted(model.children(), key=_size)[-1:]]
    while main := [part for part in found[-1].children() if 2 * _size(part) > _size(model)]:
        if isinstance(found[-1], _LISTS) or isinstance(main[0], _LISTS):
            break
        found.append(main[0])
    return found


class RootHook:
    """Where the compiler traces it, it becomes the graph's first op."""

    def __init__(self, model: nn.Module | None) -> None:
        self.model = (lambda: None) if model is None else weakref.ref(model)
        with torch.inference_mode(False):  # an input of the graph, which then suits any model
            self._handle = torch.tensor(id(self), device="cpu")
        _HOOKS[id(self)] = self

    def begin(self, inputs: object, has_gradients: bool, *, is_compiled: bool) -> None:
        raise NotImplementedError

    def traced_inputs(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        return []

    def install(self, model: nn.Module) -> None:
        for module in entry_modules(model):
            module.register_forward_pre_hook(self, with_kwargs=True, prepend=True)
            _torch.reinsert_hooks(module)

    @_torch.never_compiled_alone
    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if is_dynamo_compiling():
            _begin_in_graph(self._handle, self.traced_inputs(args, kwargs), torch.is_grad_enabled())
        else:
            has_gradients = torch.is_grad_enabled() or _torch.in_function_forward()
            self.begin(dict(enumerate(args)) | kwargs, has_gradients, is_compiled=False)
