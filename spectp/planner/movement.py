"""Carries labels through the ops that only move data, as their rules describe them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spectp.planner.factors import rearranged
from spectp.planner.trace import Event
from spectp.planner.units import compact, first_along, reshape
from spectp.tensor.rules import Rule, View

_ALL = slice(None)


def is_movement(event: Event) -> bool:
    rule = event.rule
    return rule.repeats is not None if isinstance(rule, Rule) else rule is not None


def whole_dims(event: Event) -> list[int]:
    """The dims that a view drops without picking from them, such as a complex number's halves."""
    rule, dims = event.rule, range(len(event.inputs[0].shape))
    if not isinstance(rule, View):
        return []
    return [dim for dim in dims if dim not in (*rule.dims, *rule.slices, rule.divides)]


def move(event: Event, labels: Tensor) -> Sequence[Tensor | None]:
    """The labels of each output of a movement."""
    rule, old, shapes = event.rule, event.inputs[0].shape, [out.shape for out in event.outputs]
    if 0 in old:
        return [None] * len(shapes)
    if isinstance(rule, Rule):
        labels = rearranged(labels, rule.inputs[0], rule.outputs[0])
        pairs = zip(labels.shape, rule.repeats or (), strict=True)
        return [labels.repeat([times if size > 1 else 1 for size, times in pairs])]
    if not isinstance(rule, View):
        return [reshape(labels, old, shapes[0])]
    results: list[Tensor | None] = []
    for shape, slices in zip(shapes, rule.slices_of(shapes), strict=True):
        index = [slices.get(d, _ALL) if n > 1 else _ALL for d, n in enumerate(labels.shape)]
        picked = labels[tuple(index)]
        results.append(
            None if 0 in shape else compact(rearranged(picked, range(len(old)), rule.dims))
        )
    return results


def lined_up(event: Event, labels: Tensor | None) -> Tensor | None:
    """A tensor that is made from another is split as that is, along the dims that they share."""
    old, new = event.inputs[0].shape, event.outputs[0].shape
    if labels is None or len(old) != len(new):
        return None
    labels = first_along(labels, [dim for dim, size in enumerate(old) if size != new[dim]])
    return labels if labels.numel() > 1 else None


def join(pieces: Sequence[Tensor], sizes: Sequence[int], dim: int) -> Tensor:
    """The labels after `cat`."""
    shape = [max(sizes_) for sizes_ in zip(*(piece.shape for piece in pieces), strict=True)]
    spelled = (
        p.expand(*shape[:dim], n, *shape[dim + 1 :]) for p, n in zip(pieces, sizes, strict=True)
    )
    return compact(torch.cat(list(spelled), dim))
