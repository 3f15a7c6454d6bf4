"""The private torch APIs that spectp uses, under public names.

After an upgrade of torch, look here first. spectp also depends on the names of some of torch's
functions (`call_stack.py`), on the protocols for tensor subclasses (`tensor/classes.py` and
`tensor/flattening.py`), and on the schemas of the ATen ops that have rules (`ops/`).
"""

import importlib
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch._decomp
from torch._C._dynamo import eval_frame
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor, maybe_get_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _foreach_utils, _python_dispatch, _pytree

from spectp import call_stack

F = TypeVar("F", bound=Callable[..., Any])
_C: Any = torch._C

Op = torch._ops.OpOverload
OpPacket = torch._ops.OpOverloadPacket
TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_dispatch_modes = _python_dispatch._disable_current_modes
tree_map_only: Any = _pytree.tree_map_only
tree_leaves = _pytree.tree_leaves
tree_map_with_path: Any = _pytree.tree_map_with_path
tree_leaves_with_path = _pytree.tree_leaves_with_path

make_wrapper: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunctionSubclass
no_torch_function_or_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
with_torch_function: Callable[[], AbstractContextManager[None]] = _C._EnableTorchFunction
disabled_torch_function: Any = _C._disabled_torch_function_impl
torch_function_enabled: Callable[[], bool] = _C._is_torch_function_enabled
# Unlike the property, this never enters `__torch_function__`.
requires_grad: Callable[[torch.Tensor], bool] = _C._any_requires_grad
profiler_enabled: Callable[[], bool] = _C._autograd._profiler_enabled
under_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
onednn_enabled: Callable[[], bool] = _C._get_mkldnn_enabled
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
_dispatch_mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
function_modes_enabled: Callable[[], bool] = _C._is_torch_function_mode_enabled
_no_dispatch = _C._DisableTorchDispatch
graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Any] = _C._current_autograd_node
# (x, table, indices, offsets, bags, 0): the dot product of each indexed row with its bag's row of x
dot_with_rows: Any = torch.ops.aten._embedding_bag_per_sample_weights_backward.default._op
PACKED_SEQUENCE_FUNCTIONS = torch._pack_padded_sequence, torch._pad_packed_sequence
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight
safe_softmax: Any = torch._safe_softmax
weight_norm: Any = torch._weight_norm
grouped_mm: Any = torch._grouped_mm
_onednn_linear: Any = (
    torch.backends.mkldnn.is_available() and torch.ops.mkldnn._linear_pointwise.default._op
)
# Dispatch runs with version tracking off. This turns it on, so that views share version counters
# and writes bump them.
tracking_versions = partial(_C._SetExcludeDispatchKeyGuard, _C.DispatchKey.ADInplaceOrView, False)


@contextmanager
def respecting_conj_and_neg() -> Iterator[None]:
    """Makes ops respect a view's conjugate and negative flags, which dispatch turns off."""
    guard, keys = _C._SetExcludeDispatchKeyGuard, _C.DispatchKey
    with guard(keys.Conjugate, False), guard(keys.Negative, False):
        yield


def set_conj_and_neg(tensor: torch.Tensor, views: Iterable[Op]) -> torch.Tensor:
    """Flags `tensor` as conjugated or negated, as that chain of view ops would."""
    names = [op_name(op) for op in views]
    for name, set_flag in (("_conj", _C._set_conj), ("_neg_view", _C._set_neg)):
        if names.count(name) % 2:
            set_flag(tensor, True)
    return tensor


def in_backward() -> bool:
    return graph_task() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Runs `callback` when the current backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def version_or_zero(tensor: torch.Tensor) -> int:
    """`tensor`'s version, or 0 for an inference tensor, which has no version counter."""
    return 0 if tensor.is_inference() else tensor._version


def with_version_of(data: torch.Tensor, counter: torch.Tensor) -> torch.Tensor:
    """An alias of the plain tensor `data`, whose writes bump `counter`'s version."""
    alias = counter.detach()
    set_data(alias, data)
    return alias


