"""Every private torch API that spectp uses. A new torch release can only break this file."""

import sys
import types
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _foreach_utils, _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_dispatch_modes = _python_dispatch._disable_current_modes
tree_map_only: Any = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
no_torch_function_or_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
disabled_torch_function: Any = _C._disabled_torch_function_impl
torch_function_enabled: Callable[[], bool] = _C._is_torch_function_enabled
raw_requires_grad: Callable[[torch.Tensor], bool] = _C.TensorBase.requires_grad.__get__
profiler_enabled: Callable[[], bool] = _C._autograd._profiler_enabled
under_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
onednn_enabled: Callable[[], bool] = _C._get_mkldnn_enabled
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Any] = _C._current_autograd_node
# (x, table, indices, offsets, bags, 0): the dot product of each indexed row with its bag's row of x
dot_with_rows: Any = torch.ops.aten._embedding_bag_per_sample_weights_backward.default._op
grouped_mm: Any = torch._grouped_mm
_onednn_linear: Any = (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._linear_pointwise.default._op
)
# Lets views share, and writes bump, version counters again: dispatch runs with that off.
tracking_versions = partial(_C._SetExcludeDispatchKeyGuard, _C.DispatchKey.ADInplaceOrView, False)


def in_backward() -> bool:
    return graph_task() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def storage_id(tensor: torch.Tensor) -> int:
    return int(_C._storage_id(tensor))


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """No view, graph or other tensor refers to `tensor`'s memory."""
    storage = tensor.untyped_storage()
    return bool(
        _C.TensorBase._use_count(tensor) == 1 and _C._storage_Use_Count(storage._cdata) == 2
    )


def swap_contents(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """`tensor` keeps its identity and its hooks, and takes `other`'s data and class.

    Unlike `torch.utils.swap_tensors`, this accepts a tensor with views or weak references.
    """
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        hooks = getattr(tensor, name)
        if hooks is not None:
            setattr(tensor, name, hooks)  # attaches them to the new contents


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    _C.TensorBase.data.__set__(tensor, data)


def get_data(tensor: torch.Tensor) -> torch.Tensor:
    data: torch.Tensor = _C.TensorBase.data.__get__(tensor)
    return data


def restride_wrapper(wrapper: torch.Tensor, shape: Iterable[int], strides: Iterable[int]) -> None:
    with _C._DisableTorchDispatch(), _C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_.default(wrapper, list(shape), list(strides))


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(torch._debug_has_internal_overlap(tensor) == 0)


@cache
def written_arguments(op: Op) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that `op` writes to."""
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def op_name(op: Op) -> str:
    return op._schema.name.partition("::")[2]


def overload_name(op: Op) -> str:
    return op._overloadname


def overloads(op: Any) -> list[Op]:
    """The operators behind a packet, an overload or a custom op; none for a Python function."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, OpPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, Op) else []


@cache
def out_overload(op: Op) -> Op | None:
    """The twin of `op` that takes `out=`, if it has a CPU kernel of its own."""

    def arguments(overload: Op) -> list[str]:
        return [f"{one.type} {one.name}" for one in overload._schema.arguments]

    for twin in overloads(op.overloadpacket):
        if arguments(twin) == [*arguments(op), "Tensor out"]:
            return twin if _C._dispatch_has_kernel_for_dispatch_key(twin.name(), "CPU") else None
    return None


@cache
def is_composite(op: Op) -> bool:
    """Is `op` defined by other ops? Those only reach dispatch under inference mode."""
    if not _C._dispatch_has_kernel(op.name()):
        return False
    has = _C._dispatch_has_kernel_for_dispatch_key
    return bool(has(op.name(), "CompositeImplicitAutograd") and not has(op.name(), "CPU"))


def decompose(op: Op, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@cache
def without_override_check(function: Any) -> Any:
    """A copy of one of torch's Python functions that runs its body even on tensor subclasses."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def hidden_from_compiler(function: F) -> F:
    """Like `torch.compiler.disable`, but without importing the compiler or any cost a call."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True  # nor may it be inlined
    return function


def allow_foreach(*classes: type) -> None:
    """Lets optimizers and gradient clipping hand whole lists of these classes to one op."""
    for supported in (_optimizer_foreach_types, _foreach_utils._foreach_supported_types):
        supported.extend(classes)  # type: ignore[arg-type]


_library = torch.library.Library("aten", "IMPL")


def check_data_assignments(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Calls `check(target, value)` before `target.data = value` if either is a wrapper subclass."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, value: torch.Tensor) -> Any:
        check(target, value)
        with no_torch_function():
            return decompose(op, target, value)

    _library.impl(op, kernel, "PythonTLSSnapshot")


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which `module` keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def drop_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Removes the forward hooks and pre-hooks that are `unwanted`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if unwanted(hook)]:
            del hooks[key]


def in_function_forward() -> bool:
    """Gradients only look off there; reentrant checkpointing runs a model in one."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def share_members(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Makes `other`'s children, parameters and buffers `module`'s too, now and later."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(other)[name]


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def called_by_parameter() -> bool:
    """Was this function's caller called by `nn.Parameter(...)`?"""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return bool(_C._dispatch_keys(tensor).has(_C.DispatchKey.Python))


def requires_grad(tensor: torch.Tensor) -> bool:
    with no_torch_function():
        return raw_requires_grad(tensor)


def onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return _onednn_linear(x, weight, bias, "none", [], "")
