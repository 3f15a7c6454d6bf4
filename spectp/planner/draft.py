"""A plan in the making, and the ways to fill it that need no trace."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from spectp.errors import ShardError
from spectp.layers.modes import modes_of
from spectp.planner.plan import Plan, PlanEntry
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split
from spectp.spec.mesh import COL, ROW, TP, Mesh
from spectp.spec.specs import ComputeSpec, ReplicaSpec, ShardSpec, spec_of


class Decision(NamedTuple):
    layout: Layout = WHOLE
    role: str = "whole"
    note: str = ""


class Draft:
    """A `Decision` for each parameter. Later ones replace earlier ones, until `finish`."""

    def __init__(self, module: nn.Module, mesh: Mesh, recursive: bool) -> None:
        self.module, self.mesh = module, mesh
        self.modules = (
            dict(module.named_modules(remove_duplicate=False)) if recursive else {"": module}
        )
        self.parameters = dict(module.named_parameters(recurse=recursive))
        self.names = {id(parameter): name for name, parameter in self.parameters.items()}
        self.decisions = dict.fromkeys(self.parameters, Decision())
        self.matrices: dict[str, tuple[int, int]] = {}  # (input dim, output dim), where traced
        self._given: set[str] = set()  # by a spec of the user's

    def own(self, module: nn.Module) -> dict[str, str]:
        """The plan's name for each of `module`'s own parameters."""
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        return {key: self.names[id(parameter)] for key, parameter in own}

    def split(
        self, name: str, dim: int | None, role: str, note: str = "", cut: Cut | None = None
    ) -> None:
        """Splits along the tensor axis. A cut that was chosen for the same dim earlier is kept."""
        if dim is None:
            self.decisions[name] = Decision(note=note)
            return
        earlier = self.decisions[name].layout.on(TP)
        if cut is None and earlier is not None and earlier.dim == dim:
            cut = earlier.cut
        cut = cut or Cut.even(self.parameters[name].shape[dim], self.mesh.tp)
        self.decisions[name] = Decision(Layout.of([Split(TP, dim, cut)]), role, note)

    def block(
        self, name: str, dims: tuple[int, int], cuts: Mapping[int, Cut], note: str = ""
    ) -> None:
        """Cuts a weight's input dim over the grid's rows, and its output dim over the columns."""
        shape, q = self.parameters[name].shape, self.mesh.side
        splits = (
            Split(a, d, cuts.get(d) or Cut.even(shape[d], q))
            for a, d in zip((ROW, COL), dims, strict=True)
        )
        self.decisions[name] = Decision(Layout.of(splits), "grid", note)

    def apply_mode(self, module: nn.Module, mode: str, note: str = "") -> bool:
        """False if `module` has nothing to split in that mode."""
        own, dims = self.own(module), modes_of(module).get(mode)
        if mode == "replicate":
            dims = dict.fromkeys(own)
        elif dims is None:
            traced = {
                key: self.matrices[name] for key, name in own.items() if name in self.matrices
            }
            dims = {key: pair[mode == "col"] for key, pair in traced.items()}
        for index, (key, dim) in enumerate(dims.items()):
            self.split(own[key], dim, "split" if index else mode, note)
        return bool(dims)

    def keep_whole(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            self.apply_mode(module, "replicate")

    def keep_tied(self, ties: Mapping[str, str]) -> None:
        """Keeps parameters that share memory whole, whatever their modules' modes say."""
        for name in ties.keys() & self.parameters.keys():
            self.decisions[name] = Decision(note=f"shares memory with {ties[name]}")
            self._given.add(name)

    def align(self) -> None:
        """Fits each bias to its weight, which a tie or the planner may have cut another way."""
        for module in self.modules.values():
            own = self.own(module)
            for dims in modes_of(module).values():
                (weight, weight_dim), *others = ((own[key], dim) for key, dim in dims.items())
                layout = self.decisions[weight].layout
                lead = layout.on(TP)
                if not layout or (lead and lead.dim == weight_dim):
                    for name, dim in others:
                        self._follow(name, dim if lead else None, lead and lead.cut)

    def _follow(self, name: str, dim: int | None, cut: Cut | None) -> None:
        if name not in self._given and (dim is not None or self.decisions[name].layout):
            fits = dim is not None and cut and self.parameters[name].shape[dim] == cut.size
            self.split(name, dim, "split", cut=cut if fits else None)

    def override(self, entries: Mapping[str, Any]) -> None:
        """Applies `plan=` entries in order. A glob may match modules or parameters."""
        parameters = {
            f"{prefix}.{key}".lstrip("."): (module, key)
            for prefix, module in self.modules.items()
            for key in self.own(module)
        }
        for glob, choice in entries.items():
            is_spec = isinstance(choice, ShardSpec | ReplicaSpec)
            if not isinstance(glob, str) or not (is_spec or choice in ("col", "row", "replicate")):
                raise ShardError(
                    f"plan entry {glob!r}: {choice!r} is not 'col', 'row', 'replicate' or a spec"
                )
            prefixes = tuple(
                f"{name}." if name else "" for name in self.modules if _matches(name, glob)
            )
            matched = [
                at
                for name, at in parameters.items()
                if _matches(name, glob) or name.startswith(prefixes)
            ]
            if not matched:
                close = get_close_matches(glob, [*self.modules, *parameters], n=3)
                hint = f"; close names: {', '.join(close)}" if close else ""
                raise ShardError(
                    f"plan entry {glob!r} matches nothing: no module or parameter "
                    f"has such a name{hint}"
                )
            if is_spec or choice == "replicate":
                for module, key in matched:
                    self._give(glob, self.own(module)[key], choice if is_spec else ReplicaSpec())
                continue
            note = f"plan entry {glob!r}"
            applied = [self.apply_mode(module, choice, note) for module in dict(matched)]
            if not any(applied):
                raise ShardError(
                    f"plan entry {glob!r} matches only modules that have no {choice!r} mode, such "
                    f"as {type(matched[0][0]).__name__}. Give a ShardSpec, or use "
                    "spectp.register_module"
                )

    def _give(self, glob: str, name: str, spec: ShardSpec | ReplicaSpec) -> None:
        try:
            layout = spec.resolve(self.parameters[name].shape, self.mesh)
        except ShardError as error:
            raise ShardError(f"plan entry {glob!r}, for {name!r}: {error}") from error
        self.decisions[name] = Decision(
            layout, "split" if layout else "whole", f"plan entry {glob!r}"
        )
        self._given.add(name)

    def finish(self, compute: ComputeSpec, verbatim: bool) -> Plan:
        """With `verbatim`, every split parameter gets `compute` as it is."""
        entries = {}
        for name, (layout, role, note) in self.decisions.items():
            parameter, gathers = self.parameters[name], role == "col+gather" and not verbatim
            spec = spec_of(layout, parameter.ndim, self.mesh)
            own = replace(compute, output_replicate=True) if gathers else compute
            entries[name] = PlanEntry(
                tuple(parameter.shape),
                parameter.itemsize,
                spec,
                own if layout else None,
                role,
                note,
            )
        return Plan(self.mesh.tp, entries, self.mesh.depth)


def _matches(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)
