"""A checkpoint's folder, and the protocol that replaces its contents in one step.

Each save names its files after a fresh *token*, and ends by renaming a new manifest over the old
one. A marker file records every token whose files are, or are about to be, unreferenced, so that a
later save can clear up after a killed one without touching anything that spectp did not write.

No save waits for a reader or for another save. A save locks its marker, and a reader the first of
the files that it reads; what is locked is left for a later save to clear.
"""

import json
import os
import re
import secrets
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from spectp.checkpoint.files import as_checkpoint_error, sync_folder
from spectp.checkpoint.locks import try_lock
from spectp.errors import CheckpointError, version_problem
from spectp.interruption import signals_held

FORMAT, VERSION = "spectp-checkpoint", 4
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 256 << 20
DATA_FILE = re.compile(
    r"([0-9a-f]{16})-rank\d+-(?:(?:model|optimizer|state)\d+\.safetensors|index\.json)"
)
_MARKER = ".unfinished-"
_committing = threading.RLock()
# For each folder, the serial of what this process last put there.
_latest_saves: dict[Path, int] = {}


def rank_prefix(token: str, rank: int) -> str:
    return f"{token}-rank{rank}"


def data_file(prefix: str, name: str) -> str:
    return f"{prefix}-{name}.safetensors"


def index_file(prefix: str) -> str:
    return f"{prefix}-index.json"


def version_of(contents: dict[str, Any]) -> int:
    """Tells the version by the keys: each version added one, and was written only if needed."""
    marks = {"layouts": 4, "optimizers": 3, "quantized": 2}
    return next((version for key, version in marks.items() if key in contents), 1)


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, sort_keys=True).encode())


def read_manifest(folder: Path) -> dict[str, Any]:
    """The contents of the manifest, once its format, version and checksum have been checked."""
    path = folder / MANIFEST
    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        if not (text := path.read_bytes().strip(b" \r\n\0")):
            raise ValueError("it is empty, as a full disk or an unfinished copy leaves it")
        manifest = json.loads(text)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError("it is not the manifest of a spectp checkpoint")
        if problem := version_problem(manifest.get("version"), VERSION):
            raise ValueError(problem)
        if manifest.get("checksum") != _checksum(manifest.get("contents")):
            raise ValueError("it is corrupt or was edited: its checksum does not match")
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", error)
        if isinstance(error, FileNotFoundError | NotADirectoryError) and not folder.is_dir():
            raise CheckpointError(f"no checkpoint folder at {str(folder)!r}: {cause}") from error
        if isinstance(error, json.JSONDecodeError):
            cause = f"it is truncated or corrupt, and not valid JSON: {error}"
        raise CheckpointError(f"cannot read {str(path)!r}: {cause}") from error
    return manifest["contents"]


@contextmanager
def reading(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the manifest's contents. Its files stay, even if a save replaces it meanwhile."""
    contents = read_manifest(folder)
    while True:
        files = contents.get("files") if isinstance(contents, dict) else None
        names = filter(DATA_FILE.fullmatch, files) if isinstance(files, dict) else ()
        with ExitStack() as stack:
            with as_checkpoint_error("read", folder):
                first = folder / min(names, default=MANIFEST)
                is_held = stack.enter_context(try_lock(first, exclusive=False))
            if is_held or contents == (contents := read_manifest(folder)):
                yield contents  # if files are missing, the reader says which
                return


def _tokens_on_disk(folder: Path) -> set[str]:
    return {match[1] for name in os.listdir(folder) if (match := DATA_FILE.fullmatch(name))}


def _tokens_in_use(folder: Path) -> set[str]:
    """Searches the manifest's raw text, so that a damaged checkpoint can still be replaced."""
    path = folder / MANIFEST
    if not path.exists():
        return set()
    with open(path, encoding="utf-8", errors="replace") as file:
        text = file.read(min(MAX_MANIFEST_BYTES, os.fstat(file.fileno()).st_size))
    if not text.strip(" \r\n\0"):
        return _tokens_on_disk(folder) - _marked(folder)
    tokens = {
        part[-16:] for part in text.split("-rank")[:-1] if re.fullmatch("[0-9a-f]{16}", part[-16:])
    }
    if FORMAT not in text[:200] and not tokens:
        raise CheckpointError(
            f"{str(path)!r} is not spectp's, so it is not replaced: save elsewhere"
        )
    return tokens


def _marked(folder: Path) -> set[str]:
    found = (re.fullmatch(rf"\{_MARKER}([0-9a-f]{{16}})", name) for name in os.listdir(folder))
    return {match[1] for match in found if match}


def _sweep(folder: Path) -> None:
    """Deletes the files of marked tokens that nobody uses, and then their markers."""
    for token in _marked(folder):
        marker = folder / f"{_MARKER}{token}"
        with ExitStack() as locks:
            # The marker is locked before the manifest is read, because a save that holds it may
            # still commit.
            if not locks.enter_context(try_lock(marker, True)) or token in _tokens_in_use(folder):
                continue
            paths = sorted(p for p in folder.glob(f"{token}-*") if DATA_FILE.fullmatch(p.name))
            if paths and not locks.enter_context(try_lock(paths[0], True)):
                continue
            for path in (*paths, marker):
                path.unlink(missing_ok=True)


def _sweep_quietly(folder: Path) -> None:
    with suppress(OSError):  # what is left stays marked for the next save
        _sweep(folder)


@contextmanager
def replacing(folder: Path) -> Iterator[str]:
    """Yields the new token. Unreferenced files go afterwards, with or without a `commit`."""
    with as_checkpoint_error("make the folder", folder):
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with as_checkpoint_error("save to", folder):
            _tokens_in_use(folder)  # Refuses another program's manifest before anything is written.
            _sweep(folder)
            stack.callback(_sweep_quietly, folder)
            is_held = False
            while not is_held:  # another save's sweep may get to the marker first
                marker = folder / f"{_MARKER}{(token := secrets.token_hex(8))}"
                marker.touch()
                is_held = stack.enter_context(try_lock(marker, exclusive=True))
        yield token


def check_manifest_size(nbytes: int) -> None:
    if nbytes > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"the manifest would exceed {MAX_MANIFEST_BYTES >> 20} MiB: keep bulk data in tensors, "
            "and with many ranks raise max_shard_size"
        )


def commit(folder: Path, token: str, contents: dict[str, Any], serial: int | None = None) -> None:
    """A save with a lower `serial` than the one in place has been overtaken, and is dropped."""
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
    check_manifest_size(len(text))
    staged, place = folder / f"{_MARKER}{token}", folder.resolve()
    with as_checkpoint_error("write", folder / MANIFEST):
        with open(staged, "wb") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with signals_held(), _committing:
            if serial is not None and serial < _latest_saves.get(place, serial):
                return
            for replaced in _tokens_in_use(folder):
                (folder / f"{_MARKER}{replaced}").touch()
            sync_folder(folder)
            os.replace(staged, folder / MANIFEST)
            if serial is not None:
                _latest_saves[place] = serial
            # Another process may have committed between the marking above and the rename.
            for replaced in _tokens_on_disk(folder) - _marked(folder) - _tokens_in_use(folder):
                (folder / f"{_MARKER}{replaced}").touch()
    sync_folder(folder)
    sync_folder(folder.parent)
