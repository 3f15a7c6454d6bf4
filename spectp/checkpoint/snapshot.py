"""What one rank has to save: the manifest's contents, and its own tensors, file by file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.files import dtype_name
from spectp.checkpoint.index import ALONE, Record
from spectp.checkpoint.model_state import model_state
from spectp.checkpoint.values import encode
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import CheckpointError
from spectp.runtime import random_state
from spectp.spec.layout import WHOLE
from spectp.spec.mesh import CP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import LazyView, ShardedTensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.wrapper_module import unwrapped


@dataclass
class Snapshot:
    contents: dict[str, Any]  # the manifest, but for files and tensors
    records: dict[str, Record]
    shards: dict[str, list[dict[str, Tensor]]]  # this rank's, by kind of file
    random: dict[str, Any] | None  # this rank's generators, encoded
    own_keys: list[str]  # and their tensors


def _record(key: str, tensor: Tensor) -> Record:
    if (
        isinstance(tensor, DeferredTensor | LazyView)
        or tensor.is_meta
        or tensor.layout != torch.strided
    ):
        raise CheckpointError(
            f"cannot save {key!r}: it is lazy, meta or sparse, and has no dense data"
        )
    dtype_name(key, tensor.dtype)
    if CP in layout_of(tensor).axes:
        raise CheckpointError(
            f"cannot save {key!r}, which is split along the sequence: take spectp.full_tensor of it"
        )
    if isinstance(tensor, ShardedTensor):
        return Record(
            tuple(tensor.shape), tensor.dtype, layout_of(tensor).effective, tensor._meta.pg.mesh, []
        )
    return Record(tuple(tensor.shape), tensor.dtype, WHOLE, ALONE, [])


def _encode_model(state: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    tied = blocks.ties(state)
    encoded = {n: encode(v, f"model/{n}", tensors) for n, v in state.items() if n not in tied}
    return encoded | {name: encoded[first] for name, first in tied.items()}


def _encode_optimizer(
    model: nn.Module, optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """Parameters go by name, where the optimizer numbers them."""
    saved, owners = blocks.optimizer_state(optimizer), blocks.state_owners(model, optimizer)
    groups = [one | {"params": [owners[i] for i in one["params"]]} for one in saved["param_groups"]]
    return {
        "kind": type(optimizer).__name__,
        "groups": encode(groups, "groups", tensors),
        "state": {
            owners[i]: encode(one, f"optimizer/{owners[i]}", tensors)
            for i, one in saved["state"].items()
        },
    }


def _own_shards(
    model: nn.Module, state: dict[str, Any], optimizer: Any, limit: int | str, pg: ProcessGroup
) -> dict[str, list[dict[str, Any]]]:
    """The model's and the optimizer's values that this rank writes, under the manifest's keys."""
    dist_meta = {
        n: blocks.ParamDistMeta.of(t, pg) for n, t in state.items() if isinstance(t, Tensor)
    }
    of_model, of_optimizer, meta = blocks.build_checkpoints(
        blocks.parse_size(limit), model, optimizer, dist_meta=dist_meta, eliminate_replica=True
    )
    owners = {index: name for name, index in meta.get("param_to_os", {}).items()}
    return {
        "model": [{f"model/{name}": value for name, value in one.items()} for one in of_model],
        "optimizer": [
            {
                f"optimizer/{owners[index]}/{key}": value
                for index, entry in shard["state"].items()
                for key, value in entry.items()
            }
            for shard in of_optimizer
        ],
    }


def take_snapshot(
    model: nn.Module, optimizer: Any, extra: Any, limit: int | str, pg: ProcessGroup
) -> Snapshot:
    model, tensors = unwrapped(model), dict[str, Tensor]()
    optimizer = None if optimizer is None else blocks.bare_optimizer(optimizer)
    state, encodings, _ = model_state(model)
    contents = {
        "mesh": pg.mesh.as_saved(),
        "model": _encode_model(state, tensors),
        "optimizer": None if optimizer is None else _encode_optimizer(model, optimizer, tensors),
        "extra": encode(extra, "extra", tensors),
    } | ({"quantized": encodings} if encodings else {})
    records = {key: _record(key, tensor) for key, tensor in tensors.items()}
    shards = {
        kind: [{key: value for key, value in shard.items() if key in records} for shard in files]
        for kind, files in _own_shards(model, state, optimizer, limit, pg).items()
    }
    placed = {key for kind in shards.values() for shard in kind for key in shard}
    rest = {
        key: local_tensor(tensor).detach()
        for key, tensor in tensors.items()
        if key not in placed
        and pg.rank() in blocks.first_holders(records[key].layout, records[key].mesh)
    }
    own: dict[str, Tensor] = {}
    is_first = pg.coordinate(CP) == 0  # the other context ranks have the same random state
    random = encode(random_state.capture(), f"random/{pg.rank()}", own) if is_first else None
    return Snapshot(contents, records, shards | {"state": [rest | own]}, random, list(own))
