"""Saves a checkpoint: each rank writes its own files, then the first rank commits the manifest."""

import os
import warnings
from concurrent import futures
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spectp.checkpoint import folder, staging
from spectp.checkpoint.files import DTYPES, Item, drop_from_cache, dtype_name, write_file
from spectp.checkpoint.index import ALONE, Record, add_pieces
from spectp.checkpoint.snapshot import Snapshot, take_snapshot
from spectp.comm.agreement import failing_together
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.errors import CheckpointError
from spectp.spec.layout import WHOLE
from spectp.tensor.placement import group_of_tensors
from spectp.zero.optimizer import ShardedOptimizer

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


def _write(path: Path, snapshot: Snapshot, everyone: Axis) -> None:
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


def _manifest(snapshot: Snapshot, reports: list[Any]) -> dict[str, Any]:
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
) -> tuple[Snapshot, ProcessGroup]:
    finish_running()
    pg = group_for(model, optimizer)
    with failing_together(pg.everyone, "checkpoint: prepare", CheckpointError):
        snapshot = take_snapshot(model, optimizer, extra, limit, pg)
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


def _write_staged(path: Path, snapshot: Snapshot, everyone: Axis) -> None:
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
