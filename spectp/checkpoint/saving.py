"""Saves a checkpoint: each rank writes its own files, then the first rank commits the manifest."""

import json
import mmap
import os
import sys
import warnings
from concurrent import futures
from contextlib import ExitStack, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from torch import nn

from spectp.call_stack import signal_being_handled
from spectp.checkpoint import folder, staging
from spectp.checkpoint.files import drop_from_cache
from spectp.checkpoint.optimizers import Optimizers
from spectp.checkpoint.rank_files import split_keys, with_reports, write_rank
from spectp.checkpoint.records import ALONE
from spectp.checkpoint.snapshot import Snapshot, take_snapshot
from spectp.comm.agreement import propagate_errors
from spectp.comm.axis import Axis
from spectp.comm.process_group import ProcessGroup
from spectp.comm.torch_transport import Channel
from spectp.errors import CheckpointError
from spectp.interruption import signals_held
from spectp.runtime.guards import finish_checks
from spectp.tensor.placement import group_of_tensors
from spectp.tensor.unshard import outside_model
from spectp.zero.interrupted_steps import steps_taken
from spectp.zero.wrapper_module import unwrapped

PathLike = str | os.PathLike[str]
DEFAULT_SHARD_SIZE = "4GB"
_running: list["PendingSave"] = []
_serials = count()
_last_written: dict[Path, list[str]] = {}  # this rank's files in its latest save
_BYTES_A_FILE = 150  # in the manifest


def group_for(model: nn.Module) -> ProcessGroup:
    """A model that spectp has not touched is saved and loaded by its process alone."""
    own = group_of_tensors(model.parameters()) if isinstance(model, nn.Module) else None
    return own or ProcessGroup.simulated(ALONE)


def _write(path: Path, snapshot: Snapshot, everyone: Axis, serial: int) -> None:
    """A collective. Every rank writes its files, and then the first commits the manifest."""
    is_first, contents = everyone.rank == 0, snapshot.contents
    with ExitStack() as stack:
        with propagate_errors(everyone, "checkpoint: start", CheckpointError):
            token = stack.enter_context(folder.replacing(path)) if is_first else None
        token = everyone.broadcast_json("checkpoint: token", token)
        with propagate_errors(everyone, "checkpoint: write", CheckpointError):
            for old in _last_written.pop(path.resolve(), ()):
                drop_from_cache(path / old)
            prefix, rows = folder.rank_prefix(token, everyone.rank), split_keys(contents["tensors"])
            report = write_rank(path, prefix, snapshot.files(), rows, snapshot.random)
            _last_written.clear()
            _last_written[path.resolve()] = list(report["files"])
        # Only the first rank has whole tensors, so what it sends need not list them.
        mine = json.dumps(report | {"whole": {}}).encode()
        others = everyone.exchange_bytes("checkpoint: files", mine)[1:]
        with propagate_errors(everyone, "checkpoint: commit", CheckpointError):
            if is_first:
                reports = [report, *map(json.loads, others)]
                folder.commit(path, token, with_reports(contents, token, reports), serial)
                stack.close()


def _manifest_bytes(snapshot: Snapshot) -> int:
    """Roughly, on the first rank: no other writes more files than it does."""
    files = (len(snapshot.files()) + 1) * snapshot.contents["ranks"]
    return len(json.dumps(snapshot.contents)) + _BYTES_A_FILE * files


def _prepare(
    model: nn.Module, optimizer: Optimizers, extra: object, limit: int | str, everyone: Axis
) -> Snapshot:
    """Finds all that can be wrong with a save before any data is written."""
    finish_checks(pg := group_for(model), everyone)
    with propagate_errors(everyone, "checkpoint: prepare", CheckpointError), outside_model():
        steps = steps_taken(unwrapped(model))
        snapshot = take_snapshot(model, optimizer, extra, limit, pg)
        if everyone.rank == 0:
            folder.check_manifest_size(_manifest_bytes(snapshot))
    has_part = any(key.startswith(("model/", "optimizer/")) for key in snapshot.tensors)
    counts = set(everyone.exchange_json("checkpoint: steps", steps if has_part else None)) - {None}
    if len(counts) > 1:
        raise CheckpointError(
            f"the ranks were interrupted at different steps ({sorted(counts)}), so their parts do "
            "not belong together, and nothing was saved"
        )
    table = {key: snapshot.contents[key] for key in ("layouts", "tensors")}
    table = everyone.broadcast_json("checkpoint: tensors", table)
    with propagate_errors(everyone, "checkpoint: compare", CheckpointError):
        snapshot.follow_first_rank(table, everyone.rank)
    return snapshot


