"""Makes the ranks of a tensor group leave transformers' `generate` at the same token.

A criterion such as `max_time` reads a rank's own clock. `generate` has no hook for that, and a rank
that has left cannot be called back, so the model object gets its own way to list the criteria.
"""

import weakref
from functools import cache
from typing import Any

from torch import Tensor, nn

from spectp.comm.process_group import ProcessGroup

_LISTER = "_get_stopping_criteria"
_BY_TOKENS = {"MaxLengthCriteria", "EosTokenCriteria", "StopStringCriteria", "ConfidenceCriteria"}


@cache
def _agreeing(kind: Any, pg: ProcessGroup) -> Any:
    class Agreeing(kind):
        def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
            done = super().__call__(*args, **kwargs)
            return pg.replica.all_reduce(done.int(), "max").to(done.dtype)

    return Agreeing


class _Lister:
    """Replaces the model's method that lists its stopping criteria, to make them collective."""

    def __init__(self, model: nn.Module, pg: ProcessGroup) -> None:
        self._model, self._pg = weakref.ref(model), pg

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lister, (self._model(), self._pg)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model()
        criteria = getattr(type(model), _LISTER)(model, *args, **kwargs)
        may_differ = any(type(one).__name__ not in _BY_TOKENS for one in criteria)
        if self._pg.replica.union("the start of generating", [may_differ])[0]:
            kind: Any = type(criteria)
            return _agreeing(kind, self._pg)(criteria)
        return criteria


def stop_together(module: nn.Module, pg: ProcessGroup | None) -> None:
    """Installs the shared stopping criteria, or with no group removes them."""
    if isinstance(vars(module).get(_LISTER), _Lister):
        del vars(module)[_LISTER]
    if pg is not None and hasattr(type(module), _LISTER):
        vars(module).setdefault(_LISTER, _Lister(module, pg))