def in_leaf_node() -> bool:
    """Whether backward is at a leaf, whose hooks then run."""
    return hasattr(running_node(), "variable")


def is_accumulating() -> bool:
    """In a leaf's gradient hook: whether the gradient goes to `.grad`, not to `autograd.grad`."""
    try:
        return bool(_C._will_engine_execute_node(running_node()))
    except RuntimeError:  # which is how torch answers for a leaf under autograd.grad
        return False


def runs_whole_graph() -> bool:
    """In a node's backward: whether this is `backward()` without `inputs`, not `autograd.grad`."""
    return bool(torch.autograd._is_checkpoint_valid())


def total_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The 2-norm of all `tensors` together, in float32 even if they are in half precision."""
    wide = torch.float32 if all(tensor.itemsize < 4 for tensor in tensors) else None
    norms = torch._foreach_norm(tensors, 2, dtype=wide)
    return torch.stack([norm.float() for norm in norms]).norm()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    base = tensor._base
    return tensor if base is None else base


def storage_id(tensor: torch.Tensor) -> int:
    return int(_C._storage_id(tensor))


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """No view, graph, tensor, array, file or other process refers to `tensor`'s memory."""
    storage = tensor.untyped_storage()
    # torch cannot resize memory that it has borrowed, or has lent to NumPy.
    if not storage.resizable() or (tensor.is_cpu and storage.is_shared()):
        return False
    return has_one_reference(tensor) and bool(_C._storage_Use_Count(storage._cdata) == 2)


def has_one_reference(tensor: torch.Tensor) -> bool:
    """No view or graph refers to this tensor object."""
    return bool(_C.TensorBase._use_count(tensor) == 1)


def pack_int4(codes: torch.Tensor) -> torch.Tensor:
    """An int32 matrix of 4-bit codes, in the order that this processor's kernel reads."""
    return torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)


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


def swap_objects(a: torch.Tensor, b: torch.Tensor) -> None:
    """Exchanges two tensors' contents, classes and attributes. Hooks stay with the contents."""
    of_a, of_b = (type(a), vars(a)), (type(b), vars(b))
    # One statement, so that no exception can leave a tensor half swapped.
    a.__class__, a.__dict__, b.__class__, b.__dict__, _ = *of_b, *of_a, _C._swap_tensor_impl(a, b)


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    _C.TensorBase.data.__set__(tensor, data)


def get_data(tensor: torch.Tensor) -> torch.Tensor:
    data: torch.Tensor = _C.TensorBase.data.__get__(tensor)
    return data


def restride_wrapper(wrapper: torch.Tensor, shape: Iterable[int], strides: Iterable[int]) -> None:
    with _no_dispatch(), _C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.as_strided_.default(wrapper, list(shape), list(strides))


def share_version(wrapper: torch.Tensor, base: torch.Tensor) -> None:
    """Gives `wrapper`, which has no place in a graph, the version counter of the wrapper `base`."""
    with no_torch_function(), _no_dispatch(), _C._DisableFuncTorch(), torch.no_grad():
        if not (requires_grad(wrapper) or base.is_inference()):
            alias = torch.as_strided(base, wrapper.shape, wrapper.stride(), 0)
            variant = make_subclass(type(wrapper), alias)
            vars(variant).update(vars(wrapper))  # it gets the old contents, which may be in use
            _C._swap_tensor_impl(wrapper, variant)


def is_dense(tensor: torch.Tensor) -> bool:
    return bool(torch._debug_has_internal_overlap(tensor) == 0)


@cache
def written_arguments(op: Op) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that `op` writes to."""
    arguments = enumerate(op._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


def argument_names(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(op: Op, args: Iterable[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All the arguments of a call, by their names in `op`'s schema."""
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def op_name(op: Op) -> str:
    return op._schema.name.partition("::")[2]


_BINDINGS = {
    getattr(getattr(torch.ops.aten, name), overload): getattr(torch, name)
    for overload, names in (
        ("Tensor", "add sub mul div"),
        ("default", "neg cat clone detach t permute"),
        ("int", "transpose"),
    )
    for name in names.split()
}


