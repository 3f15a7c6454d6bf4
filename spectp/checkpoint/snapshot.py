"""What one rank has to save: the manifest's contents, and its own tensors, file by file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.files import dtype_name
from spectp.checkpoint.index import ALONE, Record
from spectp.checkpoint.model_state import model_state
from spectp.checkpoint.optimizers import Optimizers, as_list, encode_optimizer
from spectp.checkpoint.values import encode, is_inner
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


def _optimizer_contents(
    encoded: list[dict[str, Any]], tensors: dict[str, Tensor]
) -> dict[str, Any]:
    """The key "optimizers" makes it format 3, so it is used only where format 2 would not do."""
    has_outside = any("parameters" in one for one in encoded)
    if len(encoded) > 1 or has_outside or any(map(is_inner, tensors)):
        return {"optimizer": None, "optimizers": encoded}
    return {"optimizer": encoded[0] if encoded else None}


def take_snapshot(
    model: nn.Module, optimizers: Optimizers, extra: Any, limit: int | str, pg: ProcessGroup
) -> Snapshot:
    model, tensors = unwrapped(model), dict[str, Tensor]()
    state, encodings, _ = model_state(model)
    contents = {"mesh": pg.mesh.as_saved(), "model": _encode_model(state, tensors)}
    encoded = [encode_optimizer(model, o, n, tensors) for n, o in enumerate(as_list(optimizers))]
    contents["extra"] = encode(extra, "extra", tensors)
    contents |= _optimizer_contents(encoded, tensors)
    contents |= {"quantized": encodings} if encodings else {}
    records = {key: _record(key, tensor) for key, tensor in tensors.items()}
    held: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}, "state": {}}
    for key, record in records.items():
        if pg.rank() in blocks.first_holders(record.layout, record.mesh):
            of_kind = held.get(key.partition("/")[0], held["state"])
            of_kind[key] = local_tensor(tensors[key]).detach()
    size, rest = blocks.parse_size(limit), held.pop("state")
    shards = {
        kind: list(map(dict, blocks.in_shards(own.items(), lambda item: item[1].nbytes, size)))
        for kind, own in held.items()
    }
    own: dict[str, Tensor] = {}
    is_first = pg.coordinate(CP) == 0  # the other context ranks have the same random state
    random = encode(random_state.capture(), f"random/{pg.rank()}", own) if is_first else None
    return Snapshot(contents, records, shards | {"state": [rest | own]}, random, list(own))
