"""A plan: each parameter's specs, as data that can be printed, compared, saved and edited."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

from spectp.errors import ShardError
from spectp.spec.layout import Layout
from spectp.spec.mesh import MAX_RANKS, Mesh
from spectp.spec.specs import ComputeSpec, DistSpec, ReplicaSpec, ShardSpec

FORMAT, VERSION = "spectp-plan", 1
MAX_FILE_BYTES = 64 << 20
UNREACHED = "not reached by the example"
# What one use of a weight in each role costs, forward and backward.
_COLLECTIVES = {
    "col": "all-reduce in backward, shared by one input's uses",
    "col+gather": "all-gather; all-reduce in backward",
    "row": "all-reduce",
    "grid": "SUMMA broadcasts and reductions",
}


@dataclass(frozen=True)
class PlanEntry:
    shape: tuple[int, ...]
    itemsize: int
    spec: DistSpec = ReplicaSpec()  # noqa: RUF009
    compute: ComputeSpec | None = None
    role: str = field(default="whole", compare=False)  # "col", "col+gather", "row", "grid", "split"
    note: str = field(default="", compare=False)


@dataclass(frozen=True, repr=False)
class Plan(Mapping[str, PlanEntry]):
    """Maps each parameter's name to its entry. A tied parameter is listed under its first name."""

    tp_degree: int
    entries: dict[str, PlanEntry]
    depth: int | None = None

    def __getitem__(self, name: str) -> PlanEntry:
        return self.entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def mesh(self) -> Mesh:
        return Mesh(self.tp_degree, 1, self.depth)

    @property
    def unreached(self) -> list[str]:
        """The parameters that the example inputs did not use."""
        return [name for name, entry in self.items() if entry.note.startswith(UNREACHED)]

    def layout(self, name: str) -> Layout:
        try:
            return self[name].spec.resolve(self[name].shape, self.mesh)
        except ShardError as error:
            raise ShardError(f"plan entry {name!r}: {error}") from error

    def bytes_by_rank(self, name: str | None = None) -> list[int]:
        """What each rank stores of one parameter, or of all."""
        if name is None:
            columns = zip([0] * self.tp_degree, *map(self.bytes_by_rank, self), strict=True)
            return list(map(sum, columns))
        entry, layout, mesh = self[name], self.layout(name), self.mesh
        return [
            entry.itemsize * prod(layout.local_shape(entry.shape, mesh, r)) for r in range(mesh.tp)
        ]

    def __str__(self) -> str:
        folded: dict[tuple[Any, ...], list[str]] = {}
        for name, entry in self.items():
            key = (re.sub(r"(?<![^.])\d+(?![^.])", "*", name), entry.shape, entry.role, entry.note)
            folded.setdefault(key, []).append(name)
        rows = [("parameter", "n", "shape", "spec", "most a rank", "collectives; notes")]
        for (pattern, shape, role, note), names in folded.items():
            totals = map(sum, zip(*map(self.bytes_by_rank, names), strict=True))
            remark = "; ".join(filter(None, [_COLLECTIVES.get(role), note]))
            name, spec = names[0] if len(names) == 1 else pattern, self._in_words(names[0])
            rows.append(
                (
                    name,
                    str(len(names)),
                    "x".join(map(str, shape)),
                    spec,
                    human_bytes(max(totals)),
                    remark,
                )
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        whole = sum(entry.itemsize * prod(entry.shape) for entry in self.values())
        fullest = max(self.bytes_by_rank())
        share = f" ({fullest / whole:.0%})" if whole else ""
        return "\n".join(
            [
                *lines,
                f"{self.tp_degree} ranks; the fullest stores {human_bytes(fullest)} of "
                f"{human_bytes(whole)}{share}",
            ]
        )

    __repr__ = __str__

    def _in_words(self, name: str) -> str:
        parts = []
        for _, dim, cut in self.layout(name).splits:
            sizes = "/".join(map(str, cut.sizes)) if cut.parts <= 4 else f"up to {max(cut.sizes)}"
            segments = cut.repeat * len(cut.segments)
            parts.append(
                f"dim {dim}: {sizes}" + (f" in {segments} segments" if segments > 1 else "")
            )
        return " ".join([self[name].role, ", ".join(parts)]).strip()

    def to_json(self) -> str:
        def entry_json(entry: PlanEntry) -> str:
            compute = entry.compute and entry.compute.to_dict()
            return json.dumps(vars(entry) | {"spec": entry.spec.to_dict(), "compute": compute})

        head = {
            "format": FORMAT,
            "version": VERSION,
            "tp_degree": self.tp_degree,
            "depth": self.depth,
        }
        lines = (f"  {json.dumps(name)}: {entry_json(entry)}" for name, entry in self.items())
        return json.dumps(head)[:-1] + ', "parameters": {\n' + ",\n".join(lines) + "\n}}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        if len(text) > MAX_FILE_BYTES:
            raise ShardError(f"a plan may have at most {human_bytes(MAX_FILE_BYTES)}")
        try:
            data = json.loads(
                text.lstrip("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique
            )
        except (ValueError, RecursionError) as error:
            raise ShardError(f"the plan is not valid JSON: {error}") from error
        if (
            not isinstance(data, dict)
            or data.get("format") != FORMAT
            or not isinstance(data.get("parameters"), dict)
        ):
            raise ShardError(
                f'not a plan: it needs "format": "{FORMAT}" and "parameters", as Plan.save writes'
            )
        if data.get("version") != VERSION:
            raise ShardError(
                f"the plan has format version {data.get('version')!r:.20}, and this spectp reads "
                f"version {VERSION}: upgrade spectp, or make the plan again"
            )
        mesh = Mesh(data.get("tp_degree"), 1, data.get("depth"))  # type: ignore[arg-type]
        if mesh.tp > MAX_RANKS:
            raise ShardError(f"a plan may have at most {MAX_RANKS} ranks")
        plan = cls(
            mesh.tp,
            {name: _entry(name, one) for name, one in data["parameters"].items()},
            mesh.depth,
        )
        for name in plan:
            plan.layout(name)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        try:
            with open(path, "rb") as file:
                return cls.from_json(file.read(MAX_FILE_BYTES + 1))
        except (OSError, ShardError) as error:
            raise ShardError(f"cannot read the plan {os.fspath(path)!r}: {error}") from error


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise ValueError(f"{key!r} appears twice")
        data[key] = value
    return data


def _entry(name: str, data: Any) -> PlanEntry:
    try:
        compute = data.get("compute") and ComputeSpec.from_dict(data["compute"])
        parsed = {
            "shape": tuple(data["shape"]),
            "spec": ShardSpec.from_dict(data["spec"]),
            "compute": compute or None,
        }
        entry = PlanEntry(**data | parsed)
    except KeyError as error:
        raise ShardError(f"plan entry {name!r} lacks {error}") from error
    except (AttributeError, TypeError, ShardError) as error:
        raise ShardError(f"plan entry {name!r}: {error}") from error
    if not all(type(n) is int and n >= 0 for n in (*entry.shape, entry.itemsize)):
        raise ShardError(f"plan entry {name!r}: shape and itemsize must be whole numbers")
    if not (isinstance(entry.role, str) and isinstance(entry.note, str)):
        raise ShardError(f"plan entry {name!r}: role and note must be text")
    return entry


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
