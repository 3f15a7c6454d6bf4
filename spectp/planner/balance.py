"""Assigns each region's units to the ranks, and cuts its parameters to match.

Heads that do not divide go to the ranks that hold least so far, so the remainder rotates from layer
to layer. Regions that can be cut anywhere, such as MLPs, then even out the remaining imbalance.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from spectp.planner.dataflow import Analysis, Constraint, ParamDim
from spectp.planner.units import WHOLE_UNIT, compact, varying
from spectp.spec.cut import Cut, even_sizes

_FINE_UNITS_A_RANK = 8
_ALIGNMENT = 16  # wide dims are shifted in steps that suit the matrix kernels


class Choice(NamedTuple):
    dim: int
    cut: Cut
    is_source: bool


@dataclass
class _Region:
    sources: list[ParamDim] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    units: Tensor = field(default_factory=lambda: torch.empty(0))
    size: int = 0  # elements of all its parameters
    load: float = 0  # the same, where a quantised element counts for its share of a float
    rotates: bool = True


class _UnitGroup(NamedTuple):
    """A region's units of one kind. It may have several, such as heads beside an MLP's neurons."""

    units: Tensor
    size: float
    is_fine: bool
    rotates: bool


def _unit_groups(region: _Region, analysis: Analysis) -> Iterator[_UnitGroup]:
    """Groups units by the first source in which they have atoms, and by their width there."""
    found = [analysis.units.find(analysis.sources[source]) for source in region.sources]
    every, left = torch.cat(found), region.units
    for of_source in found:
        units, widths = of_source[torch.isin(of_source, left)].unique(return_counts=True)
        left = left[~torch.isin(left, units)]
        for width in widths.unique().tolist():
            alike = units[widths == width]
            share = int(torch.isin(every, alike).sum()) / int((every != WHOLE_UNIT).sum())
            is_fine = width <= 2 and len(alike) >= _FINE_UNITS_A_RANK * analysis.parts
            yield _UnitGroup(alike, region.load * share, is_fine, region.rotates)


def _regions(analysis: Analysis, least: int, size_ratios: dict[str, float]) -> list[_Region]:
    """Joins tied sources into regions. Returns those of at least `least` elements."""
    leader = {source: source for source in analysis.sources}

    def find(source: ParamDim) -> ParamDim:
        while leader[source] != source:
            leader[source] = source = leader[leader[source]]
        return source

    for first, second in analysis.ties:
        leader[find(second)] = find(first)
    regions: dict[ParamDim, _Region] = defaultdict(_Region)
    for source in analysis.sources:
        if source not in analysis.failed:
            regions[find(source)].sources.append(source)
    followed: dict[ParamDim, list[_Region]] = defaultdict(list)
    for constraint in analysis.constraints:
        if (region := regions.get(find(constraint.source))) is not None:
            region.constraints.append(constraint)
            followed[constraint.follower].append(region)
    for sharing in followed.values():
        if any(region is not sharing[0] for region in sharing):  # one bias table for all layers
            for region in sharing:
                region.rotates = False
    for region in regions.values():
        atoms = [analysis.sources[source] for source in region.sources]
        units = analysis.units.find(torch.cat(atoms)).unique()
        region.units = units[units != WHOLE_UNIT]
        names = {key.name for key in (*region.sources, *(f.follower for f in region.constraints))}
        region.size = sum(prod(analysis.shapes[name]) for name in names)
        region.load = sum(prod(analysis.shapes[n]) * size_ratios.get(n, 1) for n in sorted(names))
    return [region for region in regions.values() if region.size >= least and len(region.units) > 1]


def _assign(groups: list[_UnitGroup], parts: int) -> list[list[int]]:
    """For each group, how many of its units each rank gets."""
    counts, load = [list(even_sizes(len(group.units), parts)) for group in groups], [0.0] * parts
    for group, count in zip(groups, counts, strict=True):
        if not group.is_fine:
            if group.rotates:
                lightest = sorted(range(parts), key=load.__getitem__)
                count[:] = [count[lightest.index(rank)] for rank in range(parts)]
            load = [have + group.size * n / sum(count) for have, n in zip(load, count, strict=True)]
    excess = [have - sum(load) / parts for have in load]
    room = sum(group.size for group in groups if group.is_fine)
    for group, count in zip(groups, counts, strict=True):
        if group.is_fine:
            total = sum(count)
            step = (
                _ALIGNMENT if total % (_ALIGNMENT * parts) == 0 and total >= 64 * _ALIGNMENT else 1
            )
            wanted = [n - over / room * total for n, over in zip(count, excess, strict=True)]
            before = list(count)
            while True:
                gaps = [want - n for want, n in zip(wanted, count, strict=True)]
                taker = gaps.index(max(gaps))
                giver = min(
                    range(parts), key=lambda rank: gaps[rank] if count[rank] > step else torch.inf
                )
                if gaps[taker] - gaps[giver] <= step or count[giver] <= step:
                    break
                count[taker], count[giver] = count[taker] + step, count[giver] - step
            moved = zip(excess, count, before, strict=True)
            excess = [over + (n - old) * group.size / total for over, n, old in moved]
            room -= group.size
    return counts


def _cut(owners: Tensor, parts: int) -> Cut:
    ranks, lengths = owners.unique_consecutive(return_counts=True)
    return Cut.from_runs(parts, zip(ranks.tolist(), lengths.tolist(), strict=True))


def _join_blocks(analysis: Analysis, blocks: dict[ParamDim, int]) -> None:
    """Makes a unit of each block of a quantised weight, if enough of them are left to share out."""
    dims = [(source, torch.arange(len(atoms)), atoms) for source, atoms in analysis.sources.items()]
    joins = []
    for key, indices, labels in (*dims, *(one[:3] for one in analysis.constraints)):
        size = analysis.shapes[key.name][key.dim]
        count = size // blocks.get(key, size + 1)
        is_even = count % analysis.parts == 0 or count >= _FINE_UNITS_A_RANK * analysis.parts
        if count and is_even and len(analysis.units.find(labels).unique()) == size:
            indices, labels = torch.broadcast_tensors(indices // blocks[key], labels)
            joins.append((labels, labels.new_zeros(size).index_put((indices,), labels)[indices]))
    for pair in joins:
        analysis.units.join(*pair)


def choose_cuts(
    analysis: Analysis, least: int, blocks: dict[ParamDim, int], size_ratios: dict[str, float]
) -> dict[str, Choice]:
    """The cut of every parameter in a region of at least `least` elements."""
    if blocks:
        _join_blocks(analysis, blocks)
    regions, parts = _regions(analysis, least, size_ratios), analysis.parts
    choices: dict[str, Choice] = {}
    groups = [list(_unit_groups(region, analysis)) for region in regions]
    counts = iter(_assign([group for some in groups for group in some], parts))
    for region, some in zip(regions, groups, strict=True):
        assigned = [torch.arange(parts).repeat_interleave(torch.tensor(next(counts))) for _ in some]
        ranks = torch.cat(assigned)[torch.cat([group.units for group in some]).argsort()]

        def owners(labels: Tensor, region: _Region = region, ranks: Tensor = ranks) -> Tensor:
            places = torch.searchsorted(region.units, analysis.units.find(labels).contiguous())
            return ranks[places.clamp(max=len(ranks) - 1)]

        for source in region.sources:
            cut = _cut(owners(analysis.sources[source]), parts)
            choices.setdefault(source.name, Choice(source.dim, cut, is_source=True))
        followers: dict[ParamDim, Tensor] = {}
        for follower, indices, labels, _ in region.constraints:
            owner = compact(owners(labels))
            follows = set() < set(varying(owner)) <= set(varying(indices))
            if follows and follower.name not in choices:
                indices, owner = torch.broadcast_tensors(indices, owner)
                size = analysis.shapes[follower.name][follower.dim]
                found = followers.get(follower, torch.zeros(size, dtype=torch.int64))
                found = found.index_put((indices,), owner)
                if torch.equal(found[indices], owner):
                    followers[follower] = found
        for follower, owner in followers.items():
            choices.setdefault(
                follower.name, Choice(follower.dim, _cut(owner, parts), is_source=False)
            )
    return choices
