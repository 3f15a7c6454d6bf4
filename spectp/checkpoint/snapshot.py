"""What one rank has to save: the manifest's contents, and its own tensors, file by file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint import blocks
from spectp.checkpoint.files import Item, dtype_name
from spectp.checkpoint.flat_state import flat_state
from spectp.checkpoint.optimizers import Optimizers, as_list, encode_optimizer
from spectp.checkpoint.rank_files import FilesByName, encode_random, in_files, split_keys
from spectp.checkpoint.records import Record, RecordDecoder, encode_records
from spectp.checkpoint.values import encode
from spectp.comm.process_group import ProcessGroup
from spectp.deferred.tensors import DeferredTensor
from spectp.errors import CheckpointError
from spectp.runtime import random_state
from spectp.spec.mesh import CP
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import LazyView, ShardedTensor
from spectp.tensor.wrapper import layout_of
from spectp.zero.wrapper_module import unwrapped


@dataclass
class Snapshot:
    contents: dict[str, Any]  # the manifest, but for what only the written files tell
    tensors: dict[str, Tensor]  # the pieces that this rank writes
    random: dict[str, Any]  # this rank's generators, encoded
    file_limit: int

    def files(self) -> FilesByName:
        return in_files((Item.of(*pair) for pair in self.tensors.items()), self.file_limit)

    def follow_first_rank(self, table: dict[str, Any], rank: int) -> None:
        """Takes the first rank's `layouts` and `tensors`, which must list this one's pieces."""
        if table == {key: self.contents[key] for key in table}:
            return
        theirs, ours = (
            _split_records(one, self.contents["ranks"]) for one in (table, self.contents)
        )
        for key in sorted(theirs.keys() | ours.keys()):
            records = theirs.get(key), ours.get(key)
            is_needed = any(record and record.is_written_by(rank) for record in records)
            if is_needed and records[0] != records[1]:
                raise CheckpointError(
                    f"rank {rank} and rank 0 disagree about {key!r}: they must save the same state"
                )
        self.contents |= table


def _split_records(table: dict[str, Any], ranks: int) -> dict[str, Record]:
    record_of = RecordDecoder(table["layouts"], ranks)
    return {key: record_of(table["tensors"][key]) for key in split_keys(table["tensors"])}


def _record(key: str, tensor: Tensor, pg: ProcessGroup) -> Record:
    """Describes `tensor` for the manifest, or raises if it cannot be saved."""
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
        own = tensor._meta.pg
        if (own.world_size(), own.rank()) != (pg.world_size(), pg.rank()):
            raise CheckpointError(
                f"cannot save {key!r}, which is split over other ranks than the model: take "
                "spectp.full_tensor of it"
            )
        return Record(
            tuple(tensor.shape), tensor.dtype, layout_of(tensor).effective, tensor._meta.pg.mesh
        )
    return Record(tuple(tensor.shape), tensor.dtype)


def _encode_model(state: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    tied = blocks.ties(state)
    encoded = {n: encode(v, f"model/{n}", tensors) for n, v in state.items() if n not in tied}
    return encoded | {name: encoded[first] for name, first in tied.items()}


def take_snapshot(
    model: nn.Module, optimizers: Optimizers, extra: object, limit: int | str, pg: ProcessGroup
) -> Snapshot:
    """Lists all that is to be saved. It neither communicates nor copies a tensor."""
    model, tensors = unwrapped(model), dict[str, Tensor]()
    state, encodings, _ = flat_state(model)
    contents: dict[str, Any] = {"mesh": pg.mesh.as_saved(), "ranks": pg.world_size()}
    contents |= {
        "model": _encode_model(state, tensors),
        "optimizers": [
            encode_optimizer(model, one, position, tensors)
            for position, one in enumerate(as_list(optimizers))
        ],
        "extra": encode(extra, "extra", tensors),
    }
    contents |= {"quantized": encodings} if encodings else {}
    records = {key: _record(key, tensor, pg) for key, tensor in tensors.items()}
    written = (key for key, record in records.items() if record.is_written_by(pg.rank()))
    return Snapshot(
        contents | encode_records(records),
        {key: local_tensor(tensors[key]).detach() for key in written},
        encode_random(random_state.capture()),
        blocks.parse_size(limit),
    )
