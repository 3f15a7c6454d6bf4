"""Matrix products: linear, addmm, matmul, einsum and the grouped product of expert layers."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.ops import kernels
from spectp.ops.patterns import broadcast_dims, pattern_rule
from spectp.ops.summa import summa_ab, summa_abt
from spectp.ops.weighted import find_weight, finish, on_grid
from spectp.spec.layout import Layout
from spectp.spec.mesh import ROW, TP
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.boundaries import conform, enter
from spectp.tensor.functions import run_whole
from spectp.tensor.redistribute import layout_of
from spectp.tensor.registry import function_handler, function_rule, rule_for
from spectp.tensor.rules import Dims, Rule

aten = torch.ops.aten

rule_for(aten.mm.default)(pattern_rule("m k, k n -> m n", product=True, local=kernels.mm))
rule_for(aten.bmm.default)(pattern_rule("b m k, b k n -> b m n", product=True))
rule_for(aten.mv.default)(pattern_rule("m k, k -> m", product=True))
rule_for(aten.dot.default)(pattern_rule("k, k -> ", product=True))


@rule_for(aten.addmm_.default, aten.baddbmm.default, aten.baddbmm_.default)
def _add_product(bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Rule | None:
    batch = "b" * (a.ndim - 2)
    shape, result = (*a.shape[:-1], *b.shape[-1:]), [*batch, "m", "n"]
    added = broadcast_dims(bias.shape, shape, result)
    if any(factor is None and size != 1 for factor, size in zip(added, bias.shape, strict=True)):
        return None
    return Rule([added, [*batch, "m", "k"], [*batch, "k", "n"]], [result], addend=0, product=True)


@rule_for(aten.addmm.default)
def _addmm_rule(*args: Any, **kwargs: Any) -> Rule | None:
    rule = _add_product(*args, **kwargs)
    return rule and replace(rule, local=kernels.addmm)


def _times_matrix(x: Tensor, weight: Any, bias: Tensor | None, transposed: bool) -> Any:
    """`x @ weight + bias`, or with `weight.T`, for a split weight."""
    meta, inner = weight._meta, int(transposed)
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[inner]:
        return NotImplemented
    pg, split = meta.pg, meta.layout.on(TP)
    bias = None if bias is None else enter(bias, pg)
    if on_grid(meta) and x.ndim > 1:
        matrix = weight.t() if transposed else weight
        rows = layout_of(matrix).on(ROW)
        if rows is not None and rows.dim == 1:  # cut for a lookup, the other way round
            return finish(meta, lambda: summa_abt(x, matrix.t(), pg), bias)
        return finish(meta, lambda: summa_ab(x, matrix, pg), bias)
    if split is not None and split.dim == inner:
        x = conform(x, Layout.of([split._replace(dim=x.ndim - 1)]), pg)
    else:
        x = enter(x, pg)
    apart = meta.compute.sequence_parallel and layout_of(x).on(TP) and split and split.dim == inner
    fused, added = (None, bias) if apart else (bias, None)
    if transposed:
        return finish(meta, lambda: F.linear(x, weight, fused), added)
    return finish(
        meta, lambda: x @ weight if fused is None else torch.addmm(fused, x, weight), added
    )


@function_handler(F.linear)
def _linear(function: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if find_weight(weight) is None:
        return NotImplemented
    return _times_matrix(input, weight, bias, transposed=True)


@function_handler(torch.addmm)
def _addmm(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or args[1].ndim != 2 or find_weight(args[2]) is None:
        return _other_product(function, *args, **kwargs)
    return _times_matrix(args[1], args[2], args[0], transposed=False)


@function_handler(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or find_weight(args[1]) is None or args[1].ndim != 2:
        return _other_product(function, *args, **kwargs)
    return _times_matrix(args[0], args[1], None, transposed=False)


@function_handler(torch.mm, torch.bmm, torch.einsum, _torch.grouped_mm)
def _other_product(function: Any, *args: Any, **kwargs: Any) -> Any:
    weight = find_weight(*tensor_arguments(args, kwargs))
    if weight is None:
        return NotImplemented
    return finish(weight._meta, lambda: run_whole(function, args, kwargs))


def _grouped_on_shards(x: Tensor, weights: Tensor, offs: Tensor, **kwargs: Any) -> Any:
    """torch's kernel wants rows of a multiple of 16 bytes, which uneven shards may not have."""
    if x.is_meta:
        return x.new_empty(x.shape[0], weights.shape[-1])
    if all(size * x.itemsize % 16 == 0 for size in weights.shape[1:]):
        return _torch.grouped_mm(x.contiguous(), weights, offs, **kwargs)
    *groups, unused = x.tensor_split(offs.tolist())
    with torch.autocast(x.device.type, enabled=False):
        products = [rows @ weight for rows, weight in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[-1])])


@function_rule(_torch.grouped_mm)
def _grouped(
    x: Tensor, weights: Tensor, offs: Any = None, bias: Any = None, **kw: Any
) -> Rule | None:
    if (x.ndim, weights.ndim) != (2, 3) or offs is None or bias is not None or kw.get("out_dtype"):
        return None
    inputs: list[Dims] = [[None, "k"], [None, "k", "n"], [None]]
    return Rule(inputs, [[None, "n"]], product=True, local=_grouped_on_shards)
