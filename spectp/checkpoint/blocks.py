"""The building blocks of a save: where each tensor lives, and which file it goes to."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from spectp.checkpoint.flat_state import flat_state
from spectp.checkpoint.records import is_first_holder
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError, ShardError, expect
from spectp.spec.layout import Layout
from spectp.spec.mesh import DP, EP
from spectp.spec.specs import DistSpec, spec_of
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import ShardedTensor
from spectp.tensor.placement import placement
from spectp.zero.optimizer import ShardedOptimizer
from spectp.zero.wrapper_module import unwrapped

T = TypeVar("T")


@dataclass
class ParamDistMeta:
    """Says where one rank's piece of a parameter sits, for those who write their own files.

    Args:
        dp_rank: The rank's position among the data ranks.
        dp_world_size: The number of data ranks.
        tp_rank: The rank's position among the tensor ranks.
        tp_world_size: The number of tensor ranks.
        tp_shard_dims: The dims that the tensor ranks split, if any.
        tp_num_parts: Into how many pieces each of those dims is split.
        zero_numel: The number of elements that ZeRO shares out, if it shards the parameter.
        zero_orig_shape: The shape of those elements.
        spec: The exact split. The counts above describe only even ones.
    """

    dp_rank: int
    dp_world_size: int
    tp_rank: int
    tp_world_size: int
    tp_shard_dims: Sequence[int] | None = None
    tp_num_parts: Sequence[int] | None = None
    zero_numel: int | None = None
    zero_orig_shape: Sequence[int] | None = None
    spec: DistSpec | None = None

    def __post_init__(self) -> None:
        for name in ("tp_shard_dims", "tp_num_parts", "zero_orig_shape"):
            if getattr(self, name) is not None:
                setattr(self, name, list(getattr(self, name)))
        if not (0 <= self.dp_rank < self.dp_world_size and 0 <= self.tp_rank < self.tp_world_size):
            raise ShardError(f"each rank must be below its world size: {self}")

    @classmethod
    def of(cls, tensor: Tensor, pg: ProcessGroup) -> "ParamDistMeta":
        """Describes this rank's piece of a tensor.

        Args:
            tensor: A sharded or plain tensor.
            pg: The group to assume if the tensor has none.

        Returns:
            The description.
        """
        own, layout, _ = placement(tensor)
        pg, layout = own or pg, layout.effective
        tp, zero = layout.unsharded.splits, layout.zero_split or layout.on(EP)
        shard_shape = layout.unsharded.local_shape(tensor.shape, pg.mesh, pg.rank())
        return cls(
            pg.coordinate(zero.axis if zero else DP),
            pg.mesh.degree(zero.axis if zero else DP),
            pg.tp_local_rank(),
            pg.tp_world_size(),
            [split.dim for split in tp] or None,
            [split.cut.parts for split in tp] or None,
            torch.Size(shard_shape).numel() if zero else None,
            shard_shape if zero else None,
            spec_of(layout, tensor.ndim, pg.mesh),
        )

    @property
    def is_replica(self) -> bool:
        """Whether a lower rank holds the same piece."""
        return bool(
            (self.dp_rank and not self.zero_numel) or (self.tp_rank and not self.tp_shard_dims)
        )


def parse_size(size: int | str) -> int:
    """Bytes from a number, or from text such as "500MB" or "2GiB"."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if found is None or isinstance(size, bool):
        raise ShardError(f"a size is a number of bytes or text like '2GB', not {size!r}")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def in_shards(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Groups `items`, starting a new shard once the last has reached `limit` bytes (0: never)."""
    shards: list[list[T]] = [[]]
    size = 0
    for item in items:
        if limit and size >= limit:
            shards.append([])
            size = 0
        shards[-1].append(item)
        size += size_of(item)
    return shards


def ties(state: Mapping[str, Any]) -> dict[str, str]:
    """Maps each later name of a tied tensor to its first. `state` holds the parameters."""
    first: dict[int, str] = {}
    pairs = (
        (name, first.setdefault(id(t), name)) for name, t in state.items() if isinstance(t, Tensor)
    )
    return {name: original for name, original in pairs if name != original}


def bare_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside a wrapper such as accelerate's."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    expect(optimizer, torch.optim.Optimizer, "expected a torch optimizer")
    return optimizer


def optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return (
        optimizer.sharded_state_dict()
        if isinstance(optimizer, ShardedOptimizer)
        else optimizer.state_dict()
    )


def parameter_names(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """The names of the parameters in each of the optimizer's groups."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise CheckpointError("the optimizer holds a parameter that is not in the model")
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def state_owners(saved: dict[str, Any], names: list[list[str]]) -> dict[int, str]:
    """The name behind each index of an optimizer's state dict. `names` has each group's."""
    indices = (index for group in saved["param_groups"] for index in group["params"])
    return dict(zip(indices, (name for group in names for name in group), strict=True))


def _nbytes(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_nbytes, value.values()))
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0


