"""Suggests changes that would make a job fit. Each starts from the layout that needs least."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import gcd
from typing import Any

from spectp.planner.sizing.estimator import Degrees, Estimate, Estimator
from spectp.planner.table import human_bytes

_MOST_DOUBLINGS = 6
_SAVED_BY_INT4 = 0.7  # of 16-bit weights, given their scales and the layers that stay as they are
_SWITCHES = (
    "activation_checkpointing_enable gradient_checkpointing_enable enable_gradient_checkpointing"
).split()


def _on_more_devices(estimator: Estimator, least: Estimate, memory: int) -> Estimate | None:
    """A layout that fits, found by doubling the data or context ranks. None if none does."""
    for _ in range(_MOST_DOUBLINGS):
        # More data ranks shrink everything but the activations, and need no new trace.
        is_by_data = 2 * least.activations < min(memory, least.peak)
        layout = least.layout._replace(data=2 * least.layout.data, zero_stage=3)
        if not is_by_data:
            layout = least.layout._replace(context=2 * least.layout.context)
        fewer, least = least.layout.data, estimator.estimate(layout)
        if least.peak <= memory:
            counts = range(fewer + 1, layout.data)  # fewer than twice as many may do
            usable = (count for count in counts if count * layout.context % layout.expert == 0)
            between = (estimator.estimate(layout._replace(data=count)) for count in usable)
            return next((one for one in between if one.peak <= memory), least)
    return None


def _one_change(estimator: Estimator, least: Estimate, memory: int, tokens: int) -> Iterator[str]:
    """Each option that would make the job fit by itself."""
    if larger := _on_more_devices(estimator, least, memory):
        tensor, context, data, *_ = larger.layout
        yield f"--devices {tensor * context * data}"
    rest = max(least.peak - least.activations, least.weights + least.gradients + least.optimizer)
    if tokens and (shorter := int(tokens * (memory - rest) / max(least.activations, 1))) >= 128:
        yield f"--tokens {shorter // 128 * 128}"
    if least.optimizer and least.weights + least.activations <= memory:
        offloading = replace(estimator, offloads=True)
        offloading.footprint = estimator.footprint  # which needs no second trace
        if offloading.estimate(least.layout).peak <= memory:
            yield "--offload"
    frozen = least.weights + least.activations
    trains_all = least.optimizer + least.host > least.weights
    if trains_all and frozen <= memory:
        yield "--lora 16"
    elif not estimator.packed and frozen - _SAVED_BY_INT4 * least.weights <= memory:
        yield "--quantize int4" + " --lora 16" * trains_all


def suggestions(
    estimator: Estimator, least: Estimate, memory: int, tokens: int, may_checkpoint: bool
) -> Iterator[str]:
    """Yields each suggestion as options of the command. `tokens` is 0 for a model without text."""
    yield f"--memory {human_bytes(1.005 * least.peak).replace(' ', '')}"
    yield from _one_change(estimator, least, memory, tokens)
    if may_checkpoint and turn_on_checkpointing(estimator.model):
        estimator = replace(estimator)  # without what it has traced
        tensor, context, data, stage, expert = least.layout
        layouts = least.layout, Degrees(tensor * context, 1, data, stage, gcd(expert, data))
        least = min(map(estimator.estimate, layouts), key=lambda estimate: estimate.peak)
        more = [""] if least.peak <= memory else _one_change(estimator, least, memory, tokens)
        yield from (f"--checkpointing {change}".strip() for change in more)


def turn_on_checkpointing(model: Any) -> bool:
    """False if the model has no way to."""
    for name in _SWITCHES:
        if hasattr(model, name):
            with suppress(ValueError):
                getattr(model, name)()
                return True
    return False
