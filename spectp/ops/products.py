"""Matrix products: mm and its kin, and einsum."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp.ops.compute_spec import find_weight, with_compute_spec
from spectp.ops.linear import linear
from spectp.ops.patterns import broadcast_dims, pattern_rule
from spectp.tensor.arguments import OpLike
from spectp.tensor.rules import Rule, rule_for

aten = torch.ops.aten

rule_for(aten.mm.default)(pattern_rule("m k, k n -> m n"))
rule_for(aten.bmm.default)(pattern_rule("b m k, b k n -> b m n"))
rule_for(aten.mv.default)(pattern_rule("m k, k -> m"))
rule_for(aten.dot.default)(pattern_rule("k, k -> "))
rule_for(aten.addr.default)(pattern_rule("m n, m, n -> m n"))
rule_for(F.bilinear)(pattern_rule("... _, ... _, n _ _, n -> ... n"))


@rule_for(aten.addmv.default)
def _add_vector(op: OpLike, bias: Tensor, matrix: Tensor, *_: object, **__: object) -> Rule:
    added = broadcast_dims(bias.shape, matrix.shape[:1], ["m"])
    return Rule([added, ["m", "k"], ["k"]], [["m"]], addend=0, product=True, needs_data=True)


@rule_for(aten.addmm.default, aten.addmm_.default, aten.baddbmm.default, aten.baddbmm_.default)
def _add_product(op: OpLike, bias: Tensor, a: Tensor, b: Tensor, **_: object) -> Rule | None:
    batch = "b" * (a.ndim - 2)
    shape, result = (*a.shape[:-1], *b.shape[-1:]), [*batch, "m", "n"]
    added = broadcast_dims(bias.shape, shape, result)
    if any(factor is None and size != 1 for factor, size in zip(added, bias.shape, strict=True)):
        return None
    return Rule([added, [*batch, "m", "k"], [*batch, "k", "n"]], [result], addend=0, product=True)


def _is_matrix_weight(operand: Any) -> bool:
    return find_weight(operand) is not None and operand.ndim == 2


@rule_for(torch.addmm)
def _addmm(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or args[1].ndim != 2 or not _is_matrix_weight(args[2]):
        return _other_product(op, *args, **kwargs)
    return lambda bias, x, weight: linear(x, weight.t(), bias)


@rule_for(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not _is_matrix_weight(args[1]):
        return _other_product(op, *args, **kwargs)
    return lambda x, weight: linear(x, weight.t())


@rule_for(torch.mm, torch.bmm, torch.einsum)
def _other_product(op: OpLike, *args: Any, **kwargs: Any) -> Any:
    return with_compute_spec(op, None, args, kwargs)
