"""Labels and units: the planner's way to say which indices must stay on one rank.

An *atom* is one index of one dim of one parameter. A tensor's *labels* say which atom each of its
elements stems from: an integer tensor that broadcasts to its shape. Views move labels as they move
data. Ops that combine elements join their atoms into *units*, such as an attention head.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

WHOLE_UNIT = 0  # atoms joined to this one are needed whole by some op


class Units:
    """Union-find over atoms, many at a time. A unit is named by its lowest atom."""

    def __init__(self) -> None:
        self._parent, self.count = torch.arange(1 << 16), 1

    def new_atoms(self, count: int) -> Tensor:
        start, self.count = self.count, self.count + count
        if self.count > len(self._parent):
            self._parent = torch.cat(
                [self._parent, torch.arange(len(self._parent), 2 * self.count)]
            )
        return torch.arange(start, self.count)

    def find(self, labels: Tensor) -> Tensor:
        units = self._parent[labels]
        while not torch.equal(above := self._parent[units], units):
            self._parent[units] = units_above = self._parent[above]
            units = units_above
        return units

    def join(self, first: Tensor, second: Tensor) -> None:
        first, second = torch.broadcast_tensors(first, second)
        while not torch.equal(first := self.find(first), second := self.find(second)):
            high, low = torch.maximum(first, second), torch.minimum(first, second)
            self._parent.scatter_reduce_(0, high.flatten(), low.flatten(), "amin")

    def present(self, labels: Tensor) -> Tensor:
        """The units of `labels`, as small a tensor as can be."""
        return compact(self.find(labels))


def compact(labels: Tensor) -> Tensor:
    """Shrinks to size 1 every dim along which nothing changes."""
    for dim in varying(labels):
        first = labels.narrow(dim, 0, 1)
        if torch.equal(labels, first.expand_as(labels)):
            labels = first
    return labels


def varying(labels: Tensor) -> list[int]:
    return [dim for dim, size in enumerate(labels.shape) if size > 1]


def first_along(labels: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        labels = labels.narrow(dim, 0, 1)
    return labels


def reshape(labels: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """The labels after a reshape, spelled out only along the dims that it mixes them into."""
    spelled: list[int] = []
    result: list[int] = []
    while len(spelled) < len(old) or len(result) < len(new):
        i, j = len(spelled), len(result)
        end_i, end_j = min(i + 1, len(old)), min(j + 1, len(new))
        while prod(old[i:end_i]) != prod(new[j:end_j]):
            if prod(old[i:end_i]) < prod(new[j:end_j]):
                end_i += 1
            else:
                end_j += 1
        varies = prod(labels.shape[i:end_i]) > 1
        spelled += old[i:end_i] if varies else [1] * (end_i - i)
        result += new[j:end_j] if varies else [1] * (end_j - j)
    return compact(labels.expand(spelled).reshape(result))
