"""Lets an Accelerator's loader go on with the unbroken run's order after `load_state`."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from spectp.runtime import random_state


class ResumableOrder:
    """Wraps a prepared loader's batch sampler, and notes where each epoch's shuffle began."""

    def __init__(self, loader: Any) -> None:
        self._batches = loader.batch_sampler
        self._own = loader.synchronized_generator or getattr(
            loader.get_sampler(), "generator", None
        )
        self._start: list[torch.Tensor] | None = None
        self._resumed: tuple[list[torch.Tensor], dict[str, Any]] | None = None

    @classmethod
    def install(cls, loader: Any) -> None:
        vars(loader.base_dataloader)["batch_sampler"] = cls(loader)  # DataLoader refuses setattr

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """accelerate sets `even_batches` and `sampler` on the batch sampler."""
        if name.startswith("_"):
            vars(self)[name] = value
        else:
            setattr(self._batches, name, value)

    def __len__(self) -> int:
        return len(self._batches)

    def _generators(self) -> list[torch.Generator]:
        own = [self._own] if isinstance(self._own, torch.Generator) else []
        return [torch.default_generator, *own]

    def __iter__(self) -> Iterator[Any]:
        resumed, self._resumed = self._resumed, None
        for generator, state in zip(
            self._generators(), resumed[0] if resumed else (), strict=False
        ):
            generator.set_state(state)
        self._start = [generator.get_state() for generator in self._generators()]
        batches = iter(self._batches)
        first = list(islice(batches, 1))
        if resumed:  # the unbroken run had made the draws that start an epoch before it saved
            random_state.restore(resumed[1])
        yield from first
        yield from batches

    def state(self, is_mid_epoch: bool) -> dict[str, Any]:
        own = [generator.get_state() for generator in self._generators()[1:]]
        return {"own": own, "epoch_start": self._start if is_mid_epoch else None}

    def resume(self, state: dict[str, Any]) -> None:
        """Call it once the default generators have been restored."""
        for generator, saved in zip(self._generators()[1:], state["own"], strict=False):
            generator.set_state(saved)
        start = state["epoch_start"]
        self._resumed = (start, random_state.capture()) if start else None


def _order_of(loader: Any) -> ResumableOrder | None:
    return loader.batch_sampler if isinstance(loader.batch_sampler, ResumableOrder) else None


def loader_state(loader: Any) -> dict[str, Any]:
    running = (one for one in loader.gradient_state.dataloader_references if one is not None)
    is_mid_epoch = any(
        one.dataset is loader.dataset and not one.end_of_dataloader for one in running
    )
    is_ending = not is_mid_epoch and loader in loader.gradient_state.dataloader_references
    order = _order_of(loader)
    return {
        "epoch": loader.iteration + is_ending,
        "order": None if order is None else order.state(is_mid_epoch),
    }


def resume_loader(loader: Any, state: dict[str, Any]) -> None:
    loader.iteration = state["epoch"]
    if (order := _order_of(loader)) is not None and state["order"]:
        order.resume(state["order"])
