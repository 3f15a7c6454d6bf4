"""Matrix products: mm and its kin, einsum, and the grouped product of expert layers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spectp import _torch
from spectp.comm.raw_memory import may_look_at
from spectp.ops.compute_spec import as_its_weight_asks, find_weight
from spectp.ops.linear import linear
from spectp.ops.patterns import broadcast_dims, pattern_rule
from spectp.spec.mesh import CP
from spectp.tensor.arguments import tensor_arguments
from spectp.tensor.rules import RULES, Entry, Level, Rule, rule_for
from spectp.tensor.wrapper import layout_of

aten = torch.ops.aten

rule_for(aten.mm.default)(pattern_rule("m k, k n -> m n"))
rule_for(aten.bmm.default)(pattern_rule("b m k, b k n -> b m n"))
rule_for(aten.mv.default)(pattern_rule("m k, k -> m"))
rule_for(aten.dot.default)(pattern_rule("k, k -> "))
rule_for(aten.addr.default)(pattern_rule("m n, m, n -> m n"))
rule_for(F.bilinear)(pattern_rule("... _, ... _, n _ _, n -> ... n"))


@rule_for(aten.addmv.default)
def _add_vector(op: Any, bias: Tensor, matrix: Tensor, *_: Any, **__: Any) -> Rule:
    added = broadcast_dims(bias.shape, matrix.shape[:1], ["m"])
    return Rule([added, ["m", "k"], ["k"]], [["m"]], addend=0, product=True, needs_data=True)


_GROUPED = pattern_rule("_ k, _ k n, _ -> _ n")


@rule_for(aten.addmm.default, aten.addmm_.default, aten.baddbmm.default, aten.baddbmm_.default)
def _add_product(op: Any, bias: Tensor, a: Tensor, b: Tensor, **_: Any) -> Rule | None:
    batch = "b" * (a.ndim - 2)
    shape, result = (*a.shape[:-1], *b.shape[-1:]), [*batch, "m", "n"]
    added = broadcast_dims(bias.shape, shape, result)
    if any(factor is None and size != 1 for factor, size in zip(added, bias.shape, strict=True)):
        return None
    return Rule([added, [*batch, "m", "k"], [*batch, "k", "n"]], [result], addend=0, product=True)


def _is_matrix_weight(operand: Any) -> bool:
    return find_weight(operand) is not None and operand.ndim == 2


@rule_for(torch.addmm)
def _addmm(op: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 3 or args[1].ndim != 2 or not _is_matrix_weight(args[2]):
        return _other_product(op, *args, **kwargs)
    return lambda bias, x, weight: linear(x, weight.t(), bias)


@rule_for(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(op: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 2 or not _is_matrix_weight(args[1]):
        return _other_product(op, *args, **kwargs)
    return lambda x, weight: linear(x, weight.t())


@rule_for(torch.mm, torch.bmm, torch.einsum)
def _other_product(op: Any, *args: Any, **kwargs: Any) -> Any:
    return as_its_weight_asks(op, None, args, kwargs)


def _grouped_on_shards(x: Tensor, weights: Tensor, offs: Tensor, *_: Any, **kwargs: Any) -> Any:
    """torch's kernel wants rows of a multiple of 16 bytes, which uneven shards may not have."""
    if x.is_meta:
        return x.new_empty(x.shape[0], weights.shape[-1])
    inner, outer = (-size % (16 // x.itemsize) for size in weights.shape[1:])
    if not inner and not outer:
        return _torch.grouped_mm(x.contiguous(), weights, offs, **kwargs)
    if not may_look_at(x):  # Splitting the rows at `offs` would make the host wait for the device.
        padded = F.pad(x, (0, inner)), F.pad(weights, (0, outer, 0, inner))
        return _torch.grouped_mm(*padded, offs, **kwargs)[:, : weights.shape[-1]]
    *groups, unused = x.tensor_split(offs.tolist())
    with torch.autocast(x.device.type, enabled=False):
        products = [rows @ weight for rows, weight in zip(groups, weights.unbind(), strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), weights.shape[-1])])


def _on_own_rows(
    op: Any, owned: Any, x: Tensor, weights: Tensor, offs: Tensor, *rest: Any, **kwargs: Any
) -> Any:
    ends = sum(((offs - start).clamp(0, length) for start, length in owned), offs * 0)
    return op(x, weights, ends, *rest, **kwargs)


@rule_for(_torch.grouped_mm)
def _grouped(op: Any, *args: Any, **kwargs: Any) -> Any:
    rule = _GROUPED(op, *args, **kwargs) if kwargs.get("out_dtype") is None else None
    if rule is not None and op is _torch.grouped_mm:
        rule.local = _grouped_on_shards
    of_rows = [split for split in layout_of(args[0]).splits if split.dim == 0] if rule else []
    if rule is not None and [split.axis for split in of_rows] == [CP]:
        owned = of_rows[0].cut.ranges(args[0]._meta.pg.coordinate(CP))
        rule.inputs, rule.outputs = [["m", "k"], *rule.inputs[1:]], [["m", "n"]]
        rule.local = partial(_on_own_rows, rule.local or op, owned)
    fits = rule is not None and rule.fits([t.shape for t in tensor_arguments(args, kwargs)])
    return as_its_weight_asks(op, rule if fits else None, args, kwargs)


def register_optional_ops() -> None:
    """Registers rules for imported libraries' ops, such as the one that compiled experts use."""
    op = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    if op is not None and op not in RULES:
        RULES[op] = RULES[op.default] = Entry(_grouped, Level.FUNCTION)
