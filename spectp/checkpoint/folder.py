"""A checkpoint's folder, and the protocol that replaces its contents in one step.

Each save names its files after a fresh *token*, and ends by renaming a new manifest over the old
one. A marker file records every token whose files are, or are about to be, unreferenced, so that a
later save can clear up after a killed one without touching anything that spectp did not write.
"""

import fcntl
import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from spectp.checkpoint.files import sync_folder
from spectp.errors import CheckpointError

FORMAT, VERSION = "spectp-checkpoint", 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 << 20
DATA_FILE = re.compile(r"([0-9a-f]{16})-rank\d+-(?:model|optimizer|state)\d+\.safetensors")
_MARKER = ".unfinished-"


def data_file(token: str, rank: int, kind: str, index: int) -> str:
    return f"{token}-rank{rank}-{kind}{index}.safetensors"


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


@contextmanager
def locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Keeps a save from overlapping another save or a load, where the file system has locks."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise CheckpointError(
            f"no checkpoint folder at {str(folder)!r}: {error.strerror}"
        ) from error
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        with suppress(OSError):  # a child forked meanwhile would hold on to it
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a spectp checkpoint")
        if manifest.get("version") != VERSION:
            raise ValueError(
                f"it has format version {manifest.get('version')!r:.20}, and this spectp reads "
                f"version {VERSION}; a newer format needs a newer spectp"
            )
        if manifest.get("checksum") != _checksum(manifest.get("contents")):
            raise ValueError("it is corrupt or was edited: its checksum does not match")
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(
            f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}"
        ) from error
    return manifest["contents"]


def _tokens_in_use(folder: Path) -> set[str]:
    """Read from the bare text, so that a damaged checkpoint can still be replaced."""
    path = folder / MANIFEST
    if not path.exists():
        return set()
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_MANIFEST_BYTES)
    tokens = {
        part[-16:] for part in text.split("-rank")[:-1] if re.fullmatch("[0-9a-f]{16}", part[-16:])
    }
    if FORMAT not in text[:200] and not tokens:
        raise CheckpointError(
            f"{str(path)!r} is not spectp's, so it is not replaced: save elsewhere"
        )
    return tokens


def _sweep(folder: Path) -> None:
    """Deletes the files of marked tokens that the manifest does not use, then the markers."""
    markers = [
        path for path in folder.iterdir() if re.fullmatch(rf"\{_MARKER}[0-9a-f]{{16}}", path.name)
    ]
    if not markers:
        return
    unused = {marker.name.removeprefix(_MARKER) for marker in markers} - _tokens_in_use(folder)
    for path in folder.iterdir():
        if (match := DATA_FILE.fullmatch(path.name)) and match[1] in unused:
            path.unlink(missing_ok=True)
    for marker in markers:
        marker.unlink(missing_ok=True)


@contextmanager
def replacing(folder: Path) -> Iterator[str]:
    """Yields the new token. Unreferenced files go afterwards, with or without a `commit`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CheckpointError(
            f"cannot make the folder {str(folder)!r}: {error.strerror}"
        ) from error
    with locked(folder, exclusive=True):
        token = secrets.token_hex(8)
        _sweep(folder)
        try:
            for marked in {token, *_tokens_in_use(folder)}:
                (folder / f"{_MARKER}{marked}").touch()
            yield token
        finally:
            with suppress(OSError):  # what is left stays marked for the next save
                _sweep(folder)


def commit(folder: Path, token: str, contents: dict[str, Any]) -> None:
    for name, summary in contents["files"].items():
        if not (folder / name).is_file() or (folder / name).stat().st_size != summary["size"]:
            raise CheckpointError(
                f"{name!r} is not in {str(folder)!r}: all ranks must see the same folder"
            )
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "checksum": _checksum(contents),
        "contents": contents,
    }
    text = json.dumps(manifest).encode()
    if len(text) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"the manifest would exceed {MAX_MANIFEST_BYTES >> 20} MiB: keep bulk data in tensors"
        )
    draft = folder / f"{_MARKER}{token}"
    try:
        with open(draft, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)
        os.replace(draft, folder / MANIFEST)
    except OSError as error:
        raise CheckpointError(
            f"cannot write {str(folder / MANIFEST)!r}: {error.strerror}"
        ) from error
    sync_folder(folder)
    sync_folder(folder.parent)
