"""A plan: each parameter's specs, as data that can be printed, compared, saved and edited."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from math import inf, prod
from pathlib import Path
from typing import Any

from spectp.errors import ShardError, version_problem
from spectp.planner.table import human_bytes, plan_table
from spectp.spec.layout import Layout
from spectp.spec.mesh import MAX_RANKS, Mesh
from spectp.spec.specs import ComputeSpec, DistSpec, ReplicaSpec, ShardSpec

FORMAT, VERSION = "spectp-plan", 2  # 1 is still written where every itemsize is a whole number
MAX_FILE_BYTES = 64 << 20
UNREACHED = "not reached by the example"


@dataclass(frozen=True)
class PlanEntry:
    shape: tuple[int, ...]
    itemsize: float  # a quantised weight's includes its scales
    spec: DistSpec = ReplicaSpec()  # noqa: RUF009
    compute: ComputeSpec | None = None
    role: str = field(default="whole", compare=False)  # "col", "col+gather", "row", "grid", "split"
    note: str = field(default="", compare=False)


@dataclass(frozen=True, repr=False)
class Plan(Mapping[str, PlanEntry]):
    """Maps each parameter's name to how it is split. `init_module` and `make_plan` return one.

    An entry has the parameter's `shape`, its `spec` and `compute` spec, and a `role` and a `note`
    that explain the choice. A tied parameter is listed under its first name.

    Args:
        tp_degree: The number of tensor ranks.
        entries: The entry of each parameter.
        depth: The depth of the grid, for 2.5D.
    """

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
        """The mesh of the tensor ranks.

        :meta private:
        """
        return Mesh(self.tp_degree, 1, self.depth)

    @property
    def unreached(self) -> list[str]:
        """The parameters that the example inputs did not use."""
        return [name for name, entry in self.items() if entry.note.startswith(UNREACHED)]

    def layout(self, name: str) -> Layout:
        """The layout of the parameter `name`.

        :meta private:
        """
        try:
            return self[name].spec.resolve(self[name].shape, self.mesh)
        except ShardError as error:
            raise ShardError(f"plan entry {name!r}: {error}") from error

    def bytes_by_rank(self, name: str | None = None) -> list[int]:
        """Counts the memory that the weights take.

        Args:
            name: One parameter's name. By default all parameters count.

        Returns:
            The bytes that each tensor rank stores.
        """
        if name is None:
            columns = zip([0] * self.tp_degree, *map(self.bytes_by_rank, self), strict=True)
            return list(map(sum, columns))
        entry, layout, mesh = self[name], self.layout(name), self.mesh
        return [
            round(entry.itemsize * prod(layout.local_shape(entry.shape, mesh, r)))
            for r in range(mesh.tp)
        ]

    def __str__(self) -> str:
        return plan_table(self)

    __repr__ = __str__

    def to_json(self) -> str:
        """Returns the plan as JSON text, with one line for each parameter."""

        def entry_json(entry: PlanEntry) -> str:
            compute = entry.compute and entry.compute.to_dict()
            return json.dumps(vars(entry) | {"spec": entry.spec.to_dict(), "compute": compute})

        head = {
            "format": FORMAT,
            "version": 1 if all(type(e.itemsize) is int for e in self.values()) else VERSION,
            "tp_degree": self.tp_degree,
            "depth": self.depth,
        }
        lines = (f"  {json.dumps(name)}: {entry_json(entry)}" for name, entry in self.items())
        return json.dumps(head)[:-1] + ', "parameters": {\n' + ",\n".join(lines) + "\n}}\n"

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        """Reads what `to_json` has returned.

        Args:
            text: The JSON text.

        Returns:
            The plan.

        Raises:
            ShardError: The text is no plan, or is from a newer spectp.
        """
        if len(text) > MAX_FILE_BYTES:
            raise ShardError(f"a plan may have at most {human_bytes(MAX_FILE_BYTES)}")
        if not text.strip():
            raise ShardError("the plan is empty")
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
        if problem := version_problem(data.get("version"), VERSION):
            raise ShardError(f"this is not a plan that spectp can read: {problem}")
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
        """Writes the plan to a JSON file, which `init_module` takes as `plan=`.

        Args:
            path: The file.
        """
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads what `save` has written.

        Args:
            path: The file.

        Returns:
            The plan.

        Raises:
            ShardError: The file cannot be read, or holds no plan.
        """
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
    """Reads and checks one parameter's entry in a plan's file."""
    keys = [one.name for one in fields(PlanEntry)]
    if not isinstance(data, dict) or not {"shape", "itemsize", "spec"} <= data.keys() <= set(keys):
        raise ShardError(
            f"plan entry {name!r} needs shape, itemsize and spec, and may have only "
            f"{', '.join(keys)}: {data!r:.200}"
        )
    try:
        compute = data.get("compute") and ComputeSpec.from_dict(data["compute"])
        parsed: dict[str, Any] = {
            "shape": tuple(data["shape"]),
            "spec": ShardSpec.from_dict(data["spec"]),
            "compute": compute or None,
        }
        entry = PlanEntry(**data | parsed)
    except (TypeError, ShardError) as error:
        raise ShardError(f"plan entry {name!r}: {error}") from error
    is_size = type(entry.itemsize) in (int, float) and 0 <= entry.itemsize < inf
    if not (is_size and all(type(n) is int and n >= 0 for n in entry.shape)):
        raise ShardError(f"plan entry {name!r}: shape must be whole numbers, and itemsize a size")
    if not (isinstance(entry.role, str) and isinstance(entry.note, str)):
        raise ShardError(f"plan entry {name!r}: role and note must be text")
    return entry
