"""The tables that `spectp.ops` fills, and that the dispatcher and the planner read."""

from collections.abc import Callable
from typing import Any, TypeVar

from spectp import _torch
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.rules import Rule

F = TypeVar("F", bound=Callable[..., Any])
# Runs one op: (op, args, kwargs, the tensors among them) -> its result.
Step = Callable[[_torch.Op, Args, Kwargs, list[Any]], Any]

# ATen level. A rule takes the op's arguments and gives a Rule, or None to gather.
RULES: dict[_torch.Op, Callable[..., Rule | None]] = {}
# A handler takes the op and its arguments and gives a Step, or None to go on to the rule. Both are
# asked once for each signature: tensors' Metas, and every other argument but floats.
HANDLERS: dict[_torch.Op, Callable[..., Step | None]] = {}
# For whole families of ops: each takes an op and gives its handler or rule, or None.
HANDLER_FAMILIES: list[Callable[[_torch.Op], Callable[..., Step | None] | None]] = []
RULE_FAMILIES: list[Callable[[_torch.Op], Callable[..., Rule | None] | None]] = []

# Function level, above autograd. These get the function and its arguments, and may return
# NotImplemented. The rules are for functions that run whole on the shards.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
FUNCTION_RULES: dict[Any, Callable[..., Rule | None]] = {}

# What was derived from the tables, to be forgotten when a user changes them.
MEMOS: list[dict[Any, Any]] = []
MEMO_LIMIT = 16384


def new_memo() -> dict[Any, Any]:
    MEMOS.append({})
    return MEMOS[-1]


def remember(memo: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(memo) >= MEMO_LIMIT:
        memo.clear()
    memo[key] = value
    return value


def _registering(table: dict[Any, Any], keys: list[Any]) -> Callable[[F], F]:
    def register(entry: F) -> F:
        table.update(dict.fromkeys(keys, entry))
        return entry

    return register


def _functional_overloads(ops: tuple[Any, ...]) -> list[_torch.Op]:
    """A packet stands for its overloads, except those that write to an `out` argument."""
    overloads = (overload for op in ops for overload in _torch.overloads(op))
    return [op for op in overloads if all(i == 0 for i, _ in _torch.written_arguments(op))]


def rule_for(*ops: Any) -> Callable[[F], F]:
    return _registering(RULES, _functional_overloads(ops))


def handler_for(*ops: Any) -> Callable[[F], F]:
    return _registering(HANDLERS, _functional_overloads(ops))


def function_handler(*functions: Any) -> Callable[[F], F]:
    return _registering(FUNCTIONS, list(functions))


def function_rule(*functions: Any) -> Callable[[F], F]:
    return _registering(FUNCTION_RULES, list(functions))


def _find(op: _torch.Op, table: dict[Any, Any], families: list[Any]) -> Any:
    return table.get(op) or next(filter(None, (family(op) for family in families)), None)


def find_rule(op: _torch.Op, args: Args, kwargs: Kwargs) -> Rule | None:
    make = _find(op, RULES, RULE_FAMILIES)
    return make and make(*args, **kwargs)


def find_step(op: _torch.Op, args: Args, kwargs: Kwargs) -> Step | None:
    handler = _find(op, HANDLERS, HANDLER_FAMILIES)
    return handler and handler(op, *args, **kwargs)
