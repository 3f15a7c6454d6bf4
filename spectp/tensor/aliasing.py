"""Finds tensors that are tied by memory, as `nn.Parameter(encoder.weight.t())` is to its source.

Splitting gives each tensor memory of its own, which would untie them. So they stay whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from math import gcd

import torch
from torch import Tensor, nn

from spectp import _torch


def _span(tensor: Tensor) -> tuple[int, int]:
    """The first byte of its storage that `tensor` covers, and the one after its last."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    start = int(tensor.storage_offset())
    stop = start + 1 + sum((size - 1) * step for size, step in pairs)
    return start * tensor.itemsize, stop * tensor.itemsize


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two views of one storage have a byte in common. Their sizes must be plain numbers."""
    starts, stops = zip(_span(first), _span(second), strict=True)
    if max(starts) >= min(stops) or not (first.numel() and second.numel()):
        return False
    if _torch.is_dense(first) and _torch.is_dense(second):
        return True
    unit = gcd(first.itemsize, second.itemsize)
    marks = torch.zeros((max(stops) - min(starts)) // unit, dtype=torch.bool, device="cpu")

    def covered(tensor: Tensor, start: int) -> Tensor:
        width = tensor.itemsize // unit
        strides = [*(step * width for step in tensor.stride()), 1]
        return marks.as_strided([*tensor.shape, width], strides, (start - min(starts)) // unit)

    covered(first, starts[0]).fill_(True)
    return bool(covered(second, starts[1]).any())


def overlapping(views: Mapping[str, tuple[object, Tensor]]) -> dict[str, str]:
    """Maps each name to another that it overlaps. `views` has (storage, view of it) for each."""
    groups, found = defaultdict(list), dict[str, str]()
    for name, (storage, view) in views.items():
        groups[storage].append((name, view))
    for group in (group for group in groups.values() if len(group) > 1):
        group.sort(key=lambda item: _span(item[1]))
        for index, (name, view) in enumerate(group):
            for other in _overlapping_later(view, group[index + 1 :]):
                found |= {name: other, other: name}
    return found


def _overlapping_later(view: Tensor, later: Sequence[tuple[str, Tensor]]) -> Iterator[str]:
    near = takewhile(lambda item: _span(item[1])[0] < _span(view)[1], later)
    return (name for name, other in near if overlap(view, other))


def held_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and tensors in plain attributes, each under its first name."""
    held = dict(model.named_parameters()) | dict(model.named_buffers())
    for prefix, module in model.named_modules():
        for key, value in vars(module).items():
            # torch's spectral_norm leaves such a placeholder, and replaces it in every pass.
            if isinstance(value, Tensor) and not hasattr(module, f"{key}_orig"):
                held[f"{prefix}.{key}".lstrip(".")] = value
    first = {id(tensor): name for name, tensor in reversed(held.items())}
    return {name: tensor for name, tensor in held.items() if first[id(tensor)] == name}


def memory_ties(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Maps the name of each plain tensor that shares memory with another to that one's."""
    views = {
        name: (_torch.storage_id(tensor), tensor)
        for name, tensor in tensors.items()
        if _torch.is_ordinary(tensor) and tensor.layout is torch.strided and not tensor.is_nested
    }
    return overlapping(views)
