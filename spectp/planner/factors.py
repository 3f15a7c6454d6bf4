"""Moves labels between an op's operands and results, as its rule relates their dims."""

from collections.abc import Hashable

from torch import Tensor

from spectp.planner.trace import Event
from spectp.planner.units import compact, first_along, varying
from spectp.tensor.rules import Dims, Rule


class FactorSpace:
    """Lines the operands of one op up, with one dim for each factor of its rule."""

    def __init__(self, rule: Rule, event: Event) -> None:
        self.rule, self.event, self.groups = rule, event, rule.groups or {}
        named = (factor for dims in (*rule.outputs, *rule.inputs) for factor in dims)
        self.factors: list[Hashable] = [f for f in dict.fromkeys(named) if f is not None]
        self._sizes = dict.fromkeys(self.factors, 1)
        for dims, value in zip(
            (*rule.inputs, *rule.outputs), event.inputs + event.outputs, strict=False
        ):
            for factor, size in zip(dims, value.shape, strict=False):
                self._sizes[factor] = max(self._sizes.get(factor, 1), size)
        self._operands = [dims for index, dims in enumerate(rule.inputs) if index != rule.addend]
        self.summed = [
            i for i, f in enumerate(self.factors) if all(f not in d for d in rule.outputs)
        ]
        self.shared = [i for i, f in enumerate(self.factors) if all(f in d for d in self._operands)]

    def only_in(self, position: int) -> set[int]:
        """The factors that one operand alone brings to the result."""
        own = (f for f in self.rule.inputs[position] if sum(f in d for d in self._operands) == 1)
        return {self.factors.index(factor) for factor in own if factor is not None} - set(
            self.summed
        )

    def enter(self, labels: Tensor, index: int) -> Tensor:
        dims = self.rule.inputs[index]
        for dim in varying(labels):
            size = 0 if dims[dim] is None else self._sizes[dims[dim]]
            if labels.shape[dim] < size:  # each stands for a group of heads
                labels = labels.repeat_interleave(size // labels.shape[dim], dim)
        return rearranged(labels, dims, self.factors)

    def leave(self, labels: Tensor, index: int) -> Tensor:
        return compact(rearranged(labels, self.factors, self.rule.outputs[index]))


def rearranged(labels: Tensor, old: Dims, new: Dims) -> Tensor:
    kept = [old.index(factor) for factor in new if factor is not None and factor in old]
    dropped = [dim for dim in range(len(old)) if dim not in kept]
    shape = [labels.shape[old.index(f)] if f is not None and f in old else 1 for f in new]
    return first_along(labels, dropped).permute(kept + dropped).reshape(shape)
