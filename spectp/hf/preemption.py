"""Has a Trainer save a checkpoint and stop, on all ranks, when any of them gets SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import transformers

from spectp.errors import warn_once
from spectp.runtime.stop_signals import StopSignals, any_rank


class _SaveAndStop(transformers.TrainerCallback):
    """After each step, asks whether any rank has had the signal."""

    def __init__(self, is_asked: Callable[[], bool]) -> None:
        self._is_asked = is_asked

    def on_step_end(self, args: Any, state: Any, control: Any, **options: Any) -> None:
        if self._is_asked():
            control.should_save = control.should_training_stop = True
            warn_once(
                f"SIGTERM has ended training at step {state.global_step} of {state.max_steps}. To "
                "go on from its checkpoint, call train(resume_from_checkpoint=True)"
            )


@contextmanager
def saving_on_sigterm(trainer: Any) -> Iterator[None]:
    """A handler that the script has installed stays in charge. Its rank still joins the vote."""
    with ExitStack() as stack:
        is_free = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_free and threading.current_thread() is threading.main_thread():
            is_asked: Callable[[], bool] = stack.enter_context(StopSignals(pg=trainer.pg)).received
        else:
            is_asked = partial(any_rank, False, trainer.pg)
        trainer.add_callback(callback := _SaveAndStop(is_asked))
        stack.callback(trainer.remove_callback, callback)
        yield
