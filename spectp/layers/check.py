"""Checks that a module's specs fit it, and that its replicas still agree."""

import torch
from torch import nn

from spectp.comm.process_group import ProcessGroup
from spectp.comm.raw_memory import checksum
from spectp.errors import RankError, ShardError
from spectp.layers.modes import modes_of
from spectp.spec.mesh import TP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.placement import group_of_tensors, placement


def check_module(
    module: nn.Module,
    pg: ProcessGroup | None = None,
    recursive: bool = True,
    *,
    replicas: bool = False,
) -> None:
    """Checks that the specs of each module's parameters fit one of that module's modes.

    Args:
        module: The model.
        pg: The group that the parameters should be on. By default their own.
        recursive: Whether to check submodules too.
        replicas: Whether to check also that all copies of each parameter are equal, bit for bit.
            Every rank must then make the call.

    Raises:
        ShardError: A parameter is split in a way that fits no mode. The message gives the fix.
        RankError: The copies of a parameter differ.
    """
    names = {id(sub): name for name, sub in module.named_modules()}
    for sub in module.modules() if recursive else [module]:
        _check_specs(sub, pg, names)
    pg = pg or group_of_tensors(module.parameters())
    if replicas and pg is not None:
        _check_replicas(dict(module.named_parameters(recurse=recursive)), pg)


def _split_dim(parameter: torch.Tensor) -> int | None:
    split = placement(parameter)[1].on(TP)
    return None if split is None else split.dim


def _in_words(dim: int | None) -> str:
    return "replicated" if dim is None else f"split along dim {dim}"


def _check_specs(module: nn.Module, pg: ProcessGroup | None, names: dict[int, str]) -> None:
    """Raises unless the splits of `module`'s own parameters fit one of its modes."""
    own = dict(module.named_parameters(recurse=False, remove_duplicate=False))

    def describe(sub: nn.Module) -> str:
        name = names.get(id(sub))
        return f"{name!r} ({type(sub).__name__})" if name else type(sub).__name__

    def complain(name: str, found: str, wanted: str, fix: str) -> ShardError:
        holders = getattr(own[name], "shared_param_modules", [])
        sharing = "".join(f"; {describe(sub)} shares it" for sub in holders if sub is not module)
        return ShardError(
            f"parameter {name!r} of {describe(module)} is incorrectly sharded.\n"
            f"  found:  {found}\n  wanted: {wanted}{sharing}\n  fix:    {fix}"
        )

    for name, parameter in own.items():
        group, layout, _ = placement(parameter)
        if pg is not None and group is not None and layout and group.mesh.tp != pg.mesh.tp:
            raise complain(name, f"it is on {group}", f"it on {pg}", "init_module(module, pg=pg)")
    if any(placement(parameter)[1].unsharded.axes - {TP} for parameter in own.values()):
        return  # on a grid, any blocks will do
    modes = modes_of(module)
    if not modes:
        return
    governed = list(next(iter(modes.values())))
    modes["replicate"] = dict.fromkeys(governed)
    found = {name: _split_dim(own[name]) for dims in modes.values() for name in dims}
    if any(dims.items() <= found.items() for dims in modes.values()):
        return
    weight = governed[0]
    mode = next((m for m, dims in modes.items() if dims.get(weight) == found[weight]), "replicate")
    name, dim = next((name, dim) for name, dim in modes[mode].items() if found[name] != dim)
    spec = "ReplicaSpec()" if dim is None else f"ShardSpec([{dim}], [ranks])"
    raise complain(
        name,
        ", ".join(f"{key!r} is {_in_words(value)}" for key, value in found.items()),
        f"{name!r} {_in_words(dim)} under {mode!r}",
        f"{name}.set_tensor_spec({spec}), or init_module on this module with another mode",
    )


def _check_replicas(parameters: dict[str, nn.Parameter], pg: ProcessGroup) -> None:
    """A collective. Raises unless all ranks that hold the same shard have the same bytes."""
    everyone = pg.everyone
    sums = everyone.exchange_json(
        "check_module", [checksum(local_tensor(p)) for p in parameters.values()]
    )
    for index, (name, parameter) in enumerate(parameters.items()):
        group, layout, _ = placement(parameter)
        axes = sorted(layout.axes)
        first: dict[tuple[int, ...], int] = {}
        for rank, row in enumerate(sums):
            shard = tuple((group or pg).mesh.coordinate(axis, rank) for axis in axes)
            if sums[first.setdefault(shard, rank)][index] != row[index]:
                raise RankError(
                    f"replicas of {name!r} differ between rank {first[shard]} and rank {rank}. "
                    "Give the ranks of a tensor group the same inputs, and change weights in the "
                    "same way on all ranks"
                )
