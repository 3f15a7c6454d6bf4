"""What autocast does to a product. These also work on the meta device, which has no autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def is_autocasting(tensor: Tensor) -> bool:
    """Whether autocast is on for `tensor`'s device."""
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def computing_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a product would use `tensor`."""
    is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
    if is_cast and is_autocasting(tensor):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    """A context in which products on `tensor`'s device keep their operands' dtypes."""
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
