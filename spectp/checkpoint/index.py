"""The manifest's record of one tensor, and reading any part of it back with its checksums."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from spectp.checkpoint.blocks import first_holders
from spectp.checkpoint.files import (
    CHUNK_BYTES,
    DTYPES,
    Overlap,
    Ranges,
    dtype_name,
    explaining,
    read_into,
)
from spectp.checkpoint.folder import DATA_FILE, reading
from spectp.errors import CheckpointError
from spectp.spec.layout import WHOLE, Layout, ranges_of
from spectp.spec.mesh import DP, EP, MAX_RANKS, Mesh
from spectp.spec.specs import ShardSpec, spec_of

ALONE = Mesh(1)


@dataclass
class Record:
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: Layout
    mesh: Mesh
    pieces: list[dict[str, Any]]  # each: rank, file, offset, checksums

    def in_saved_axes(self) -> "Record":
        """The same pieces, on the format's mesh: tensor ranks, and the outermost split as "dp".

        Where ZeRO splits a rank's experts further, the expert axis becomes a factor of "tp".
        """
        mesh, outer = self.mesh, self.layout.zero_split or self.layout.on(EP)
        if outer is None:
            return replace(self, mesh=Mesh(mesh.tp, mesh.dp, mesh.depth))
        rest, inner, depth = self.layout.without(outer.axis), mesh.tp, mesh.depth
        if rest.on(EP):
            factors = (s._replace(axis="tp/{}x{}".format(*mesh.span(s.axis))) for s in rest.splits)
            rest, inner, depth = Layout.of(factors), mesh.tp * mesh.ep, None
        pieces = [
            piece | {"rank": mesh.coordinate(outer.axis, rank) * inner + rank % inner}
            for piece in self.pieces
            for rank in [piece["rank"]]
        ]
        layout, saved = rest.plus(outer._replace(axis=DP)), Mesh(inner, outer.cut.parts, depth)
        return replace(self, layout=layout, mesh=saved, pieces=pieces)

    def to_json(self, key: str) -> dict[str, Any]:
        holders = [piece["rank"] for piece in self.pieces]
        if self.layout and holders != first_holders(self.layout, self.mesh):
            raise CheckpointError(
                f"not every rank saved its part of {key!r}: they must save the same state"
            )
        if len(self.pieces) != 1 and not self.layout:
            raise CheckpointError(
                f"the ranks disagree about {key!r}: they must save the same state"
            )
        spec = spec_of(self.layout, len(self.shape), self.mesh).to_dict()
        data = {"shape": self.shape, "dtype": dtype_name(key, self.dtype), "spec": spec}
        return (
            data | ({"mesh": self.mesh.as_saved()} if self.layout else {}) | {"pieces": self.pieces}
        )

    @classmethod
    def from_json(cls, data: dict[str, Any], files: dict[str, Any]) -> "Record":
        shape, mesh = tuple(data["shape"]), Mesh(**data.get("mesh", {"tp": 1}))
        dtype = DTYPES[data["dtype"]]
        room = sum(files[piece["file"]]["size"] for piece in data["pieces"])
        if (
            mesh.size > MAX_RANKS
            or min(shape, default=0) < 0
            or torch.Size(shape).numel() * dtype.itemsize > room
        ):
            raise ValueError("it is larger than its files")
        layout = ShardSpec.from_dict(data["spec"]).resolve(shape, mesh)
        record = cls(shape, dtype, layout, mesh, data["pieces"])
        record.to_json("it")
        for piece in record.pieces:
            size = record.piece_bytes(piece)
            fits = 0 <= piece["offset"] <= files[piece["file"]]["size"] - size
            if not fits or len(piece["checksums"]) != -(-size // CHUNK_BYTES):
                raise ValueError("a piece does not fit its file")
        return record

    def piece_bytes(self, piece: dict[str, Any]) -> int:
        shape = self.layout.local_shape(self.shape, self.mesh, piece["rank"])
        return torch.Size(shape).numel() * self.dtype.itemsize

    def overlaps(self, wanted: Ranges) -> Iterator[tuple[dict[str, Any], Overlap]]:
        for piece in self.pieces:
            stored = ranges_of(self.shape, self.layout, self.mesh, piece["rank"])
            overlap = Overlap(stored, wanted, self.dtype, piece["offset"])
            if overlap.byte_ranges():
                yield piece, overlap

    def whole(self) -> Ranges:
        return ranges_of(self.shape, WHOLE, ALONE, 0)


class Reader:
    """A checkpoint whose manifest is sound, and whose files are all there at the right size."""

    @classmethod
    @contextmanager
    def of(cls, folder: Path) -> Iterator["Reader"]:
        with reading(folder) as contents:
            yield cls(folder, contents)

    def __init__(self, folder: Path, contents: dict[str, Any]) -> None:
        self.folder, self.contents = folder, contents
        self._checked_headers: set[str] = set()
        self._buffer = memoryview(bytearray(CHUNK_BYTES))
        with self.parsing():
            self.files: dict[str, Any] = self.contents["files"]
            for name, summary in self.files.items():
                self._check_file(name, summary["size"])
            self.mesh = Mesh(**self.contents["mesh"])
            self.records: dict[str, Record] = {}
            for key, data in self.contents["tensors"].items():
                with self.parsing(f" at {key!r}"):
                    self.records[key] = Record.from_json(data, self.files)

    @contextmanager
    def parsing(self, where: str = "") -> Iterator[None]:
        try:
            yield
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise CheckpointError(
                f"manifest.json in {str(self.folder)!r} is malformed{where}: {error!r}"
            ) from error

    def _check_file(self, name: str, size: int) -> None:
        if not DATA_FILE.fullmatch(name):
            raise CheckpointError(
                f"the manifest names {name!r:.200}, which is outside the checkpoint's own files"
            )
        path = self.folder / name
        if not path.is_file():
            raise CheckpointError(f"{str(path)!r} is missing")
        if path.stat().st_size != size:
            raise CheckpointError(
                f"{str(path)!r} is truncated or corrupt: it has "
                f"{path.stat().st_size} bytes, not {size}"
            )

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        with explaining("read", self.folder / name), open(self.folder / name, "rb") as file:
            yield file

    def _matches(self, file: BinaryIO, start: int, length: int, expected: int) -> bool:
        crc = 0
        for at in range(start, start + length, CHUNK_BYTES):
            chunk = self._buffer[: start + length - at]
            read_into(file, at, chunk)
            crc = zlib.crc32(chunk, crc)
        return crc == expected

    def check_header(self, name: str) -> None:
        if name not in self._checked_headers:
            summary = self.files[name]
            with self._open(name) as file:
                if not self._matches(file, 0, summary["header_size"], summary["header_checksum"]):
                    raise CheckpointError(
                        f"{file.name!r} is corrupt: its header's checksum does not match"
                    )
            self._checked_headers.add(name)

    def verify(self, key: str, wanted: Ranges) -> None:
        record = self.records[key]
        for piece, overlap in record.overlaps(wanted):
            self.check_header(piece["file"])
            size = record.piece_bytes(piece)
            spans = (
                range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES))
                for start, stop in overlap.byte_ranges()
            )
            with self._open(piece["file"]) as file:
                for chunk in sorted({chunk for span in spans for chunk in span}):
                    start = chunk * CHUNK_BYTES
                    length = min(CHUNK_BYTES, size - start)
                    if not self._matches(
                        file, piece["offset"] + start, length, piece["checksums"][chunk]
                    ):
                        raise CheckpointError(
                            f"{file.name!r} is corrupt: a checksum of {key!r} does not match"
                        )

    def copy(self, key: str, wanted: Ranges, target: Tensor) -> None:
        """Fills `target`, unchecked: call `verify` first."""
        for piece, overlap in self.records[key].overlaps(wanted):
            with self._open(piece["file"]) as file:
                overlap.copy(file, target)

    def read(self, key: str, wanted: Ranges | None = None) -> Tensor:
        record = self.records[key]
        wanted = record.whole() if wanted is None else wanted
        self.verify(key, wanted)
        shape = [sum(length for _, length in ranges) for ranges in wanted]
        target = torch.empty(shape, dtype=record.dtype, device="cpu")
        self.copy(key, wanted, target)
        return target


def add_pieces(
    records: dict[str, Record], files: dict[str, Any], rank: int, written: dict[str, Any]
) -> None:
    """Enters what `write_file` reported for each of one rank's files."""
    for name, report in written.items():
        files[name] = report["summary"]
        for key, part in report["parts"].items():
            if key not in records:
                raise CheckpointError(
                    f"rank {rank} saves {key!r} and rank 0 does not: they must save the same state"
                )
            records[key].pieces.append({"rank": rank, "file": name} | part)
