"""Reads from a loss's autograd graph what each of its terms is a mean over.

A data rank's share of the global loss is its share of that count: of rows for a CTC loss, of
labelled tokens for cross-entropy. A term that is not recognised keeps the default share.
"""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from spectp._torch import saved_by
from spectp.comm.axis import Axis

_MEAN, _SUM = 1, 2  # ATen's codes for `reduction`
_MAX_NODES = 1000
_LINEAR = re.compile(r"(Add|Sub|Neg|ToCopy|Clone|Alias|View|Squeeze|Unsqueeze)Backward\d")
_LOSS = re.compile(r"\w*(Loss|CrossEntropy)\w*Backward\d")

Kind = Literal["mean", "weighted mean", "sum of losses", "sum", "unknown"]


class _Term(NamedTuple):
    kind: Kind
    size: float  # a mean's rows, or a weighted mean's total weight
    scale: float  # the product of the factors between the term and the loss
    is_scaled: bool  # by a factor, even if that happens to be 1 here


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def _factor(node: Any) -> float | None:
    """What `node` multiplies its one differentiable input by, if that is known."""
    name, used = node.name(), [child is not None for child, _ in node.next_functions]
    is_of_scalar = name.startswith(("Mean", "Sum")) and saved_by(node, "self_sym_sizes") == ()
    if _LINEAR.fullmatch(name) or is_of_scalar:
        return 1.0
    if name.startswith("MulBackward") and sum(used) == 1:
        return _number(saved_by(node, "other" if used[0] else "self"))
    if name.startswith("DivBackward") and not any(used[1:]):
        divisor = _number(saved_by(node, "other"))
        return 1 / divisor if divisor else None
    return None


def _reduction(node: Any) -> tuple[Kind, float]:
    name = node.name()
    if name.startswith("MeanBackward"):
        return "mean", saved_by(node, "self_sym_sizes")[0]
    if name.startswith("SumBackward"):
        return "sum of losses" if _LOSS.fullmatch(node.next_functions[0][0].name()) else "sum", 0
    how = saved_by(node, "reduction") if _LOSS.fullmatch(name) else None
    if how == _MEAN and (total := saved_by(node, "total_weight")) is not None:
        return "weighted mean", float(total)
    if how == _MEAN and (scores := saved_by(node, "self")) is not None and scores.ndim:
        return "mean", len(scores)
    return "sum of losses" if how == _SUM else "unknown", 0


def _terms(loss: Tensor) -> dict[Any, _Term]:
    found, seen = {}, set[Any]()
    pending: list[tuple[Any, float, bool]] = [(loss.grad_fn, 1.0, False)] * (loss.numel() == 1)
    while pending and len(seen) < _MAX_NODES:
        node, scale, is_scaled = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if (factor := _factor(node)) is None:
                found[node] = _Term(*_reduction(node), scale, is_scaled)
            else:
                is_scaled |= node.name().startswith(("Mul", "Div"))
                pending += [(child, scale * factor, is_scaled) for child, _ in node.next_functions]
    return {} if pending else found


def _is_count(number: float) -> bool:
    return number >= 1 - 1e-6 and abs(number - round(number)) < 1e-4


def _counts(terms: Sequence[_Term], rows: Sequence[int]) -> Sequence[float] | None:
    """What one term is a mean over, on each rank that has samples."""
    kind, counts, scales = terms[0].kind, [t.size for t in terms], [t.scale for t in terms]
    if any(term.kind != kind for term in terms):
        return None
    if kind in ("sum", "sum of losses"):
        divisors = [1 / abs(scale) if scale else 0 for scale in scales]
        return divisors if all(map(_is_count, divisors)) and max(divisors) > 1 else None
    if len(set(scales)) > 1:  # the script has weighed it already
        return None
    return counts if kind == "weighted mean" or (kind == "mean" and counts == rows) else None


def _scaled(grads: Sequence[Tensor | None], ratio: float) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else grad * ratio for grad in grads)


def share_of_loss(loss: Tensor, rows: int, default: float, axis: Axis) -> float:
    """A collective. The factor of this rank's `loss` in the loss of the global batch.

    `rows` is 0 for a dummy batch. Terms that need another factor get it on their gradients.
    """
    own = _terms(loss) if rows else {}
    reports = axis.exchange_json("the terms of a loss", [rows, default, list(own.values())])
    position = sum(1 for count, _, _ in reports[: axis.rank] if count)
    sizes, defaults, listed = zip(*(report for report in reports if report[0]), strict=True)
    if not own or len(set(map(len, listed))) > 1:
        return default
    by_term = [[_Term(*one) for one in terms] for terms in zip(*listed, strict=True)]
    if all(t.kind == "sum of losses" and not t.is_scaled for terms in by_term for t in terms):
        return 1.0
    shares = []
    for terms in by_term:
        counts = _counts(terms, list(sizes))
        # A rank without targets still divides its sum by the global count.
        if not counts or not sum(counts) or (0 in defaults and "sum" in terms[0].kind):
            shares.append(default)
        else:
            shares.append(counts[position] / sum(counts))
    share = shares[0] if len(set(shares)) == 1 else default or max(shares)
    for node, wanted in zip(own, shares, strict=True):
        if wanted != share:
            node.register_prehook(lambda grads, ratio=wanted / share: _scaled(grads, ratio))
    return share
