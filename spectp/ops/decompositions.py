"""Ops that torch has kernels for, but that are other ops in a row."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectp import _torch
from spectp.ops.pointwise import pointwise
from spectp.ops.reductions import accumulating_dtype
from spectp.tensor.boundaries import reduce_partial
from spectp.tensor.rules import rule_for

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # torch's codes for a loss's reduction
_VIEWS = "alias diagonal expand narrow permute slice split_with_sizes squeeze t transpose unbind "
_VIEWS += "unfold unsqueeze"


def _scattered(view: Any, x: Tensor, part: Tensor, *where: Any) -> Tensor:
    if (target := view(result := x.clone(), *where)).shape != part.shape:
        raise RuntimeError(f"expected src of size {list(target.shape)}, not {list(part.shape)}")
    target.copy_(part)
    return result


_IN_OTHER_OPS: dict[Any, Any] = {
    aten.view_copy.default: lambda x, shape: x.reshape(shape).clone(),
    aten.count_nonzero.default: lambda x, dim=None: (x != 0).sum(dim),
    aten.count_nonzero.dim_IntList: lambda x, dims: (x != 0).sum(dims),
    aten.nansum.default: lambda x, *a, **kw: x.masked_fill(x != x, 0).sum(*a or [None], **kw),
    aten.aminmax.default: lambda x, dim=None, keepdim=False: (
        x.amin(() if dim is None else dim, keepdim),
        x.amax(() if dim is None else dim, keepdim),
    ),
    aten.norm.ScalarOpt_dim: lambda x, p, *a: torch.linalg.vector_norm(
        x, 2 if p is None else p, *a
    ),
    aten.dist.default: lambda x, y, p=2: torch.linalg.vector_norm(x - y, p),
    aten.equal.default: lambda x, y: x.shape == y.shape and bool((x == y).all()),
    aten.allclose.default: lambda x, *rest: bool(torch.isclose(x, *rest).all()),
    aten.select_scatter.default: partial(_scattered, aten.select),
    aten.diagonal_scatter.default: partial(_scattered, aten.diagonal),
    aten.vdot.default: lambda x, y: torch.dot(x.conj().resolve_conj(), y),
}


def _copy_of(view: Any, *args: Any, **kwargs: Any) -> Any:
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    return _torch.tree_map_only(Tensor, copy, view(*args, **kwargs))


for _name in _VIEWS.split():
    _IN_OTHER_OPS[getattr(aten, f"{_name}_copy")] = partial(_copy_of, getattr(aten, _name))
for _op, _function in _IN_OTHER_OPS.items():
    rule_for(_op)(partial(lambda found, op, x, *_, **__: found if x.numel() else None, _function))


rule_for(torch.nn.functional.logsigmoid)(pointwise)


@rule_for(
    aten.mse_loss,
    aten.huber_loss,
    aten.smooth_l1_loss,
    aten.soft_margin_loss,
    aten.binary_cross_entropy_with_logits,
    aten.mse_loss_backward,
    aten.huber_loss_backward,
    aten.smooth_l1_loss_backward,
)
def _loss(op: Any, *args: Any) -> Any:
    """Splits a loss into its pointwise part and its reduction."""
    at, is_backward = _torch.argument_names(op).index("reduction"), "backward" in op.__name__
    reduction = (*args[at:], _MEAN)[0]

    def unreduced(*args: Any) -> Tensor:
        args = (*(*args, None, None)[:at], _NONE, *args[at + 1 :])
        if is_backward:
            gradient = op(*args)
            return gradient / gradient.numel() if reduction == _MEAN else gradient
        losses = op(*args)
        total = reduce_partial(losses.sum(dtype=accumulating_dtype(losses.dtype)))
        return (total / losses.numel() if reduction == _MEAN else total).to(losses.dtype)

    if args[is_backward].shape != args[is_backward + 1].shape:
        return None
    return pointwise(op, *args) if reduction == _NONE else unreduced
