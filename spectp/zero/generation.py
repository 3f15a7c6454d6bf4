"""Keeps a data rank inside `generate` until the others have finished too.

They still need its shards and its experts. Outside, it might enter a collective of the user's own,
in which it would serve nobody.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn


class _Generate:
    """Stands in for a model's `generate`, and calls `wait` before it returns."""

    def __init__(self, model: nn.Module, wait: Callable[[], None]) -> None:
        self._model, self._wait = weakref.ref(model), wait

    def __reduce__(self) -> tuple[Any, ...]:
        return _Generate, (self._model(), self._wait)

    @property
    def __wrapped__(self) -> Any:
        """The model's own method, whose signature `inspect` then shows."""
        model: Any = self._model()
        return type(model).generate.__get__(model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.__wrapped__(*args, **kwargs)
        self._wait()
        return result


def wait_after_generating(module: nn.Module, wait: Callable[[], None] | None) -> None:
    """Has `module.generate`, if there is one, call `wait` before it returns. None undoes that."""
    if isinstance(vars(module).get("generate"), _Generate):
        del vars(module)["generate"]
    if wait is not None and callable(getattr(type(module), "generate", None)):
        vars(module).setdefault("generate", _Generate(module, wait))
