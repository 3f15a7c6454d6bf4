"""Carries labels through the ops that only move data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spectp import _torch
from spectp.plan.trace import Event
from spectp.plan.units import compact, reshape

_RESHAPES = {"view", "_unsafe_view", "squeeze", "squeeze_", "unsqueeze", "unsqueeze_"}
_PERMUTATIONS = {"permute", "transpose", "t", "detach", "alias"}
_PICKS = {"slice", "select", "split", "split_with_sizes", "unsafe_split", "unbind"}
_OTHERS = {"expand", "repeat", "view_as_complex", "view_as_real"}


def name_of(event: Event) -> str:
    return _torch.op_name(event.op) if isinstance(event.op, _torch.Op) else ""


def is_movement(event: Event) -> bool:
    name = name_of(event)
    changes_dtype = name == "view" and _torch.overload_name(event.op) == "dtype"
    return name in _RESHAPES | _PERMUTATIONS | _PICKS | _OTHERS and not changes_dtype


def move(event: Event, labels: Tensor) -> Sequence[Tensor | None]:
    """The labels of each output of a movement."""
    name, ((_, *args), kwargs) = name_of(event), event.arguments
    old, new = event.inputs[0].shape, event.outputs[0].shape
    if 0 in old:
        return [None] * len(event.outputs)
    if name in _RESHAPES:
        return [reshape(labels, old, new)]
    if name in _PERMUTATIONS:
        return [event.op(labels, *args, **kwargs)]
    if name == "view_as_complex":
        return [labels[..., 0]]
    if name == "view_as_real":
        return [labels.unsqueeze(-1)]
    if name in ("expand", "repeat"):
        labels = labels[(None,) * (len(new) - len(old))]
        return [
            labels.repeat(
                [size // n if n > 1 else 1 for n, size in zip(labels.shape, new, strict=True)]
            )
        ]
    position = 1 if "split" in name else 0
    dim = (args[position] if len(args) > position else 0) % len(old)
    picked = event.op(spelled_out(labels, dim, old[dim]), *args, **kwargs)
    return [
        compact(one) if one.numel() else None
        for one in ([picked] if isinstance(picked, Tensor) else picked)
    ]


def spelled_out(labels: Tensor, dim: int, size: int) -> Tensor:
    return labels.expand(*labels.shape[:dim], size, *labels.shape[dim + 1 :])


def join(pieces: Sequence[Tensor], sizes: Sequence[int], dim: int) -> Tensor:
    """The labels after `cat`."""
    shape = [max(sizes_) for sizes_ in zip(*(piece.shape for piece in pieces), strict=True)]
    spelled = (
        p.expand(*shape[:dim], n, *shape[dim + 1 :]) for p, n in zip(pieces, sizes, strict=True)
    )
    return compact(torch.cat(list(spelled), dim))
