"""Differentiable collectives on plain tensors: one autograd Function and a table of adjoints.

A tensor that all ranks hold counts once, and so does its gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from spectp.comm.axis import Axis
from spectp.comm.pieces import take
from spectp.spec.cut import Cut


class Along(NamedTuple):
    """Where a collective acts. Only `all_to_all` has a second dim and cut, the ones it leads to."""

    axis: Axis
    dim: int = 0
    cut: Cut = Cut(1, ())
    new_dim: int = 0
    new_cut: Cut = Cut(1, ())


def _keep_first(x: torch.Tensor, at: Along) -> torch.Tensor:
    return x.clone() if at.axis.rank == 0 else torch.zeros_like(x)


_FORWARD: dict[str, Callable[[torch.Tensor, Along], torch.Tensor]] = {
    "all_reduce": lambda x, at: at.axis.all_reduce(x),
    "copy": lambda x, at: x.clone(),
    "all_gather": lambda x, at: at.axis.all_gather(x, at.dim, at.cut),
    "keep_slice": lambda x, at: take(x, at.dim, at.cut, at.axis.rank).clone(),
    "reduce_scatter": lambda x, at: at.axis.reduce_scatter(x, at.dim, at.cut),
    "gather_copies": lambda x, at: at.axis.all_gather(x, at.dim, at.cut),
    "broadcast": lambda x, at: at.axis.broadcast_(x.clone()),
    "keep_first": _keep_first,
    "all_to_all": lambda x, at: at.axis.all_to_all(x, at.dim, at.cut, at.new_dim, at.new_cut),
    "all_to_all_back": lambda x, at: at.axis.all_to_all(x, at.new_dim, at.new_cut, at.dim, at.cut),
}
_PAIRS = {
    "all_reduce": "copy",
    "all_gather": "keep_slice",
    "reduce_scatter": "gather_copies",
    "broadcast": "keep_first",
    "all_to_all": "all_to_all_back",
}
ADJOINTS = _PAIRS | {backward: forward for forward, backward in _PAIRS.items()}


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, name: str, along: Along) -> torch.Tensor:
        ctx.name, ctx.along = name, along
        return _FORWARD[name](x, along)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return collective(ADJOINTS[ctx.name], grad, ctx.along), None, None


def collective(name: str, x: torch.Tensor, along: Along) -> torch.Tensor:
    """Runs the collective `name`; its backward is `ADJOINTS[name]`."""
    result: torch.Tensor = _Collective.apply(x, name, along)
    return result
