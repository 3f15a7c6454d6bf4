"""Writes and reads safetensors files as streams.

The safetensors library wants all of a file's tensors in memory at once and reports no checksums, so
its simple format (a length, a JSON header, the raw bytes) is handled here.
"""

import ctypes
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from spectp import progress
from spectp.comm.pieces import packed
from spectp.comm.raw_memory import libc, memory_of
from spectp.errors import CheckpointError
from spectp.spec.layout import intersect

CHUNK_BYTES = 4 << 20  # each has a checksum, so that a rank can verify just what it reads
_EARLY_WRITE_BYTES, _SYNC_FILE_RANGE_WRITE = 1 << 20, 2
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "BOOL": torch.bool,
}  # fmt: skip
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
Ranges = list[list[tuple[int, int]]]  # for each dim, the (start, length) pairs that a tensor holds


class Item(NamedTuple):
    """A tensor to write. It is materialised only when it is written."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> "Item":
        return cls(name, tuple(tensor.shape), tensor.dtype, lambda: tensor)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


@contextmanager
def as_checkpoint_error(doing: str, path: Path) -> Iterator[None]:
    """Turns the system's errors, such as a missing permission, into CheckpointErrors."""
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        where = os.fspath(error.filename or path)
        detail = "" if where == str(path) else f" ({where!r})"
        cause = error.strerror or error
        raise CheckpointError(f"cannot {doing} {str(path)!r}: {cause}{detail}") from error


def dtype_name(key: str, dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise CheckpointError(f"cannot save {key!r}: safetensors has no {dtype}")
    return _DTYPE_NAMES[dtype]


def in_file_order(items: Iterable[Item]) -> list[Item]:
    """Wide dtypes first, which keeps every tensor aligned."""
    return sorted(items, key=lambda item: -item.dtype.itemsize)


def write_file(
    path: Path, items: Iterable[Item], metadata: dict[str, str] | None = None
) -> dict[str, Any]:
    """Writes and syncs a new file. Returns its size, and each part's place and checksums."""
    ordered, end = in_file_order(items), 0
    entries: dict[str, Any] = {"__metadata__": metadata or {"format": "pt"}}
    for item in ordered:
        span = [end, end := end + item.nbytes]
        entries[item.name] = {
            "dtype": dtype_name(item.name, item.dtype),
            "shape": item.shape,
            "data_offsets": span,
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    parts = {}
    bar = progress.bytes_bar("writing", end)
    with bar, as_checkpoint_error("write", path), open(path, "xb") as file:
        file.write(header)
        for item in ordered:
            offset = file.tell()
            parts[item.name] = {"offset": offset, "checksums": _write_tensor(file, item.make())}
            bar.update(item.nbytes)
        file.flush()
        os.fsync(file.fileno())
    summary = {
        "size": len(header) + end,
        "header_size": len(header),
        "header_checksum": zlib.crc32(header),
    }
    return {"summary": summary, "parts": parts}


def _write_tensor(file: BinaryIO, tensor: Tensor) -> list[int]:
    memory, checksums = memory_of(packed(tensor.cpu())), []
    for start in range(0, len(memory), CHUNK_BYTES):
        chunk = memory[start : start + CHUNK_BYTES]
        checksums.append(zlib.crc32(chunk))
        file.write(chunk)
        if sys.platform == "linux" and len(chunk) > _EARLY_WRITE_BYTES:
            # The disk starts on this chunk while we go on.
            span = map(ctypes.c_int64, (file.tell() - len(chunk), len(chunk)))
            libc().sync_file_range(file.fileno(), *span, _SYNC_FILE_RANGE_WRITE)
    return checksums


def drop_from_cache(path: Path) -> None:
    """Lets a new checkpoint reuse the memory in which the system caches the one it replaces."""
    with suppress(OSError, AttributeError), open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and need not; a parent may be unreadable
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_into(file: BinaryIO, offset: int, memory: memoryview) -> None:
    file.seek(offset)
    if file.readinto(memory) != len(memory):  # type: ignore[attr-defined]
        raise CheckpointError(f"{file.name!r} is truncated")


def _placed(common: Sequence[tuple[int, int]], held: Sequence[tuple[int, int]]) -> list[slice]:
    """Where the ranges `common` lie within a dim that stores just `held`."""
    places, index, skipped = [], 0, 0
    for start, length in common:
        while sum(held[index]) <= start:
            skipped, index = skipped + held[index][1], index + 1
        at = skipped + start - held[index][0]
        places.append(slice(at, at + length))
    return places


class Overlap:
    """What a stored tensor has in common with one that is wanted."""

    def __init__(self, stored: Ranges, wanted: Ranges, dtype: torch.dtype) -> None:
        stored, wanted = stored or [[(0, 1)]], wanted or [[(0, 1)]]  # a scalar is one row
        common = list(map(intersect, stored, wanted))
        self._sources = list(map(_placed, common, stored))
        self._targets = list(map(_placed, common, wanted))
        self._row_shape = [sum(length for _, length in ranges) for ranges in stored[1:]]
        self._row_bytes = torch.Size(self._row_shape).numel() * dtype.itemsize
        self._same_rows, self._dtype = stored[1:] == wanted[1:], dtype
        self.stored_bytes = self._row_bytes * sum(length for _, length in stored[0])

    def byte_ranges(self) -> list[tuple[int, int]]:
        """The (start, stop) pairs to read, from the tensor's first byte. Rows are read whole."""
        rows = self._sources[0] if all(self._sources) else []
        return [(part.start * self._row_bytes, part.stop * self._row_bytes) for part in rows]

    def copy(self, file: BinaryIO, offset: int, target: Tensor) -> None:
        """The stored tensor lies at `offset` of `file`."""
        target = target.unsqueeze(0) if target.ndim == 0 else target
        direct = (
            self._same_rows
            and target.is_cpu
            and target.dtype == self._dtype
            and target.is_contiguous()
        )
        for (start, _), rows in zip(self.byte_ranges(), self._targets[0], strict=False):
            at = offset + start
            if direct:
                read_into(file, at, memory_of(target[rows]))
                continue
            for block in target[rows].split(max(1, CHUNK_BYTES // self._row_bytes)):
                buffer = torch.empty(len(block), *self._row_shape, dtype=self._dtype, device="cpu")
                read_into(file, at, memory_of(buffer))
                at += buffer.nbytes
                for source, place in zip(
                    product(*self._sources[1:]), product(*self._targets[1:]), strict=True
                ):
                    block[(slice(None), *place)] = buffer[(slice(None), *source)]