def quickest_call(op: Any) -> Any:
    """The quickest way to call `op`. For the commonest, torch's function takes half the time."""
    return _BINDINGS.get(op) or (op._op if type(op) is Op else op)


def op_named(name: str) -> Op:
    return torch._library.utils.lookup_op(name)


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
    """The overload of `op` that takes `out=`, if it has a CPU kernel of its own."""

    def arguments(overload: Op) -> list[str]:
        return [f"{one.type} {one.name}" for one in overload._schema.arguments]

    for variant in overloads(op.overloadpacket):
        if arguments(variant) == [*arguments(op), "Tensor out"]:
            return (
                variant if _C._dispatch_has_kernel_for_dispatch_key(variant.name(), "CPU") else None
            )
    return None


@cache
def is_composite(op: Op, device: str = "cpu") -> bool:
    """Whether `op` decomposes into other ops on `device`. Such ops reach dispatch only under
    inference mode.
    """
    if not _C._dispatch_has_kernel(op.name()):
        return False
    has = _C._dispatch_has_kernel_for_dispatch_key
    key = _C._dispatch_key_for_device("cpu" if device == "meta" else device)
    return bool(has(op.name(), "CompositeImplicitAutograd") and not has(op.name(), key))


def decompose(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def decomposition(op: Op) -> Callable[..., Any]:
    """torch's own statement of `op` in simpler ops."""
    return torch._decomp.decomposition_table[op]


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
    vars(function)["_torchdynamo_disable"] = True
    return never_compiled_alone(function)


def never_compiled_alone(function: F) -> F:
    """The compiler may trace `function` as part of its caller, but makes no graph just for it."""
    frames: Any = eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def saved_by(node: Any, name: str) -> Any:
    """What an autograd node keeps under `name`. None if it has none, or must recompute it."""
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return getattr(node, f"_saved_{name}", None)


def saved_tensors_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks that are in force."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def replace_saved_tensors_hooks(pack: Any, unpack: Any) -> None:
    _C._autograd._pop_saved_tensors_default_hooks()
    _C._autograd._push_saved_tensors_default_hooks(pack, unpack)


def flex_attention_op() -> Any:
    """What `flex_attention` calls, with its mask as a tuple whose last item is the mask_mod."""
    return importlib.import_module("torch._higher_order_ops.flex_attention").flex_attention


def compiler_off() -> AbstractContextManager[Any]:
    is_loaded = "torch._dynamo" in sys.modules  # it takes a second to import
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def is_higher_order(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator)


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


@contextmanager
def meta_composites(kernels: dict[str, Any]) -> Iterator[None]:
    """Within the context, these ATen ops decompose into `kernels` on meta tensors."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradMeta")
        yield


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which forward makes them."""
    return int(_C._autograd._get_sequence_nr())


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def set_node_number(node: Any, number: int) -> None:
    node._set_sequence_nr(number)


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts in which `module` keeps its own parameters and buffers."""
    return module._parameters, module._buffers


def child_table(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def reinsert_hooks(module: torch.nn.Module) -> None:
    """Puts the hooks in their running order, in which torch 2.11's compile guards count them.

    Call it after registering a hook with `prepend=True`.
    """
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        ordered = list(hooks.items())
        hooks.clear()
        hooks.update(ordered)


def drop_hooks(module: torch.nn.Module, unwanted: Callable[[Any], bool]) -> None:
    """Removes the forward hooks and pre-hooks that are `unwanted`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if unwanted(hook)]:
            del hooks[key]


def all_parameters(module: torch.nn.Module) -> list[Any]:
    """`parameters()`, several times as fast. A shared one is listed wherever it is held."""
    modules, seen, found = [module], {id(module)}, list[Any]()
    for one in modules:
        found += one._parameters.values()
        for child in one._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return [parameter for parameter in found if parameter is not None]


