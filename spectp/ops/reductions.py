"""Sums, means, extremes and norms."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch

from spectp import _torch
from spectp.ops.patterns import wrapped_dims
from spectp.tensor.arguments import Args, Kwargs
from spectp.tensor.boundaries import summed
from spectp.tensor.redistribute import assemble, layout_of
from spectp.tensor.registry import Step, handler_for, rule_for
from spectp.tensor.rules import Rule, solve

aten = torch.ops.aten
DimList = int | Sequence[int] | None


def _reduction(
    reduce: str | None, tensor: torch.Tensor, dim: DimList = None, keepdim: bool = False, **kw: Any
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


rule_for(aten.sum.default, aten.sum.dim_IntList)(partial(_reduction, "sum"))
rule_for(aten.amax, aten.max.default, aten.any.default, aten.any.dim)(partial(_reduction, "max"))
rule_for(aten.amin, aten.min.default, aten.all.default, aten.all.dim)(partial(_reduction, "min"))
rule_for(
    aten.argmax,
    aten.argmin,
    aten.max.dim,
    aten.min.dim,
    aten.prod.dim_int,
    aten.logsumexp.default,
    aten.var.correction,
    aten.std.correction,
    aten.var_mean.correction,
    aten.std_mean.correction,
)(partial(_reduction, None))
# The handlers below take over where a split dim is reduced.
rule_for(aten.mean.default, aten.mean.dim)(partial(_reduction, "sum"))


@rule_for(aten.linalg_vector_norm.default)
def _norm_rule(tensor: torch.Tensor, ord: Any = 2, *args: Any, **kwargs: Any) -> Rule:
    rule = _reduction("sum", tensor, *args, **kwargs)
    rule.linear = False
    return rule


def reduces_a_split(tensor: torch.Tensor, dim: DimList) -> bool:
    return bool(wrapped_dims(dim, tensor.ndim) & layout_of(tensor).dims)


def accumulating_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


@handler_for(aten.mean.default, aten.mean.dim, aten.sum.default, aten.sum.dim_IntList)
def _mean(
    op: _torch.Op,
    tensor: torch.Tensor,
    dim: DimList = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Step | None:
    """Also the sum in half precision, where a rank's share could overflow or round too early."""
    dtype, is_mean = dtype or tensor.dtype, op.overloadpacket is aten.mean
    if not reduces_a_split(tensor, dim) or (not is_mean and accumulating_dtype(dtype) == dtype):
        return None
    if not (dtype.is_floating_point or dtype.is_complex):
        raise RuntimeError(f"mean(): needs a floating point or complex dtype, got {dtype}")
    dims = sorted(wrapped_dims(dim, tensor.ndim))
    count = prod(tensor.shape[d] for d in dims) if is_mean else 1

    def step(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        with _torch.no_torch_function():
            total = args[0].sum(dims, keepdim, dtype=accumulating_dtype(dtype))
            return (summed(total) / count).to(dtype)

    return step


def local_norm(local: torch.Tensor, ord: float, dims: list[int], keepdim: bool, dtype: Any) -> Any:
    """An empty shard gives the value that leaves the norm of the ranks' norms unchanged."""
    wide = accumulating_dtype(dtype or local.dtype)
    if all(local.shape[dim] for dim in dims):
        return torch.linalg.vector_norm(local, ord, dims, keepdim, dtype=wide)
    return local.abs().sum(dims, keepdim, dtype=wide.to_real()) + (torch.inf if ord < 0 else 0)


def norm_of_norms(norms: torch.Tensor, ord: float) -> torch.Tensor:
    """Combines the ranks' norms, which lie along dim 0."""
    return norms.sum(0) if ord == 0 else torch.linalg.vector_norm(norms, ord, 0)


@handler_for(aten.linalg_vector_norm.default)
def _norm(
    op: _torch.Op,
    tensor: Any,
    ord: Any = 2,
    dim: DimList = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Step | None:
    if not reduces_a_split(tensor, dim):
        return None
    tensor_pg, dims = tensor._meta.pg, sorted(wrapped_dims(dim, tensor.ndim))
    solution = solve(_norm_rule(tensor, ord, dim, keepdim), [tensor], None, tensor_pg)

    def step(op: _torch.Op, args: Args, kwargs: Kwargs, tensors: list[Any]) -> Any:
        whole: Any = summed(args[0])
        ord = args[1] if len(args) > 1 else 2
        norm = local_norm(whole._local, ord, dims, keepdim, dtype)
        for axis in solution.summed:
            norm = norm_of_norms(tensor_pg.axis(axis).stack(norm), ord)
        norm = norm.to((dtype or whole.dtype).to_real())
        return assemble(norm, solution.outputs[0].summed, tensor_pg)

    return step
