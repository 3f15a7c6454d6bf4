"""Replaces a library's function, wherever it has been imported, for the span of a context."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


def _rebind(old: Any, new: Any) -> None:
    for module in list(sys.modules.values()):
        names = vars(module) if isinstance(module, ModuleType) else {}
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


@contextmanager
def substituting(function: Callable[..., Any], replacement: Callable[..., Any]) -> Iterator[None]:
    """Calls `replacement(function, ...)` instead, also in modules imported meanwhile."""

    def substitute(*args: Any, **kwargs: Any) -> Any:
        return replacement(function, *args, **kwargs)

    try:
        _rebind(function, substitute)
        yield
    finally:
        _rebind(substitute, function)
