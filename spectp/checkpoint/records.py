"""What a checkpoint says of each tensor, and which ranks' pieces hold a given part of it.

A model has thousands of tensors and few layouts. So whatever takes time in proportion to the
number of ranks is worked out once for each layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch

from spectp.checkpoint.files import DTYPES, Overlap, Ranges, dtype_name
from spectp.spec.layout import WHOLE, Layout, ranges_of
from spectp.spec.mesh import MAX_RANKS, Mesh
from spectp.spec.specs import ShardSpec

ALONE = Mesh(1)


def is_first_holder(layout: Layout, mesh: Mesh, rank: int) -> bool:
    """Whether no lower rank has the same piece."""
    axes = (split.axis for split in layout.splits)
    return rank == sum(mesh.coordinate(axis, rank) * mesh.span(axis)[0] for axis in axes)


@dataclass(frozen=True)
class Record:
    """A saved tensor's whole shape and dtype, and how its pieces are spread over the ranks."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout = WHOLE
    mesh: Mesh = ALONE

    def is_written_by(self, rank: int) -> bool:
        return is_first_holder(self.layout, self.mesh, rank)

    def whole(self) -> Ranges:
        return ranges_of(self.shape, WHOLE, ALONE, 0)

    def overlaps(self, wanted: Ranges) -> list[tuple[int, Overlap]]:
        """Each rank whose piece has some of `wanted`, and what it has."""
        return _overlaps(self, tuple(map(tuple, wanted)))


@lru_cache(maxsize=128)
def _overlaps(record: Record, ranges: Any) -> list[tuple[int, Overlap]]:
    wanted, ranks = list(map(list, ranges)), [0]
    for axis, dim, cut in record.layout.splits:
        owners = [owner for owner, size in enumerate(cut.restricted(wanted[dim]).sizes) if size]
        ranks = [rank + record.mesh.span(axis)[0] * owner for rank in ranks for owner in owners]
    stored = (ranges_of(record.shape, record.layout, record.mesh, rank) for rank in ranks)
    found = zip(ranks, (Overlap(one, wanted, record.dtype) for one in stored), strict=True)
    return [(rank, overlap) for rank, overlap in found if overlap.byte_ranges()]


def encode_records(records: Mapping[str, Record]) -> dict[str, Any]:
    """The manifest's `layouts` and `tensors`, still without the pieces of whole tensors."""
    numbers: dict[tuple[Layout, Mesh], int] = {}
    tensors: dict[str, Any] = {}
    for key, record in records.items():
        tensors[key] = {"shape": list(record.shape), "dtype": dtype_name(key, record.dtype)}
        if record.layout:
            tensors[key]["layout"] = numbers.setdefault((record.layout, record.mesh), len(numbers))
    layouts = [
        [
            {"dim": dim, "stride": mesh.span(axis)[0], "repeat": cut.repeat}
            | {"sizes": list(map(list, cut.segments))}
            for axis, dim, cut in sorted(layout.splits, key=lambda split: mesh.span(split.axis))
        ]
        for layout, mesh in numbers
    ]
    return {"layouts": layouts, "tensors": tensors}


def _checked(record: Record) -> Record:
    if record.mesh.size > MAX_RANKS or min(record.shape, default=0) < 0:
        raise ValueError("its shape or its number of ranks is impossible")
    return record


class RecordDecoder:
    """Reads entries of `tensors`, in any version of the format."""

    def __init__(self, layouts: list[Any], ranks: int) -> None:
        self._layouts, self._mesh = layouts, Mesh(ranks)
        self._layout = cache(self._resolve)

    def _resolve(self, number: int, shape: tuple[int, ...]) -> Layout:
        splits = self._layouts[number]
        counts = [len(split["sizes"][0]) for split in splits]
        return ShardSpec(
            [split["dim"] for split in splits],
            counts,
            sizes=[split["sizes"] for split in splits],
            segments=[split["repeat"] for split in splits],
            axes=[f"tp/{split['stride']}x{n}" for split, n in zip(splits, counts, strict=True)],
        ).resolve(shape, self._mesh)

    def __call__(self, entry: dict[str, Any]) -> Record:
        shape, dtype = tuple(entry["shape"]), DTYPES[entry["dtype"]]
        if "spec" in entry:  # up to version 3
            mesh = _checked(Record(shape, dtype, WHOLE, Mesh(**entry.get("mesh", {"tp": 1})))).mesh
            return Record(
                shape, dtype, ShardSpec.from_dict(entry["spec"]).resolve(shape, mesh), mesh
            )
        if "layout" in entry:
            return _checked(Record(shape, dtype, self._layout(entry["layout"], shape), self._mesh))
        return _checked(Record(shape, dtype))
