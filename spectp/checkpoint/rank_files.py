"""One rank's files: its data, and the index that says where its pieces are.

A piece of a split tensor is listed only in its rank's index. The manifest therefore grows with
tensors plus ranks, and not with their product, and a rank reads only the indexes that it needs.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from spectp.checkpoint import blocks, folder
from spectp.checkpoint.files import DTYPES, Item, as_checkpoint_error, dtype_name, write_file
from spectp.checkpoint.values import decode, encode
from spectp.comm.raw_memory import memory_of

_KINDS = "model", "optimizer", "state"
FilesByName = dict[str, list[Item]]  # such as "model0"


class Piece(NamedTuple):
    file: str
    offset: int
    checksums: Sequence[int]  # of its chunks


def split_keys(tensors: Mapping[str, Any]) -> list[str]:
    """The keys in the manifest's `tensors` that an index has a row for, in that order."""
    return sorted(key for key, entry in tensors.items() if "layout" in entry)


def in_files(items: Iterable[Item], limit: int) -> FilesByName:
    by_kind: dict[str, list[Item]] = {kind: [] for kind in _KINDS}
    for item in items:
        by_kind.get(item.name.partition("/")[0], by_kind["state"]).append(item)
    return {
        f"{kind}{number}": shard
        for kind, alike in by_kind.items()
        for number, shard in enumerate(blocks.in_shards(alike, lambda item: item.nbytes, limit))
        if shard
    }


def encode_random(state: Mapping[str, Any]) -> dict[str, Any]:
    """A rank's random state with its few small tensors inline, for its index."""
    tensors: dict[str, Tensor] = {}
    value = encode(state, "random", tensors)
    inline = {key: [dtype_name(key, t.dtype), memory_of(t).hex()] for key, t in tensors.items()}
    return {"value": value, "tensors": inline}


def decode_random(encoded: Mapping[str, Any]) -> dict[str, Any]:
    def tensor(key: str) -> Tensor:
        dtype, data = encoded["tensors"][key]
        return torch.frombuffer(bytearray.fromhex(data), dtype=DTYPES[dtype])

    return decode(encoded["value"], tensor)


def write_rank(
    path: Path,
    prefix: str,
    files: FilesByName,
    rows: Sequence[str],
    random: Mapping[str, Any],
    after_file: Callable[[], object] = bool,
) -> dict[str, Any]:
    """Writes the files, and an index with these `rows`. Returns what the manifest needs of them."""
    summaries, pieces = {}, dict[str, Piece]()
    for name, items in files.items():
        written = write_file(path / folder.data_file(prefix, name), items)
        summaries[folder.data_file(prefix, name)] = written["summary"]
        pieces |= {key: Piece(name, **part) for key, part in written["parts"].items()}
        after_file()
    numbers = {name: number for number, name in enumerate(files)}
    listed = [pieces.pop(key, Piece("", 0, [])) for key in rows]
    index = {
        "files": list(files),
        "file": [numbers.get(piece.file, -1) for piece in listed],
        "offset": [piece.offset for piece in listed],
        "chunks": [len(piece.checksums) for piece in listed],
        "checksums": [checksum for piece in listed for checksum in piece.checksums],
        "random": random,
    }
    text, name = json.dumps(index, separators=(",", ":")).encode(), folder.index_file(prefix)
    with as_checkpoint_error("write", path / name), open(path / name, "xb") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    summary = {"size": len(text), "header_size": len(text), "header_checksum": zlib.crc32(text)}
    whole = {
        k: p._replace(file=folder.data_file(prefix, p.file))._asdict() for k, p in pieces.items()
    }
    return {"files": summaries | {name: summary}, "whole": whole}


def with_reports(contents: dict[str, Any], token: str, reports: Iterable[Any]) -> dict[str, Any]:
    """The manifest's `contents`, completed by what `write_rank` has returned on each rank."""
    files, tensors = dict[str, Any](), dict(contents["tensors"])
    for report in reports:
        files |= report["files"]
        tensors |= {key: tensors[key] | {"piece": one} for key, one in report["whole"].items()}
    return contents | {"token": token, "files": files, "tensors": tensors}


class Index:
    """A rank's index as it was read. Arrays keep it small, since a load may need hundreds."""

    def __init__(self, prefix: str, index: Mapping[str, Any]) -> None:
        self._files = [folder.data_file(prefix, name) for name in index["files"]]
        self._file = numpy.array(index["file"], numpy.int32)
        self._offset = numpy.array(index["offset"], numpy.int64)
        self._starts = numpy.cumsum([0, *index["chunks"]], dtype=numpy.int32)
        self._checksums = numpy.array(index["checksums"], numpy.uint32)

    def piece(self, row: int) -> Piece:
        if (number := self._file[row]) < 0:
            raise ValueError("a rank's piece is missing")
        checksums = self._checksums[self._starts[row] : self._starts[row + 1]].tolist()
        return Piece(self._files[number], int(self._offset[row]), checksums)