def build_checkpoints(
    max_size: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    param_to_os: dict[str, int] | None = None,
    dist_meta: Mapping[str, ParamDistMeta] | None = None,
    eliminate_replica: bool = False,
) -> tuple[list[dict[str, Any]], list[dict[str, Any]], dict[str, Any]]:
    """Divides this rank's state into shards of a given size, for those who write their own files.

    Args:
        max_size: A new shard starts once the present one has so many bytes. 0 means never.
        model: A model, split or not.
        optimizer: Its optimizer, if that state is wanted too.
        param_to_os: Maps each parameter's name to its index in the optimizer's state. By default
            it is worked out.
        dist_meta: Where each parameter's piece sits. It is passed on in the result.
        eliminate_replica: Whether to leave out what a lower rank also holds, and the later names
            of tied weights.

    Returns:
        The model's shards, the optimizer's shards, and a dict that describes them. The tensors
        are this rank's own storage, not copies. An optimizer's shard holds `state` by index, and
        the first also `param_groups`. The dict has `dist_meta` and `params`. With an optimizer it
        also has `param_to_os`, and `paired_os`, which tells for each entry of the state whether
        it has its parameter's shape.
    """
    limit, model = parse_size(max_size), unwrapped(model)
    state = flat_state(model).values

    def is_kept(name: str, value: Any) -> bool:
        if not eliminate_replica:
            return True
        pg, layout, _ = placement(value if isinstance(value, ShardedTensor) else state[name])
        if pg is not None:
            split = layout if isinstance(value, ShardedTensor) else Layout()
            return is_first_holder(split, pg.mesh, pg.rank())
        return not (dist_meta and name in dist_meta and dist_meta[name].is_replica)

    def stored(value: Any) -> Any:
        return local_tensor(value).detach() if isinstance(value, Tensor) else value

    tied = ties(state) if eliminate_replica else {}
    kept = {
        name: stored(value)
        for name, value in state.items()
        if name not in tied and is_kept(name, value)
    }
    model_shards = [
        dict(shard) for shard in in_shards(kept.items(), lambda item: _nbytes(item[1]), limit)
    ]
    meta: dict[str, Any] = {"dist_meta": dist_meta, "params": list(kept)}
    if optimizer is None:
        return model_shards, [], meta

    optimizer = bare_optimizer(optimizer)
    saved = optimizer_state(optimizer)
    if param_to_os is None:
        names = parameter_names(model, optimizer)
        param_to_os = {name: index for index, name in state_owners(saved, names).items()}
    owners = {index: name for name, index in param_to_os.items()}
    if unknown := [index for index in saved["state"] if owners.get(index) not in state]:
        raise CheckpointError(
            f"optimizer state {unknown[0]!r} belongs to nothing in the model's state_dict"
        )
    meta["param_to_os"] = param_to_os
    meta["paired_os"] = {
        index: {
            key: key != "step"
            and isinstance(value, Tensor)
            and value.shape == state[owners[index]].shape
            for key, value in entry.items()
        }
        for index, entry in saved["state"].items()
    }
    entries = {
        index: {key: stored(value) for key, value in entry.items() if is_kept(owners[index], value)}
        for index, entry in saved["state"].items()
    }
    shards = in_shards(
        (item for item in entries.items() if item[1]), lambda item: _nbytes(item[1]), limit
    )
    optimizer_shards: list[dict[str, Any]] = [{"state": dict(shard)} for shard in shards]
    optimizer_shards[0]["param_groups"] = saved["param_groups"]
    return model_shards, optimizer_shards, meta
