"""Lets many small tensors travel as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from spectp.comm.pieces import split_into

T = TypeVar("T")
BUCKET_ELEMENTS = 2**23


def buckets(items: Iterable[T], tensor_of: Callable[[T], Tensor], limit: int) -> Iterator[list[T]]:
    """Groups of one dtype and device, of at most `limit` elements unless one item is larger."""
    filling: dict[object, tuple[list[T], int]] = {}
    for item in items:
        tensor = tensor_of(item)
        if tensor.numel() >= limit:
            yield [item]
            continue
        bucket, size = filling.pop((tensor.dtype, tensor.device), ([], 0))
        if size + tensor.numel() > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(item)
        filling[tensor.dtype, tensor.device] = bucket, size + tensor.numel()
    yield from (bucket for bucket, _ in filling.values())


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def copy_back(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """The inverse of `flattened`."""
    for tensor, piece in zip(tensors, split_into(flat, [t.shape for t in tensors]), strict=True):
        tensor.copy_(piece)
