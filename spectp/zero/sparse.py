"""Averages sparse gradients. Only their entries travel, and every rank gets all of the mean."""

from collections.abc import Sequence

import torch
from torch import Tensor

from spectp.comm.axis import Axis
from spectp.spec.cut import Cut
from spectp.tensor.boundaries import local_tensor


def sparse_means(parameters: Sequence[Tensor], axis: Axis) -> list[Tensor | None]:
    """A collective. For each parameter its gradients' mean; None if any rank's is dense."""
    grads = [
        p.grad.coalesce() if p.grad is not None and p.grad.is_sparse else p.grad for p in parameters
    ]
    found = axis.exchange_json("sparse gradients", list(map(_entries_and_dims, grads)))
    return [
        _mean(parameter, grad, sizes, axis) if all(sizes) else None
        for parameter, grad, *sizes in zip(parameters, grads, *found, strict=True)
    ]


def _entries_and_dims(grad: Tensor | None) -> tuple[int, int] | None:
    if grad is None:
        return 0, 0
    return (len(grad.values()), grad.sparse_dim()) if grad.is_sparse else None


def _mean(parameter: Tensor, grad: Tensor | None, sizes: list[list[int]], axis: Axis) -> Tensor:
    if grad is None:
        dims = max(dims for _, dims in sizes)
        like = local_tensor(parameter).new_empty(0, device=parameter.device)
        indices = like.new_zeros(dims, 0, dtype=torch.int64)
        values = like.new_zeros(0, *parameter.shape[dims:])
    else:
        indices, values = grad.indices(), grad.values()
    cut = Cut.from_segments([[entries for entries, _ in sizes]])
    indices, values = axis.all_gather(indices, 1, cut), axis.all_gather(values / axis.size, 0, cut)
    mean = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
    return mean.coalesce()