def in_function_forward() -> bool:
    """True inside `Function.forward`, where grad mode is off although a backward may follow.

    Reentrant checkpointing runs a model there.
    """
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def share_members(module: torch.nn.Module, other: torch.nn.Module) -> None:
    """Makes `other`'s children, parameters and buffers `module`'s too, now and later."""
    for name in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(module)[name] = vars(other)[name]


def is_compiled_wrapper(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def example_view(traced: torch.Tensor) -> torch.Tensor:
    """A meta tensor with the sizes, strides and offset that `traced` has in this call."""

    def example(size: Any) -> int:
        return size if isinstance(size, int) else size.node.hint or 0

    shape, strides = list(map(example, traced.shape)), list(map(example, traced.stride()))
    with no_dispatch_modes():
        memory = torch.empty(0, dtype=traced.dtype, device="meta")
        offset = example(traced.storage_offset())
        return memory.set_(memory.untyped_storage(), offset, shape, strides)


def graph_draws_from_python() -> bool:
    """While dynamo traces: whether the graph so far uses numbers from Python's `random`."""
    translator = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator
    return bool(translator.current_tx().output.random_calls)


def is_in_bad_fork(device_module: Any) -> bool:
    """Whether this process was forked from one that had initialised the device's driver."""
    return bool(getattr(device_module, "_is_in_bad_fork", bool)())


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is plain or fake, rather than a subclass with its own dispatch."""
    return is_traced(tensor) or not _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


@contextmanager
def making_subclasses(replacement: Callable[..., Any]) -> Iterator[None]:
    """A context in which `replacement(cls, data, requires_grad)` makes parameter subclasses."""
    # Meta ops would import dynamo during the patch, and dynamo must find the original function.
    importlib.import_module("torch._dynamo")
    name, outer = "_make_subclass", vars(torch.Tensor).get("_make_subclass")
    setattr(torch.Tensor, name, staticmethod(replacement))
    try:
        yield
    finally:  # the original is inherited, so only a nested context has something to put back
        delattr(torch.Tensor, name) if outer is None else setattr(torch.Tensor, name, outer)


def is_inference(tensor: torch.Tensor) -> bool:
    with no_torch_function():
        return tensor.is_inference()


def are_views_of(base: torch.Tensor, results: Any) -> bool:
    return all(storage_id(result) == storage_id(base) for result in tree_leaves(results))


def is_transformed(counting_modes: bool = True) -> bool:
    """Whether torch.func, forward AD or a dispatch mode must see a function's ATen ops."""
    is_in_mode = counting_modes and _dispatch_mode_count() > 0
    return is_in_mode or under_functorch() or forward_ad._current_level >= 0


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The hooks that `register_hook` has put on `tensor`, in the order in which they run."""
    return tensor._backward_hooks or {}


def post_accumulate_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    with no_torch_function():
        return tensor._post_accumulate_grad_hooks or {}


def remove_function_modes(kind: type) -> None:
    """Takes the modes of this class off the stack, wherever they are in it."""
    modes = [torch.overrides._pop_mode() for _ in range(_C._len_torch_function_stack())]
    for mode in reversed(modes):
        if not isinstance(mode, kind):
            torch.overrides._push_mode(mode)


def own_property(name: str, on_set: Callable[[Any], None] | None = None) -> Any:
    """A tensor's attribute, without the trip through `__torch_function__`."""
    native = getattr(_C.TensorBase, name)

    def directly(method: Any, then: Callable[[Any], None] | None = None) -> Any:
        def access(*args: Any) -> Any:
            with no_torch_function():
                result = method(*args)
            return result if then is None else then(args[1])

        return never_compiled_alone(access)

    setter = directly(native.__set__, on_set)
    return property(directly(native.__get__), setter, directly(native.__delete__))


def node_class(function: type[torch.autograd.Function]) -> type:
    return function._backward_cls


def applier(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python half, which is there for torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def onednn_has(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for this half-precision dtype on this processor."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def onednn_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    return _onednn_linear(x, weight, bias, "none", [], "")


# What torch.compile needs.

_FACTORIES = ("zeros", "ones", "empty", "full")
_ours = torch.library.Library("spectp", "DEF")


def define_effect(schema: str, kernel: Any, fake: Any) -> Any:
    """An op that compiled graphs run exactly once, in the order in which it was traced."""

    def traced(*args: Any) -> Any:
        around_compiling(_caching_effects)
        return fake(*args)

    op = define_op(schema, kernel, traced)
    _ours._register_effectful_op(op.name(), EffectType.ORDERED)
    if not any("Tensor" in str(argument.type) for argument in op._schema.arguments[1:]):
        _skip_dispatcher(op, kernel)
    return op


@contextmanager
def _caching_effects() -> Iterator[None]:
    """Lets torch cache graphs with effects, which it avoids because they may hold objects.

    Ours hold none.
    """
    with_effects = importlib.import_module("torch._higher_order_ops.effects").with_effects
    before, with_effects._cacheable = with_effects._cacheable, True
    try:
        yield
    finally:
        with_effects._cacheable = before


@cache
def _callbacks(context: Callable[[], AbstractContextManager[object]]) -> tuple[Any, Any]:
    stack = ExitStack()
    return lambda *_: stack.enter_context(context()), lambda *_: stack.close()


def around_compiling(context: Callable[[], AbstractContextManager[object]]) -> None:
    """While tracing: enters `context` for the rest of this compilation, and for each later one."""
    if torch._guards.TracingContext.try_get() is None:
        return
    handler, (start, end) = (
        importlib.import_module("torch._dynamo").callback_handler,
        _callbacks(context),
    )
    if start not in handler.start_callbacks:  # resetting the compiler drops them
        handler.register_start_callback(start)
        handler.register_end_callback(end)
        start()


def keep_out_of_cuda_graphs(*ops: Op) -> None:
    """While tracing: has Inductor capture the graph in parts, around `ops`.

    The tag `cudagraph_unsafe` would not do, since Inductor does not see it on an effect.
    """
    listed = importlib.import_module("torch._inductor.config").custom_should_partition_ops
    listed += [op.name() for op in ops if op.name() not in listed]


def define_op(schema: str, kernel: Any, fake: Any) -> Any:
    """An op that compiled graphs call as it is. Autograd passes it by."""
    name = _ours.define(schema)
    _ours.impl(name, hidden_from_compiler(kernel), "CompositeExplicitAutograd")
    _ours.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"spectp::{name}", fake, lib=_ours)
    return getattr(torch.ops.spectp, name).default


def _skip_dispatcher(op: Op, kernel: Callable[..., torch.Tensor]) -> None:
    """Has `op`, whose only tensor is its first argument, call `kernel` directly on a plain one.

    A compiled graph would otherwise go from Python to torch's dispatcher and back for each call.
    """
    dispatched = op._op

    @hidden_from_compiler
    def call(tensor: torch.Tensor, *args: object, **kwargs: object) -> object:
        is_direct = type(tensor) is torch.Tensor and not (tensor.is_meta or is_transformed())
        return (kernel if is_direct else dispatched)(tensor, *args, **kwargs)

    op._op = call


def define_linear(name: str, kernel: Any) -> Any:
    """`define_op` for a kernel that takes what `F.linear` takes, and gives a contiguous result."""
    return define_op(
        f"{name}(Tensor x, Tensor weight, Tensor? bias=None) -> Tensor",
        kernel,
        lambda x, weight, bias=None: x.new_empty(*x.shape[:-1], weight.shape[0]),
    )


def define_composite(schema: str, kernel: Callable[..., Any]) -> Any:
    """An op that dynamo records as it is, and that AOTAutograd traces through."""
    name = _ours.define(schema)
    _ours.impl(name, hidden_from_compiler(kernel), "CompositeImplicitAutograd")
    return getattr(torch.ops.spectp, name).default


def native_sum(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """An all-reduce by torch's own op for graphs, which Inductor schedules and allocates for."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor, "sum", group))


def native_gather(tensor: torch.Tensor, count: int, group: str) -> torch.Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(tensor, count, group))


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether this is one of the compiler's fake tensors, which may have symbolic sizes."""
    return type(tensor) is not torch.Tensor and isinstance(tensor, (FakeTensor, FunctionalTensor))


def is_functionalized(tensor: torch.Tensor) -> bool:
    """Whether AOTAutograd is tracing `tensor`. It builds the graph; dynamo only follows shapes."""
    return isinstance(tensor, FunctionalTensor)


def compiler_is_running() -> bool:
    return torch._guards.CompileContext.try_get() is not None


def graph_has_gradients() -> bool:
    """Whether the graph being traced has a backward. Grad mode cannot tell, as it is off in ops."""
    context = torch._guards.TracingContext.try_get()
    found = context and context.global_context.global_state.get("grad_enabled")
    return not found or bool(found[1])


def guard_or_false(condition: Any) -> bool:
    """`bool`, except that it is false where it depends on a size that only the data tells."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def statically_known_true(condition: Any) -> bool:
    """`bool`, except that it is false where it depends on a symbolic size. It adds no guard."""
    if type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def require(condition: Any) -> None:
    """Tells the compiler a fact about symbolic sizes."""
    torch._check(condition)


@contextmanager
def shapes_only(like: torch.Tensor, sizes: Any) -> Iterator[None]:
    """For ops on meta tensors, which no mode should see, with `sizes` from `like`'s trace, if any.

    Arithmetic on symbolic sizes must be traced. The ops are then left in the graph as dead code.
    """
    is_symbolic = is_traced(like) and any(isinstance(n, torch.SymInt) for n in tree_leaves(sizes))
    modes: Any = maybe_get_fake_mode(like) if is_symbolic else no_dispatch_modes()
    with no_torch_function_or_modes(), modes:
        yield


_SWAPPERS = torch.nn.Module._apply, torch.nn.utils.parametrize._maybe_set


class UnflattenMethod(classmethod):
    """A `__tensor_unflatten__` that `Module.to` and parametrizations do not find.

    They would swap a parameter that has one for a new object: that drops its hooks and attributes,
    and fails while a graph or a weak reference holds it. Without one, they change it in place.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is not None and call_stack.is_called_by(*_SWAPPERS, within=6):
            raise AttributeError("__tensor_unflatten__")
        return super().__get__(instance, owner)


def is_new_in_graph(tensor: torch.Tensor) -> bool:
    """Whether `tensor`, the first argument of the op being traced, is an unused factory result."""
    node: Any = call_stack.node_being_traced()
    if node is None or not is_functionalized(tensor):
        return False
    made = node.args[0]
    name = getattr(made.target, "__name__", made.target) if made.op.startswith("call") else ""
    earlier = (user for user in made.users if user < node)
    is_untouched = not any(isinstance(u.meta.get("example_value"), torch.Tensor) for u in earlier)
    return is_untouched and name.removeprefix("new_").removesuffix("_like") in _FACTORIES


def map_incoming_gradients(change: Callable[[Any], Any]) -> None:
    """Within a compiled graph's forward: passes the gradients for its backward through `change`.

    Hooks cannot do this. They run before autograd makes plain zeros for the unused outputs.
    """
    node = call_stack.context_of_function()
    kind: Any = getattr(node, "_forward_cls", None)
    if hasattr(kind, "maybe_subclass_metadata") and "_forward_cls" not in vars(node):
        vars(node)["_forward_cls"] = _with_changed_gradients(kind, change)


def _with_changed_gradients(function: Any, change: Callable[[Any], Any]) -> Any:
    if "_spectp_subclass" not in vars(function):

        def backward(ctx: Any, *grads: Any) -> Any:
            return function.backward(ctx, *tree_map_only(torch.Tensor, change, grads))

        members = {"backward": staticmethod(hidden_from_compiler(backward))}
        function._spectp_subclass = type(function.__name__, (function,), members)
    return function._spectp_subclass
