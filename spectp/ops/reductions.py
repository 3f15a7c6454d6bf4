"""Sums, means, extremes and norms."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch

from spectp.comm.collectives import stack_over
from spectp.ops.patterns import wrapped_dims
from spectp.spec.cut import Cut
from spectp.tensor.arguments import OpLike
from spectp.tensor.boundaries import reduce_partial
from spectp.tensor.data_operands import optimizer_steps
from spectp.tensor.rules import Rule, rule_for
from spectp.tensor.solver import solve
from spectp.tensor.wrapper import assemble, layout_of

aten = torch.ops.aten
DimList = int | Sequence[int] | None


def reduction(
    reduce: str | None,
    op: OpLike,
    tensor: torch.Tensor,
    dim: DimList = None,
    keepdim: bool = False,
    **kw: Any,
) -> Rule:
    """`reduce` says how the ranks' results combine; None if they cannot."""
    reduced = wrapped_dims(dim, tensor.ndim)
    kept = [None if d in reduced else d for d in range(tensor.ndim)]
    result = kept if keepdim else [d for d in kept if d is not None]
    if reduce is None:
        return Rule([kept], [result] * 2)
    is_sum = reduce == "sum"
    linear = is_sum and kw.get("dtype") is None
    return Rule([range(tensor.ndim)], [result], reduce, linear=linear, needs_data=not is_sum)


rule_for(aten.amax, aten.max.default, aten.any.default, aten.any.dim)(partial(reduction, "max"))
rule_for(aten.amin, aten.min.default, aten.all.default, aten.all.dim)(partial(reduction, "min"))
_ALONG_A_WHOLE_DIM = aten.prod.dim_int, aten.median.dim, aten.nanmedian.dim
rule_for(*_ALONG_A_WHOLE_DIM)(partial(reduction, None))
rule_for(aten.mode.default)(lambda op, x, dim=-1, *rest: reduction(None, op, x, dim, *rest))
rule_for(aten.kthvalue.default)(lambda op, x, k, dim=-1, *rest: reduction(None, op, x, dim, *rest))


def reduces_a_split(tensor: torch.Tensor, dim: DimList) -> bool:
    return bool(wrapped_dims(dim, tensor.ndim) & layout_of(tensor).dims)


def accumulating_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return reduce_partial(tensor).to(accumulating_dtype(tensor.dtype))


@rule_for(aten.mean.default, aten.mean.dim, aten.sum.default, aten.sum.dim_IntList)
def _sum_or_mean(
    op: Any, tensor: torch.Tensor, dim: DimList = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    """Sums half precision in float32, as a rank's partial sum could overflow or round too early."""
    kind, is_mean = dtype or tensor.dtype, op.overloadpacket is aten.mean
    if not reduces_a_split(tensor, dim) or (not is_mean and accumulating_dtype(kind) == kind):
        return reduction("sum", op, tensor, dim, keepdim, dtype=dtype)
    if not (kind.is_floating_point or kind.is_complex):
        raise RuntimeError(f"mean(): needs a floating point or complex dtype, got {kind}")
    dims = sorted(wrapped_dims(dim, tensor.ndim))
    count = prod(tensor.shape[d] for d in dims) if is_mean else 1

    def widely(tensor: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return (
            reduce_partial(tensor.sum(dims, keepdim, dtype=accumulating_dtype(kind))) / count
        ).to(kind)

    return widely


def local_norm(
    local: torch.Tensor, ord: float, dims: list[int], keepdim: bool, dtype: torch.dtype | None
) -> Any:
    """An empty shard gives the value that leaves the norm of the ranks' norms unchanged."""
    wide = accumulating_dtype(dtype or local.dtype)
    if all(local.shape[dim] for dim in dims):
        return torch.linalg.vector_norm(local, ord, dims, keepdim, dtype=wide)
    return local.abs().sum(dims, keepdim, dtype=wide.to_real()) + (torch.inf if ord < 0 else 0)


def norm_of_norms(norms: torch.Tensor, ord: float) -> torch.Tensor:
    """Combines the ranks' norms, which lie along dim 0."""
    return norms.sum(0) if ord == 0 else torch.linalg.vector_norm(norms, ord, 0)


@rule_for(aten.linalg_vector_norm.default)
def _norm(
    op: OpLike,
    tensor: Any,
    ord: Any = 2,
    dim: DimList = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    """Over a split dim, the norm is the norm of the ranks' own norms."""
    rule = replace(reduction("sum", op, tensor, dim, keepdim), linear=False)
    if not reduces_a_split(tensor, dim):
        return rule
    pg, dims = tensor._meta.pg, sorted(wrapped_dims(dim, tensor.ndim))
    solution = solve(rule, [tensor], None, pg)

    def of_norms(tensor: Any, ord: Any = 2, *_: object, **__: object) -> torch.Tensor:
        norm = local_norm(reduce_partial(tensor)._local, ord, dims, keepdim, dtype)  # type: ignore[attr-defined]
        axes, count = solution.summed, pg.mesh.size
        is_everywhere = len(axes) > 1 and prod(map(pg.mesh.degree, axes)) == count
        if is_everywhere and optimizer_steps and not tensor._meta.is_traced:  # one collective
            norms, axes = pg.everyone.all_gather(norm[None], 0, Cut.even(count, count)), ()
            norm = norm_of_norms(norms, ord)
        for axis in axes:
            norm = norm_of_norms(stack_over(norm, pg, axis), ord)
        return assemble(norm.to((dtype or tensor.dtype).to_real()), solution.outputs[0].summed, pg)

    return of_norms