def _interrupting_signal() -> int | None:
    """The signal whose handler has called us; 0 on the way out after Ctrl-C or `sys.exit`."""
    is_leaving = isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit)
    return signal_being_handled() or (0 if is_leaving else None)


def save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    extra: object = None,
) -> None:
    """Saves weights, buffers, optimizer state, random state and `extra` to the folder `path`.

    Every rank must call it, and see that folder. If it raises or is killed, the checkpoint that was
    there is intact. Buffers and `extra` are the first rank's. A signal handler may call it,
    wherever the signal finds each rank.

    Args:
        path: The checkpoint's folder.
        model: A model, split or not.
        optimizer: One optimizer, or a list. Tensors that they step and the model does not hold,
            such as master copies, are saved too.
        max_shard_size: The size at which a rank starts another file.
        extra: Tensors, numbers, text and containers of those, which `load` returns.

    Raises:
        CheckpointError: A rank could not write, or `extra` holds something else.

    Example:
        >>> spectp.checkpoint.save("run/last", model, optimizer, extra={"step": step})
    """
    pg, interrupting = group_for(model), _interrupting_signal()
    if interrupting is None:
        finish_running()
    # What was interrupted may hold the usual connections, and be waiting for this rank.
    everyone = pg.everyone if interrupting is None else pg.side_axis(Channel.INTERRUPT)
    serial = next(_serials)
    with nullcontext() if interrupting is None else signals_held(ignored=interrupting):
        if interrupting is not None:
            pg.refuse_waiting_devices()
        snapshot = _prepare(model, optimizer, extra, max_shard_size, everyone)
        _write(Path(path), snapshot, everyone, serial)


def _write_staged(block: mmap.mmap, *args: Any) -> None:
    try:
        _write(*args)
    finally:
        staging.release(block)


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
        """Returns whether the save has ended, with or without an error."""
        return self._future.done()

    def wait(self) -> None:
        """Returns once the checkpoint is complete on disk, or raises what went wrong."""
        futures.wait([self._future])  # if this is interrupted, the save is still running
        if self in _running:
            _running.remove(self)
        self._future.result()


def async_save(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    extra: object = None,
) -> PendingSave:
    """Like `save`, but returns as soon as the state is copied, and writes in the background.

    Args:
        path: The checkpoint's folder.
        model: A model, split or not.
        optimizer: One optimizer, or a list.
        max_shard_size: The size at which a rank starts another file.
        extra: Tensors, numbers, text and containers of those, which `load` returns.

    Returns:
        The running save. Its `wait()` returns once the checkpoint is on disk, or raises what went
        wrong, and its `done()` tells whether it has ended.
    """
    if _interrupting_signal() is not None:  # the process may be about to end
        save(path, model, optimizer, max_shard_size=max_shard_size, extra=extra)
        (finished := futures.Future[None]()).set_result(None)
        return PendingSave(finished)
    finish_running()
    pg, serial = group_for(model), next(_serials)
    snapshot = _prepare(model, optimizer, extra, max_shard_size, pg.everyone)
    block = staging.copy_in(snapshot.tensors)
    everyone = pg.side_axis(Channel.BACKGROUND)
    writer = futures.ThreadPoolExecutor(1, "spectp-save")  # Python waits for it before exiting
    with signals_held():
        work = writer.submit(
            _write_staged, block, Path(path).absolute(), snapshot, everyone, serial
        )
        _running.append(pending := PendingSave(work))
        writer.shutdown(wait=False)
    return pending


def finish_running() -> None:
    """The next save or load waits for a background save, and raises its error if nobody has."""
    while _running:
        _running[0].wait()


os.register_at_fork(after_in_child=_running.clear)  # their threads stay behind
