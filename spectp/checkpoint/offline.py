"""Inspects and converts checkpoints in one process, holding one tensor at a time."""

import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

from spectp.checkpoint import blocks, folder
from spectp.checkpoint.export_folder import staging_directory
from spectp.checkpoint.files import Item, as_checkpoint_error
from spectp.checkpoint.library_format import weight_files, write_model, write_weights
from spectp.checkpoint.optimizers import saved_optimizers
from spectp.checkpoint.rank_files import (
    FilesByName,
    encode_random,
    in_files,
    split_keys,
    with_reports,
    write_rank,
)
from spectp.checkpoint.reader import Reader
from spectp.checkpoint.records import ALONE, Record, encode_records
from spectp.checkpoint.saving import DEFAULT_SHARD_SIZE, PathLike
from spectp.errors import CheckpointError, ShardError
from spectp.planner.plan import Plan
from spectp.spec.cut import Cut
from spectp.spec.layout import WHOLE, Layout, Split, ranges_of, shape_of
from spectp.spec.mesh import MAX_RANKS, TP, Mesh

_TRAINING_FILE = re.compile(
    rf"{folder.DATA_FILE.pattern}|\..*|manifest\.json|trainer_state\.json|training_args\.bin|.*\.pt"
)
Progress = Callable[[int, int], object]  # called with (steps done, steps in all)


def inspect(path: PathLike) -> dict[str, Any]:
    """Summarises a checkpoint without reading its tensors.

    Args:
        path: The checkpoint's folder.

    Returns:
        Its format version, its degrees, its optimizer, and counts of its tensors, files and bytes.
    """
    with Reader.of(Path(path)) as reader, reader.parsing():
        weights = [record for key, record in reader.records.items() if key.startswith("model/")]
        kinds = [saved["kind"] for saved in saved_optimizers(reader.contents)]
        return {
            "version": folder.version_of(reader.contents),
            "tp_degree": reader.mesh.tp,
            "dp_degree": reader.mesh.dp,
            "depth": reader.mesh.depth,
            "tensors": len(weights),
            "split_tensors": sum(bool(record.layout) for record in weights),
            "elements": sum(prod(record.shape) for record in weights),
            "optimizer": ", ".join(kinds) or None,
            "files": len(reader.files),
            "bytes": sum(summary["size"] for summary in reader.files.values()),
        }


def check(path: PathLike, *, progress: Progress | None = None) -> None:
    """Verifies every byte of a checkpoint against its checksums.

    Args:
        path: The checkpoint's folder.
        progress: A function to call with the number of steps done, and the number in all.

    Raises:
        CheckpointError: A file is missing or damaged.
    """
    with Reader.of(Path(path)) as reader:
        for name in reader.files:
            reader.check_header(name)
        for done, (key, record) in enumerate(reader.records.items(), 1):
            reader.verify(key, record.whole())
            if progress:
                progress(done, len(reader.records))


def saved_weights(reader: Reader, with_ties: bool) -> dict[str, str]:
    """The key of each tensor in the model's state dict. Of a tie's names, the first comes first."""
    if "quantized" in reader.contents:
        raise CheckpointError(
            f"{str(reader.folder)!r} holds quantised weights, which only their library can turn "
            "into its own files: build the model, then call spectp.checkpoint.load and export"
        )
    with reader.parsing():
        named = reader.contents["model"].items()
        keys = {
            name: one["tensor"] for name, one in named if isinstance(one, dict) and "tensor" in one
        }
    return {name: key for name, key in keys.items() if with_ties or key == f"model/{name}"}


def export_saved(
    source: PathLike, target: PathLike, max_shard_size: int | str, model: Any = None
) -> list[str]:
    """Turns a Trainer's `checkpoint-N`, or any checkpoint, into a folder for `from_pretrained`.

    Returns the names of the files. An adapter is in such a folder already, and is only copied.
    `model`, a lazy one that reads from `source`, gives the weights its library's names.
    """
    source, limit = Path(source), blocks.parse_size(max_shard_size)
    if source.resolve() == Path(target).resolve():
        raise CheckpointError("export to another folder than the checkpoint's own")
    with Reader.of(source) as reader, as_checkpoint_error("export to", Path(target)):
        others = [path for path in source.iterdir() if not _TRAINING_FILE.fullmatch(path.name)]
        others = sorted({*others} - {*weight_files(source)})  # they may be another run's
        names = {path.name for path in others}
        keys = saved_weights(reader, with_ties="config.json" not in names)
        records = {name: reader.records[key] for name, key in keys.items()}
        items = [
            Item(n, r.shape, r.dtype, partial(reader.read, keys[n])) for n, r in records.items()
        ]
        with staging_directory(Path(target)) as staging:
            for path in others:
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, staging / path.name)
            if not any(staging.rglob("adapter_config.json")):
                if model is None:
                    write_weights(items, staging, limit)
                else:
                    write_model(model, staging, limit, lambda tensor: tensor.detach())
            return sorted(path.name for path in staging.iterdir())


