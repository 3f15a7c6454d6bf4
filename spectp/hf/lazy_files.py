"""Makes a library's own loader see weight files as deferred tensors.

The library still finds the files, and renames, casts, fuses and ties what is in them. Nothing is
read until `init_module` asks for a rank's shards.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from spectp.deferred.slicing import SliceReader
from spectp.deferred.tensors import deferred
from spectp.errors import CheckpointError
from spectp.spec.layout import Ranges
from spectp.tensor.redistribute import owning

# Pages that were read count as memory, so the file is unmapped after this share of it.
_RESIDENT_SHARE = 1 / 32


class _Mapped:
    """A file in virtual memory. `open` maps it, and gives a function from names to tensors."""

    def __init__(self, path: Any, open: Callable[[], Callable[[str], Tensor]]) -> None:
        self._path, self._open, self._identity = os.fspath(path), open, _identity(path)
        self._get: Callable[[str], Tensor] | None = None
        self._touched = 0

    def view(self, name: str) -> Tensor:
        if self._get is None:
            if _identity(self._path) != self._identity:
                raise CheckpointError(f"{self._path!r} was replaced while it was being loaded")
            self._get, self._touched = self._open(), 0
        return self._get(name)

    def read(self, name: str, part: Callable[[Tensor], Tensor]) -> Tensor:
        whole = self.view(name)
        self._touched += whole.nbytes
        if self._touched > _RESIDENT_SHARE * self._identity[0]:
            self._get = None
        return owning(part(whole), whole).contiguous()

    def deferred(self, name: str, like: Tensor) -> Tensor:
        like = torch.empty(like.shape, dtype=like.dtype, device="meta")
        return deferred(_Weight(self, name), like, torch.device("cpu"))


def _identity(path: Any) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_size, status.st_ino, status.st_mtime_ns


class _Weight(SliceReader):
    def __init__(self, file: _Mapped, name: str) -> None:
        self._read = partial(file.read, name)

    def __call__(self) -> Tensor:
        return self._read(lambda whole: whole)

    def read(self, ranges: Ranges) -> Tensor:
        return self._read(partial(_within, ranges))


def _within(ranges: Ranges, tensor: Tensor) -> Tensor:
    # Single ranges come first, since they are views and so touch no page of the file.
    for dim, pairs in sorted(enumerate(ranges), key=lambda item: len(item[1])):
        pieces = [tensor.narrow(dim, *pair) for pair in pairs]
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return tensor


class LazySafetensors:
    """What `safetensors.safe_open` returns. Its options only say how and where to read."""

    def __init__(self, safe_open: Any, filename: Any, *_: object, **__: object) -> None:
        from safetensors import SafetensorError

        try:
            self._file = safe_open(filename, "pt")
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {os.fspath(filename)!r}: {error}") from error
        self._mapped = _Mapped(filename, lambda: safe_open(filename, "pt").get_tensor)

    def __enter__(self) -> "LazySafetensors":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> Tensor:
        return self._mapped.deferred(name, self._file.get_tensor(name))

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}

    def get_slice(self, name: str) -> Tensor:
        tensor, described = self.get_tensor(name), self._file.get_slice(name)
        vars(tensor).update(get_shape=described.get_shape, get_dtype=described.get_dtype)
        return tensor


def lazy_torch_load(load: Any, f: Any, *args: Any, **options: Any) -> Any:
    """`torch.load`. Only torch's oldest format cannot be mapped, and is read whole."""
    again = partial(load, f, *args, **options | {"weights_only": True})
    found = again()
    if not (options.get("mmap") and isinstance(found, dict)):
        return found
    file = _Mapped(f, lambda: again().__getitem__)
    return {
        name: file.deferred(name, one) if isinstance(one, Tensor) and one.is_cpu else one
        for name, one in found.items()
    }
