"""The autograd hooks through which the engine sees a parameter's gradient."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from spectp import _torch
from spectp.tensor.boundaries import PartialGradientHook
from spectp.tensor.wrapper import assemble, layout_of, order_of, stored
from spectp.zero.param_state import ParamState, Sync
from spectp.zero.reducer import Reducer


class EndOfBackward:
    """Autograd calls this when a backward pass ends, and drops it uncalled if the pass fails."""

    def __init__(self, ended: Callable[[], None], failed: Callable[[], None]) -> None:
        self._ended, self._failure = ended, weakref.finalize(self, failed)

    def __call__(self) -> None:
        try:
            self._ended()
            self._failure.detach()
        finally:
            self._failure()  # a traceback would keep this object alive


class BeforeAccumulating(PartialGradientHook):
    """Prepares `.grad` to be added to, and turns a context rank's part into an own gradient."""

    def __init__(
        self, state: ParamState, reducer: Reducer, join_backward: Callable[[ParamState], None]
    ) -> None:
        self._state, self._reducer, self._join_backward = state, reducer, join_backward

    def takes_partial(self, grad: Tensor) -> bool:
        # In float16, the product in `__call__` could overflow where the sum does not.
        is_usual = grad.dtype != torch.float16 and not torch.is_grad_enabled()
        return is_usual and _torch.is_accumulating()

    @_torch.hidden_from_compiler
    def __call__(self, grad: Tensor | None) -> Tensor | None:
        state = self._state
        self._join_backward(state)
        if not state.is_alive or not _torch.is_accumulating():
            return None
        self._reducer.before_accumulating(state)
        hooks = _torch.post_accumulate_hooks(state.parameter)
        for key, hook in hooks.items():
            if not isinstance(hook, AfterAccumulating | _Deferred):
                hooks[key] = _Deferred(hook, state)
        if grad is None or not (layout := layout_of(grad)).partial:
            return None
        # Buckets average over the context ranks, whose parts must be summed.
        return assemble(stored(grad) * state.pg.mesh.cp, layout.summed, state.pg, order_of(grad))


class AfterAccumulating:
    def __init__(self, state: ParamState, reducer: Reducer) -> None:
        self._state, self._reducer = state, reducer

    @_torch.hidden_from_compiler
    def __call__(self, parameter: Tensor) -> None:
        self._reducer.after_accumulating(self._state)


class _Deferred:
    """Replaces a user's post-accumulate hook, which `run_deferred_hooks` calls later.

    Such a hook may step an optimizer, so it must see the reduced gradient. Only at the end of
    backward is it certain that no other data rank will add to that.
    """

    def __init__(self, hook: Callable[[Tensor], None], state: ParamState) -> None:
        self.hook, self._state = hook, state

    def __call__(self, parameter: Tensor) -> None:
        if not self._state.is_syncing:
            self.hook(parameter)


def run_deferred_hooks(state: ParamState) -> None:
    """Runs them on every rank, also on one that has not used the parameter."""
    if state.is_alive and state.settings.sync is not Sync.NONE:
        for hook in list(_torch.post_accumulate_hooks(state.parameter).values()):
            if not isinstance(hook, AfterAccumulating):
                (hook.hook if isinstance(hook, _Deferred) else hook)(state.parameter)


def restore_deferred_hooks(parameter: Tensor) -> None:
    hooks = _torch.post_accumulate_hooks(parameter)
    hooks.update({key: hook.hook for key, hook in hooks.items() if isinstance(hook, _Deferred)})