def merge(
    source: PathLike,
    target: PathLike,
    *,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    progress: Progress | None = None,
) -> None:
    """Rewrites a checkpoint with every tensor whole, in one process.

    Args:
        source: The checkpoint's folder.
        target: The folder to write, which may be `source`.
        max_shard_size: The size at which another file is started.
        progress: A function to call with the number of steps done, and the number in all.
    """
    redist(source, target, 1, max_shard_size=max_shard_size, progress=progress)


def redist(
    source: PathLike,
    target: PathLike,
    tp_degree: int | None = None,
    *,
    plan: Plan | None = None,
    max_shard_size: int | str = DEFAULT_SHARD_SIZE,
    progress: Progress | None = None,
) -> None:
    """Rewrites a checkpoint for another number of tensor ranks, in one process.

    `load` reads any layout, so this only spares each rank some reading.

    Args:
        source: The checkpoint's folder.
        target: The folder to write, which may be `source`.
        tp_degree: Splits the dims that are split now evenly over so many ranks.
        plan: Splits as this plan says instead.
        max_shard_size: The size at which another file is started.
        progress: A function to call with the number of steps done, and the number in all.

    Raises:
        ShardError: Neither or both of `tp_degree` and `plan` were given.
    """
    if plan is not None and tp_degree is None:
        mesh = plan.mesh
    elif plan is None and tp_degree is not None:
        mesh = Mesh(tp_degree)
    else:
        raise ShardError("redist needs either tp_degree or plan")
    limit = blocks.parse_size(max_shard_size)
    if mesh.tp > MAX_RANKS:
        raise ShardError(f"tp_degree may be at most {MAX_RANKS}")
    with ExitStack() as stack:
        reading = stack.enter_context(ExitStack())
        reader = reading.enter_context(Reader.of(Path(source)))
        if plan is None:
            layouts = {key: _evened(record, mesh.tp) for key, record in reader.records.items()}
        else:
            layouts = _planned(reader, plan)
        records = {
            key: replace(record, layout=layouts[key], mesh=mesh if layouts[key] else ALONE)
            for key, record in reader.records.items()
            if not key.startswith("random/")  # which the indexes hold from version 4
        }
        contents = {k: v for k, v in reader.contents.items() if k not in ("optimizer", "random")}
        contents |= {"mesh": mesh.as_saved(), "ranks": mesh.size} | encode_records(records)
        contents["optimizers"] = saved_optimizers(reader.contents)
        rows, random = split_keys(contents["tensors"]), encode_random(reader.random_state(0, 0))
        by_rank = [_files(reader, records, rank, limit) for rank in range(mesh.size)]
        done, total = count(1), sum(map(len, by_rank))
        token = stack.enter_context(folder.replacing(Path(target)))

        def after_file() -> object:
            return progress and progress(next(done), total)

        reports = [
            write_rank(
                Path(target), folder.rank_prefix(token, rank), files, rows, random, after_file
            )
            for rank, files in enumerate(by_rank)
        ]
        reading.close()  # or the old files could not go
        in_place = Path(source).resolve() == Path(target).resolve()
        if in_place and folder.read_manifest(Path(source)) != reader.contents:
            raise CheckpointError(
                f"a newer checkpoint was saved to {str(source)!r} meanwhile, and is left as it is"
            )
        folder.commit(Path(target), token, with_reports(contents, token, reports))


def _files(reader: Reader, records: dict[str, Record], rank: int, limit: int) -> FilesByName:
    def item(key: str, record: Record) -> Item:
        ranges = ranges_of(record.shape, record.layout, record.mesh, rank)
        return Item(key, shape_of(ranges), record.dtype, partial(reader.read, key, ranges))

    return in_files((item(*pair) for pair in records.items() if pair[1].is_written_by(rank)), limit)


def _evened(record: Record, parts: int) -> Layout:
    """Along the dim that neighbouring ranks have split: the tensor ranks, if any."""
    split = min(record.layout.splits, key=lambda one: record.mesh.span(one.axis), default=None)
    if split is None:
        return WHOLE
    return Layout.of(
        [Split(TP, split.dim, Cut.even(split.cut.size, parts, split.cut.repeat))]
    ).effective


def _planned(reader: Reader, plan: Plan) -> dict[str, Layout]:
    """Each saved tensor's layout under `plan`. Optimizer state follows its parameter."""
    layouts = dict.fromkeys(reader.records, WHOLE)
    for name, entry in plan.items():
        if name in reader.contents.get("quantized", {}):
            parts = (key for key in layouts if key.startswith(f"model/{name}."))
            layouts |= {key: _evened(reader.records[key], plan.tp_degree) for key in parts}
            continue
        key = reader.contents["model"].get(name, {}).get("tensor")
        if key is None or reader.records[key].shape != entry.shape:
            raise CheckpointError(
                f"plan entry {name!r} matches no tensor of that shape in the checkpoint"
            )
        layouts[key] = plan.layout(name).effective
    for key, record in reader.records.items():
        name = key.removeprefix("optimizer/").rpartition("/")[0]
        if key.startswith("optimizer/") and name in plan:
            layouts[key] = plan.layout(name).effective.lined_up(plan[name].shape, record.shape)
    return layouts
