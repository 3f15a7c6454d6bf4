"""Saves a checkpoint: each rank writes its own files, then the first rank commits the manifest."""

import os
import warnings
from concurrent import futures
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spectp.checkpoint import blocks, folder, random_state, staging
from spectp.checkpoint.files import DTYPES, Item, drop_from_cache, dtype_name, write_file
from spectp.checkpoint.index import ALONE, Record, add_pieces
from spectp.checkpoint.values import encode
from spectp.comm.agreement import failing_together
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError
from spectp.layers.check import group_of_tensors
from spectp.plan.lazy import LazyTensor
from spectp.spec.layout import WHOLE
from spectp.tensor.boundaries import local_tensor
from spectp.tensor.classes import LazyView, ShardedTensor
from spectp.tensor.redistribute import layout_of
from spectp.zero.optimizer import ShardedOptimizer
from spectp.zero.wrapper import unwrapped

PathLike = str | os.PathLike[str]
DEFAULT_SHARD_SIZE = "4GB"
_running: list["PendingSave"] = []


def group_for(model: nn.Module, optimizer: Any = None) -> ProcessGroup:
    """A model that spectp has not touched is saved and loaded by its process alone."""
    own = group_of_tensors(model.parameters()) if isinstance(model, nn.Module) else None
    inner = getattr(optimizer, "optimizer", optimizer)
    return own or (
        inner.pg if isinstance(inner, ShardedOptimizer) else ProcessGroup.simulated(ALONE)
    )


@dataclass
class _Snapshot:
    contents: dict[str, Any]  # the manifest, but for files and tensors
    records: dict[str, Record]
    shards: dict[str, list[dict[str, Tensor]]]  # this rank's, by kind of file
    random: dict[str, Any]  # this rank's generators, encoded
    own_keys: list[str]  # and their tensors


def _record(key: str, tensor: Tensor) -> Record:
    if (
        isinstance(tensor, LazyTensor | LazyView)
        or tensor.is_meta
        or tensor.layout != torch.strided
    ):
        raise CheckpointError(
            f"cannot save {key!r}: it is lazy, meta or sparse, and has no dense data"
        )
    dtype_name(key, tensor.dtype)
    if isinstance(tensor, ShardedTensor):
        return Record(
            tuple(tensor.shape), tensor.dtype, layout_of(tensor).effective, tensor._meta.pg.mesh, []
        )
    return Record(tuple(tensor.shape), tensor.dtype, WHOLE, ALONE, [])


def _snapshot(
    model: nn.Module, optimizer: Any, extra: Any, limit: int | str, pg: ProcessGroup
) -> _Snapshot:
    model, tensors = unwrapped(model), dict[str, Tensor]()
    state = model.state_dict(keep_vars=True)
    tied = blocks.ties(state)
    contents: dict[str, Any] = {"mesh": asdict(pg.mesh), "optimizer": None}
    contents["model"] = {
        n: encode(v, f"model/{n}", tensors) for n, v in state.items() if n not in tied
    }
    contents["model"] |= {name: contents["model"][first] for name, first in tied.items()}
    if optimizer is not None:
        optimizer = blocks.bare_optimizer(optimizer)
        saved, names = blocks.optimizer_state(optimizer), blocks.parameter_names(model, optimizer)
        groups = list(zip(saved["param_groups"], names, strict=True))
        owners = {
            i: n for group, named in groups for i, n in zip(group["params"], named, strict=True)
        }
        contents["optimizer"] = {
            "kind": blocks.optimizer_kind(optimizer),
            "groups": encode(
                [group | {"params": named} for group, named in groups], "groups", tensors
            ),
            "state": {
                owners[i]: encode(one, f"optimizer/{owners[i]}", tensors)
                for i, one in saved["state"].items()
            },
        }
    contents["extra"] = encode(extra, "extra", tensors)
    records = {key: _record(key, tensor) for key, tensor in tensors.items()}

    dist_meta = {
        n: blocks.ParamDistMeta.of(t, pg) for n, t in state.items() if isinstance(t, Tensor)
    }
    of_model, of_optimizer, _ = blocks.build_checkpoints(
        blocks.parse_size(limit), model, optimizer, dist_meta=dist_meta, eliminate_replica=True
    )
    flat_optimizer = [
        {
            f"optimizer/{owners[i]}/{key}": value
            for i, one in shard["state"].items()
            for key, value in one.items()
        }
        for shard in of_optimizer
    ]
    flat_model = [{f"model/{name}": value for name, value in shard.items()} for shard in of_model]
    shards = {
        kind: [{key: value for key, value in shard.items() if key in records} for shard in flat]
        for kind, flat in (("model", flat_model), ("optimizer", flat_optimizer))
    }
    placed = {key for kind in shards.values() for shard in kind for key in shard}
    rest = {
        key: local_tensor(tensor).detach()
        for key, tensor in tensors.items()
        if key not in placed
        and pg.rank() in blocks.first_holders(records[key].layout, records[key].mesh)
    }
    own: dict[str, Tensor] = {}
    random = encode(random_state.capture(), f"random/{pg.rank()}", own)
    return _Snapshot(contents, records, shards | {"state": [rest | own]}, random, list(own))


