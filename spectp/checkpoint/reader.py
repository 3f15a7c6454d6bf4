"""Reads any part of a checkpoint's tensors back, and verifies its checksums."""

import json
import zlib
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from spectp.checkpoint import folder as folders
from spectp.checkpoint.files import CHUNK_BYTES, Overlap, Ranges, as_checkpoint_error, read_into
from spectp.checkpoint.rank_files import Index, Piece, decode_random, split_keys
from spectp.checkpoint.records import Record, RecordDecoder
from spectp.checkpoint.values import decode
from spectp.errors import CheckpointError
from spectp.spec.layout import shape_of
from spectp.spec.mesh import Mesh

_MALFORMED = LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError


class Reader:
    """A checkpoint whose manifest is sound, and whose files are there at the right size.

    Ranks that load together each look for a `share` of the files, and for those that they read.
    """

    @classmethod
    @contextmanager
    def of(cls, folder: Path, share: slice = slice(None)) -> Iterator["Reader"]:
        with folders.reading(folder) as contents:
            yield cls(folder, contents, share)

    def __init__(self, folder: Path, contents: dict[str, Any], share: slice) -> None:
        self.folder, self.contents = folder, contents
        self._checked_headers: set[str] = set()
        self._indexes: dict[int, Index] = {}
        self._buffer = memoryview(bytearray(CHUNK_BYTES))
        with self.parsing():
            self.files: dict[str, Any] = contents["files"]
            for name in self.files:
                if not folders.DATA_FILE.fullmatch(name):
                    raise CheckpointError(
                        f"the manifest names {name!r:.200}, which is outside the checkpoint's own "
                        "files"
                    )
            for name in list(self.files)[share]:
                self._check_size(name)
            self.mesh = Mesh(**contents["mesh"])
            self.ranks: int = contents.get("ranks", self.mesh.size)  # with the context ranks
            self._rows = {key: row for row, key in enumerate(split_keys(contents["tensors"]))}
            self.records: dict[str, Record] = {}
            record_of = RecordDecoder(contents.get("layouts", []), self.ranks)
            room = sum(summary["size"] for summary in self.files.values())
            for key, entry in contents["tensors"].items():
                with self.parsing(f" at {key!r}"):
                    self.records[key] = record = record_of(entry)
                    if prod(record.shape) * record.dtype.itemsize > room:
                        raise ValueError("it is larger than its files")

    @contextmanager
    def parsing(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except _MALFORMED as error:
            raise CheckpointError(
                f"manifest.json in {str(self.folder)!r} is malformed{where}: {error!r}"
            ) from error

    def _check_size(self, name: str) -> None:
        path, size = self.folder / name, self.files[name]["size"]
        if not path.is_file():
            raise CheckpointError(f"{str(path)!r} is missing")
        if path.stat().st_size != size:
            raise CheckpointError(
                f"{str(path)!r} is truncated or corrupt: it has "
                f"{path.stat().st_size} bytes, not {size}"
            )

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = self.folder / name
        with as_checkpoint_error("read", path), open(path, "rb") as file:
            yield file

    def _matches(self, file: BinaryIO, start: int, length: int, expected: int) -> bool:
        crc = 0
        for at in range(start, start + length, CHUNK_BYTES):
            chunk = self._buffer[: start + length - at]
            read_into(file, at, chunk)
            crc = zlib.crc32(chunk, crc)
        return crc == expected

    def check_header(self, name: str) -> None:
        """Verifies the checksum of a file's header. The whole of an index counts as its header."""
        if name not in self._checked_headers:
            self._check_size(name)
            summary = self.files[name]
            with self._open(name) as file:
                if not self._matches(file, 0, summary["header_size"], summary["header_checksum"]):
                    raise CheckpointError(
                        f"{file.name!r} is corrupt: its header's checksum does not match"
                    )
            self._checked_headers.add(name)

    def _read_index(self, rank: int) -> tuple[str, dict[str, Any]]:
        prefix = folders.rank_prefix(self.contents["token"], rank)
        self.check_header(name := folders.index_file(prefix))
        with self._open(name) as file:
            return prefix, json.load(file)

    def _piece(self, key: str, rank: int) -> Piece:
        entry = self.contents["tensors"][key]
        if "layout" in entry:
            if rank not in self._indexes:
                self._indexes[rank] = Index(*self._read_index(rank))
            return self._indexes[rank].piece(self._rows[key])
        if "pieces" in entry:  # up to version 3, in the order of their ranks
            pieces = entry["pieces"]
            found = pieces[bisect_left(pieces, rank, key=lambda piece: piece["rank"])]
            if found["rank"] != rank and self.records[key].layout:
                raise ValueError("a rank's piece is missing")
            return Piece(found["file"], found["offset"], found["checksums"])
        return Piece(**entry["piece"])

    def _pieces(self, key: str, wanted: Ranges) -> list[tuple[Piece, Overlap]]:
        with self.parsing(f" at {key!r}"):
            found = [
                (self._piece(key, rank), at) for rank, at in self.records[key].overlaps(wanted)
            ]
            for (name, offset, checksums), overlap in found:
                fits = 0 <= offset <= self.files[name]["size"] - overlap.stored_bytes
                if not fits or len(checksums) != -(-overlap.stored_bytes // CHUNK_BYTES):
                    raise ValueError("a piece does not fit its file")
        return found

    def verify(self, key: str, wanted: Ranges) -> None:
        """Checks the checksum of every chunk that `copy` would read for the `wanted` ranges."""
        for piece, overlap in self._pieces(key, wanted):
            self.check_header(piece.file)
            spans = (
                range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))
                for start, stop in overlap.byte_ranges()
            )
            with self._open(piece.file) as file:
                for chunk in sorted({chunk for span in spans for chunk in span}):
                    start = chunk * CHUNK_BYTES
                    length = min(CHUNK_BYTES, overlap.stored_bytes - start)
                    if not self._matches(
                        file, piece.offset + start, length, piece.checksums[chunk]
                    ):
                        raise CheckpointError(
                            f"{file.name!r} is corrupt: a checksum of {key!r} does not match"
                        )

    def copy(self, key: str, wanted: Ranges, target: Tensor) -> None:
        """Fills `target`, unchecked: call `verify` first."""
        for piece, overlap in self._pieces(key, wanted):
            with self._open(piece.file) as file:
                overlap.copy(file, piece.offset, target)

    def read(self, key: str, wanted: Ranges | None = None) -> Tensor:
        record = self.records[key]
        wanted = record.whole() if wanted is None else wanted
        self.verify(key, wanted)
        target = torch.empty(shape_of(wanted), dtype=record.dtype, device="cpu")
        self.copy(key, wanted, target)
        return target

    def random_state(self, dp_rank: int, tp_rank: int) -> dict[str, Any]:
        """The random state of the first context rank at this place of the mesh."""
        with self.parsing():
            if "random" in self.contents:  # up to version 3
                return decode(self.contents["random"][dp_rank * self.mesh.tp + tp_rank], self.read)
            rank = dp_rank * (self.ranks // self.mesh.dp) + tp_rank
            return decode_random(self._read_index(rank)[1]["random"])
