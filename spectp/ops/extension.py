"""`register_op`: users' rules go into the same registry as ours."""

import inspect
import marshal
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from spectp import _torch
from spectp.errors import ShardError
from spectp.ops.patterns import pattern_rule
from spectp.tensor import dispatch
from spectp.tensor.arguments import OpLike, tensor_arguments
from spectp.tensor.dispatch import through_aten
from spectp.tensor.keys import RECIPES, find
from spectp.tensor.rules import RULES, USER_RULES, Entry, Level, entry_for
from spectp.tensor.wrapper import Sharded


def register_op(op: Callable[..., Any], pattern: str | None = None) -> Callable[..., Any]:
    """Teaches spectp to run an op on shards, so that it no longer gathers the op's inputs.

    Args:
        op: A torch function, an operator, a custom op or a plain Python function.
        pattern: How the dims relate, with one term for each tensor argument and each result. Dims
            of one name are split alike, `_` is a dim that must stay whole, and `...` stands for
            broadcast dims. The op must sum over any dim that no result has.

    Returns:
        With a pattern, the function to call: `op` itself, or for a plain Python function a wrapper
        around it. Without one, a decorator for a handler, which gets the op's arguments as they
        are, sharded ones included, and returns its result.

    Example:
        >>> register_op(torch.ops.my.scale_rows, "rows cols, rows -> rows cols")
    """
    if not callable(op):
        raise ShardError(f"register_op takes a function or an operator, not {op!r}")
    if pattern is None:
        return partial(_register_handler, op)
    rule = pattern_rule(pattern)
    _register(op, pattern, lambda key: rule)

    def sharded_op(*args: Any, **kwargs: Any) -> Any:
        tensors = tensor_arguments(args, kwargs)
        if any(isinstance(tensor, Sharded) for tensor in tensors):
            return dispatch.call(op, args, kwargs)
        if torch.overrides.has_torch_function(tensors):  # the planner is tracing
            return torch.overrides.handle_torch_function(op, tensors, *args, **kwargs)
        return op(*args, **kwargs)

    # The compiler would trace into a Python function, and past its pattern.
    return op if _torch.overloads(op) else torch.compiler.allow_in_graph(sharded_op)


def _register(op: OpLike, description: str, answer_for: Callable[[Any], Any]) -> None:
    overloads = _torch.overloads(op)
    keys: list[OpLike] = [op, *overloads, *(overload.overloadpacket for overload in overloads)]
    for key in keys:
        RULES[key], USER_RULES[key] = Entry(answer_for(key), Level.FUNCTION), description
    RECIPES.clear()


def _register_handler(op: OpLike, handler: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `handler` the answer for `op`. If it calls `op` itself, the earlier rule applies."""
    running, unnamed = threading.local(), partial(handler)  # torch's names say what an op writes

    def answer_for(key: Any) -> Any:
        make = partial(dispatch.registered_recipe, lookup={key: entry_for(key)}.get)

        def run(*args: Any, **kwargs: Any) -> Any:
            if vars(running):  # the handler has called its own op, which arrives below autograd
                recipe, shards, named = find(make, key, args, kwargs)
                return recipe.run(args, kwargs, shards, named)
            running.is_set = True
            try:
                result = through_aten(unnamed, args, kwargs)
                return through_aten(key, args, kwargs) if result is NotImplemented else result
            finally:
                del running.is_set

        return lambda *_, **__: run

    code = getattr(inspect.unwrap(handler), "__code__", None)
    _register(op, marshal.dumps(code).hex() if code else repr(handler), answer_for)
    return handler