def _write(path: Path, snapshot: _Snapshot, everyone: Axis) -> None:
    is_first = everyone.rank == 0
    with ExitStack() as stack:
        with failing_together(everyone, "checkpoint: start", CheckpointError):
            token = stack.enter_context(folder.replacing(path)) if is_first else None
        token = everyone.exchange_json("checkpoint: token", token)[0]
        written = {}
        with failing_together(everyone, "checkpoint: write", CheckpointError):
            for old in path.glob(f"*-rank{everyone.rank}-*.safetensors"):
                drop_from_cache(old)
            for kind, shards in snapshot.shards.items():
                for index, shard in enumerate(filter(None, shards)):
                    name = folder.data_file(token, everyone.rank, kind, index)
                    written[name] = write_file(
                        path / name, (Item.of(*item) for item in shard.items())
                    )
        own = {key: snapshot.shards["state"][0][key] for key in snapshot.own_keys}
        described = {key: [t.shape, dtype_name(key, t.dtype)] for key, t in own.items()}
        reports = everyone.exchange_json("checkpoint: files", [written, snapshot.random, described])
        with failing_together(everyone, "checkpoint: commit", CheckpointError):
            if is_first:
                folder.commit(path, token, _manifest(snapshot, reports))
                stack.close()


def _manifest(snapshot: _Snapshot, reports: list[Any]) -> dict[str, Any]:
    records, files = snapshot.records, dict[str, Any]()
    for rank, (written, _, described) in enumerate(reports):
        records |= {
            k: Record(tuple(shape), DTYPES[name], WHOLE, ALONE, [])
            for k, (shape, name) in described.items()
        }
        add_pieces(records, files, rank, written)
    tensors = {key: record.to_json(key) for key, record in records.items()}
    return snapshot.contents | {
        "random": [report[1] for report in reports],
        "files": files,
        "tensors": tensors,
    }


def _prepare(
    model: nn.Module, optimizer: Any, extra: Any, limit: int | str
) -> tuple[_Snapshot, ProcessGroup]:
    finish_running()
    pg = group_for(model, optimizer)
    with failing_together(pg.everyone, "checkpoint: prepare", CheckpointError):
        snapshot = _snapshot(model, optimizer, extra, limit, pg)
    return snapshot, pg


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    extra: Any = None,
) -> None:
    """Saves weights, buffers, optimizer state, random state and `extra` to the folder `path`.

    Every rank must call it, and see that folder. If it raises or is killed, the checkpoint that was
    there is intact. Buffers and `extra` are the first rank's.
    """
    snapshot, pg = _prepare(model, optimizer, extra, max_shard_size)
    _write(Path(path), snapshot, pg.everyone)


def _write_staged(path: Path, snapshot: _Snapshot, everyone: Axis) -> None:
    try:
        _write(path, snapshot, everyone)
    finally:
        staging.release()


class PendingSave:
    """A save that is still being written."""

    def __init__(self, future: "futures.Future[None]") -> None:
        self._future = future
        future.add_done_callback(self._warn)

    @staticmethod
    def _warn(future: "futures.Future[None]") -> None:
        if future.exception() is not None:  # in case nobody ever waits
            warnings.warn(f"a background save failed: {future.exception()}", stacklevel=1)

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """Returns once the checkpoint is complete on disk, or raises what went wrong."""
        if self in _running:
            _running.remove(self)
        self._future.result()

    result = wait


def async_save(
    path: PathLike,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    extra: Any = None,
) -> PendingSave:
    """`save`, but it returns as soon as the state is copied. Call `wait()` on the result."""
    snapshot, pg = _prepare(model, optimizer, extra, max_shard_size)
    staging.copy_in([shard for kind in snapshot.shards.values() for shard in kind])
    everyone = pg.background() if pg.world_size() > 1 else pg.everyone
    writer = futures.ThreadPoolExecutor(1, "spectp-save")  # Python waits for it before exiting
    _running.append(
        PendingSave(writer.submit(_write_staged, Path(path).absolute(), snapshot, everyone))
    )
    writer.shutdown(wait=False)
    return _running[-1]


def finish_running() -> None:
    """The next save or load waits for a background save, and raises its error if nobody has."""
    while _running:
        _running[0].wait()
