"""The path of an op. It has two entrances, which both look a recipe up and run it.

`call` stands above autograd, and takes the functions that have a rule there. Any other function is
left to torch, which records it and breaks it into ATen ops. Those arrive at `run`, where an op
without a rule gathers, which is always right.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, is_grad_enabled

from spectp import _torch
from spectp.errors import ShardError
from spectp.spec.mesh import EP
from spectp.tensor import (
    mixed_precision,
    own_experts,
    saved_tensors,
    special_ops,
    traded_view,
    unshard,
)
from spectp.tensor.arguments import (
    Args,
    Kwargs,
    OpLike,
    map_tensors,
    tensor_arguments,
    with_tensors,
    writes_in_place,
    written_tensors,
)
from spectp.tensor.boundaries import full_tensor, reduce_partial
from spectp.tensor.data_operands import agreed_operands, optimizer_steps
from spectp.tensor.fallback import gathering_for, run_gathered
from spectp.tensor.host_ops import run_on_host
from spectp.tensor.keys import find
from spectp.tensor.lazy_view import placeholders
from spectp.tensor.offload import is_offloaded
from spectp.tensor.recipes import OnShards, Recipe, Views, ViewShortcut
from spectp.tensor.rules import (
    RULES,
    USER_RULES,
    Entry,
    Level,
    Relation,
    Rule,
    entry_for,
    methods,
    users_rule_aten,
)
from spectp.tensor.shared_input import shared_input
from spectp.tensor.view_solver import solve_view
from spectp.tensor.whole_matrices import whole_operands
from spectp.tensor.wrapper import (
    Composite,
    Sharded,
    group_of,
    is_lazy,
    layout_of,
    link_view,
    stored,
)

_ATEN, _FUNCTION, _SHORTCUT = Level
# These call other functions, or users' code, that must find __torch_function__ switched on.
_REENTERED = {
    Tensor.backward,
    torch.autograd.backward,
    torch.autograd.grad,
    F.multi_head_attention_forward,
}
# These compute nothing from their plain arguments, or hand one back.
_PASSIVE = frozenset(
    "__get__ __set__ __delete__ __hash__ to type_as view_as reshape_as expand_as broadcast_tensors "
    "atleast_1d atleast_2d atleast_3d meshgrid register_hook register_post_accumulate_grad_hook "
    "requires_grad_ retain_grad is_floating_point is_complex numel stride is_contiguous "
    "element_size _has_compatible_shallow_copy_type".split()
)
_CASTS = {Tensor.to, Tensor.type_as, *(getattr(Tensor, name).__get__ for name in ("T", "mT"))}
_SLICING = {*methods("__getitem__ narrow tensor_split"), torch.narrow, torch.tensor_split}


@_torch.hidden_from_compiler
def call(function: OpLike, args: Args, kwargs: Kwargs, native: OpLike | None = None) -> Any:
    """Runs a torch function above autograd.

    `native` is what torch would have run, if that is not `function` itself.
    """
    entry = RULES.get(function)
    is_recorded = is_grad_enabled() or _torch.any_autocast() or _torch.is_transformed()
    level = entry[1] if entry else _ATEN
    if not is_recorded and level is not _ATEN and (level is _SHORTCUT or not unshard.in_model()):
        recipe, shards, named = find(_function_recipe, function, args, kwargs, True)
        if recipe is not None and type(recipe) is not Recipe:
            return recipe.run(args, kwargs, shards, named)
    if is_recorded:
        saved_tensors.wrap_hooks()
    for tensor in (tensors := tensor_arguments(args, kwargs)):
        if isinstance(tensor, Sharded) and tensor._viewed is not None:
            link_view(tensor)
    if function in _REENTERED:
        results = _torch.without_override_check(function)(*args, **kwargs)
        return _torch.tree_map_only(Sharded, reduce_partial, results)
    if kwargs.get("out") is not None and function not in USER_RULES:
        return special_ops.call_with_out(function, args, kwargs)
    if unshard.in_model() and (_first_operand(function) == 0 or function in _CASTS):
        if own_experts.computing and any(layout_of(tensor).on(EP) for tensor in tensors):
            return own_experts.call(function, args, kwargs)
        if mixed_precision.is_product_under_autocast(function):
            return mixed_precision.with_lazy_casts(call, function, args, kwargs, native)
        with _torch.no_torch_function():
            tensors = mixed_precision.in_compute_dtype(function, tensors)
        args, kwargs = with_tensors(args, kwargs, tensors)
    has_rule = level is _FUNCTION and not _torch.under_functorch()
    if has_rule and (recipe := find(_function_recipe, function, args, kwargs)[0]):
        return reduce_partial(recipe.record(args, kwargs))
    with _torch.no_torch_function():
        if entry is None and _first_operand(function) is None:
            return function(*args, **kwargs)
        result = through_aten(native or function, args, kwargs, tensors)
    return (
        reduce_partial(result)
        if isinstance(result, Sharded) and result._meta.layout.partial
        else result
    )


def call_with_others(function: OpLike, others: set[type], args: Args, kwargs: Kwargs) -> Any:
    """Runs a function that also has another library's tensor class among its arguments.

    Such a class knows the function, but perhaps not its ATen ops, so it gets whole tensors.
    """
    if any(issubclass(kind, Composite | own_experts.OwnExperts) for kind in others):
        return NotImplemented
    if _first_operand(function) != 0 or not any(map(_torch.dispatches, others)):
        return call(function, args, kwargs)
    with gathering_for(function, tensor_arguments(args, kwargs)):
        args, kwargs = map_tensors(full_tensor, args, kwargs)
    return function(*args, **kwargs)


@_torch.hidden_from_compiler
def run(op: _torch.Op, args: Args, kwargs: Kwargs) -> Any:
    """Runs an ATen op below autograd."""
    recipe, shards, named = find(_aten_recipe, op, args, kwargs)
    if torch.is_inference_mode_enabled() and op.is_view and not _torch.is_inference(args[0]):
        # The view of a normal tensor is normal, or the two could not share a version counter.
        with torch.inference_mode(False), torch.no_grad():
            return recipe.run(args, kwargs, shards, named)
    return recipe.run(args, kwargs, shards, named)


@lru_cache(maxsize=4096)
def _first_operand(function: OpLike) -> int | None:
    """The position of the first argument that `function` only reads; None if it reads none."""
    name = getattr(function, "__name__", "").partition(".")[0]
    return None if name in _PASSIVE else int(writes_in_place(function))


def through_aten(
    function: OpLike, args: Args, kwargs: Kwargs, tensors: list[Tensor] | None = None
) -> Any:
    """Leaves `function` to torch, with plain gradients for plain operands."""
    if not is_grad_enabled():
        return function(*args, **kwargs)
    for tensor in (tensors := tensors or tensor_arguments(args, kwargs)):
        if not isinstance(tensor, Sharded) and tensor.requires_grad:
            args, kwargs = _with_shared_inputs(function, args, kwargs, tensors)
            break
    result = function(*args, **kwargs)
    if function in _SLICING:
        special_ops.note_slices(tensors[0], result)
    return result


def _with_shared_inputs(
    function: OpLike, args: Args, kwargs: Kwargs, tensors: list[Any]
) -> tuple[Args, Kwargs]:
    is_split = any(layout_of(tensor).is_model_parallel for tensor in tensors)
    if not is_split or "out" in kwargs or _torch.under_functorch():
        return args, kwargs
    pg, first = group_of(*tensors), len(tensor_arguments(args[: _first_operand(function) or 0], {}))
    read = [t if isinstance(t, Sharded) else shared_input(t, pg) for t in tensors[first:]]
    return with_tensors(args, kwargs, tensors[:first] + read)


def are_model_parallel(tensors: list[Tensor]) -> bool:
    """Whether some of `tensors` are split over tensor or context ranks, all on one mesh."""
    meshes = {t._meta.pg.mesh for t in tensors if isinstance(t, Sharded)}
    return len(meshes) == 1 and any(layout_of(tensor).is_model_parallel for tensor in tensors)


def holds_its_value(tensor: Tensor) -> bool:
    """Whether `tensor` is plain, or has a shard that needs no gathering or summing first."""
    if not isinstance(tensor, Sharded):
        return tensor.layout is torch.strided and _torch.is_ordinary(tensor)
    return not (
        tensor._meta.is_lazy or tensor._meta.layout.partial or layout_of(tensor).is_data_parallel
    )


def recipe_from(
    answer: Relation | Recipe | OpLike | None, op: Any, args: Args, kwargs: Kwargs, level: Level
) -> Recipe | None:
    """Solves what the registry has answered. None if that cannot be done on these layouts."""
    if not isinstance(answer, Relation):
        return Recipe(answer) if callable(answer) else answer
    tensors, is_aten = tensor_arguments(args, kwargs), level is _ATEN
    if not isinstance(answer, Rule):
        if len(tensors) > 1:  # a size or an index that only its data tells
            return None
        whole, results = placeholders(op, args[0], args[1:], kwargs)
        if not is_aten and results is whole:
            return ViewShortcut(op, [], None)
        if not is_aten and not _torch.are_views_of(whole, results):
            return None
        solved = solve_view(answer, args[0]._meta, results)
        if (traded := traded_view.layout_for(answer, args[0]._meta, results, solved)) is not None:
            return Recipe(partial(traded_view.defer, op, traded)) if is_aten else None
        return solved and (Views if is_aten else ViewShortcut)(op, *solved)
    written = [] if level is _FUNCTION else written_tensors(op, args, kwargs)
    if not answer.fits([tensor.shape for tensor in tensors]) or len(written) > 1:
        return None
    if not is_aten and not are_model_parallel(tensors):
        return None
    target = next(i for i, t in enumerate(tensors) if t is written[0]) if written else None
    recipe = OnShards(op, answer, tensors, target, is_aten)
    if target is not None and (recipe.moves[target] is not None or recipe.solution.summed):
        return None
    if level is _FUNCTION and (recipe.is_idle or not all(map(holds_its_value, tensors))):
        return Recipe(lambda *args, **kwargs: recipe.record(args, kwargs))
    return recipe


def _function_recipe(function: OpLike, args: Args, kwargs: Kwargs) -> Recipe | None:
    """Makes the recipe for a function above autograd. None leaves the function to torch."""
    answer, level = RULES[function]
    if kwargs.get("out") is not None and function not in USER_RULES:
        return None
    if level is not _SHORTCUT:
        return recipe_from(answer(function, *args, **kwargs), function, args, kwargs, level)
    tensors = tensor_arguments(args, kwargs)
    if (
        "out" in kwargs
        or users_rule_aten()
        or not all(map(holds_its_value, tensors))
        or any(_torch.is_traced(stored(t)) for t in tensors)
    ):
        return None
    try:
        return recipe_from(answer(function, *args, **kwargs), function, args, kwargs, level)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return None  # torch raises its own error for bad arguments


def _aten_recipe(op: _torch.Op, args: Args, kwargs: Kwargs) -> Recipe:
    """Makes the recipe for an ATen op. The cases that no rule describes come first."""
    tensors = tensor_arguments(args, kwargs)
    if "c10d" in op.namespace:
        raise ShardError(
            "torch.distributed's collectives do not take sharded tensors: pass them "
            "spectp.local_tensor(t) or spectp.full_tensor(t)"
        )
    if _torch.is_composite(op, tensors[0].device.type):
        return Recipe(partial(_torch.decompose, op))
    if torch.Tag.inplace_view in op.tags:
        return Recipe(partial(special_ops.change_view, op))
    if any(map(is_lazy, tensors)):
        return Recipe(partial(special_ops.run_on_lazy_views, op))
    meshes = {t._meta.pg.mesh for t in tensors if isinstance(t, Sharded)}
    if len(meshes) > 1 or any(tensor.is_sparse for tensor in tensors):
        return Recipe(partial(run_gathered, op))
    if any(map(unshard.is_zero_sharded, tensors)):
        return Recipe(partial(_run_on_zero_shards, op))
    return registered_recipe(op, args, kwargs)


def registered_recipe(
    op: Any, args: Args, kwargs: Kwargs, lookup: Callable[[OpLike], Entry | None] = entry_for
) -> Recipe:
    """The recipe from `op`'s rule. Without one, a view becomes lazy and any other op gathers."""
    entry = lookup(op)
    recipe = entry and recipe_from(entry.answer(op, *args, **kwargs), op, args, kwargs, _ATEN)
    otherwise = special_ops.defer_view if special_ops.is_view(op) else run_gathered
    return recipe or Recipe(partial(otherwise, op))


def _run_on_zero_shards(op: _torch.Op, /, *args: Any, **kwargs: Any) -> Any:
    tensors = tensor_arguments(args, kwargs)
    if unshard.must_unshard(op, tensors, written := written_tensors(op, args, kwargs)):
        if optimizer_steps and not (written or op.is_view) and (whole := whole_operands(tensors)):
            args, kwargs = with_tensors(args, kwargs, whole)
            return op(*args, **kwargs)
        tensors = [unshard.unsharded_view(t) if unshard.is_zero_sharded(t) else t for t in tensors]
        args, kwargs = with_tensors(args, kwargs, tensors)
        return special_ops.run_on_lazy_views(op, *args, **kwargs)
    if written and (agreed := agreed_operands(op, tensors, written)) is not tensors:
        args, kwargs = with_tensors(args, kwargs, agreed)
    if any(map(is_offloaded, tensors)):
        return run_on_host(_run_registered, op, args, kwargs)
    return _run_registered(op, args, kwargs)


def _run_registered(op: _torch.Op, args: Args, kwargs: Kwargs) -> Any:
    recipe, shards, named = find(registered_recipe, op, args, kwargs)
    return recipe.run(args, kwargs, shards, named)
