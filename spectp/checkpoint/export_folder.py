"""Replaces an export's files all at once, in a folder that may hold other things too.

No system call renames several files together, and the folder itself may be a mount point or
someone's working directory. So each name first becomes a symbolic link through `current`, which
leads to the old files. One rename then points `current` at the new files, and last the links give
way to the files themselves. Wherever a kill stops that, the folder reads as one whole export.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spectp.checkpoint.files import sync_folder
from spectp.checkpoint.library_format import INDEX
from spectp.checkpoint.locks import lock_folder, try_lock
from spectp.interruption import signals_held

_STAGING_PREFIX = ".unfinished-export-"
_OLD, _NEW, _CURRENT = "old", "new", "current"


def _files_in(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def _superseded(folder: Path, new: set[Path]) -> set[Path]:
    """An earlier export's single file, index and shards, which a loader might take for `new`."""
    found = set()
    for name in new:
        single = name.with_name(name.name.removesuffix(INDEX))
        if single.suffix == ".safetensors":
            found |= {single, index := single.with_name(single.name + INDEX)}
            with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
                shards = json.loads((folder / index).read_bytes())["weight_map"].values()
                own = (one for one in shards if one.startswith(f"{single.stem}-"))
                found |= set(map(single.with_name, own))
    return {name for name in found if (folder / name).is_file()}


def _point(link: Path, target: Path, staging: Path) -> None:
    """Makes `link` a symbolic link to `target`, in one step. The folder may be moved afterwards."""
    (staging / "link").symlink_to(os.path.relpath(target, link.parent.resolve()))
    os.replace(staging / "link", link)


def _link_to_old(folder: Path, staging: Path, names: list[Path]) -> None:
    _point(staging / _CURRENT, staging / _OLD, staging)
    for name in names:
        if (folder / name).exists():
            os.link((folder / name).resolve(), staging / _OLD / name)
        _point(folder / name, staging / _CURRENT / name, staging)


def _replace_links(folder: Path, staging: Path) -> None:
    """Replaces each link into `staging` by the file that it shows, if it shows one."""
    for name in sorted(_files_in(staging / _OLD) | _files_in(staging / _NEW)):
        link, shown = folder / name, staging / _CURRENT / name
        if link.is_symlink() and staging.name in link.readlink().parts:
            if shown.exists():
                os.replace(shown, link)
            else:
                link.unlink()


def _swap_without_links(folder: Path, staging: Path, names: list[Path]) -> None:
    """All old files leave before a new one arrives, so a kill leaves a gap and never a mix."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for name in _files_in(staging / _NEW):
        os.replace(staging / _NEW / name, folder / name)


def _swap(folder: Path, staging: Path) -> None:
    """Makes `folder` show the new files, by the one rename that the top of this file describes."""
    new = _files_in(staging / _NEW)
    names = sorted(new | _superseded(folder, new))
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{str(folder / name)!r} is a folder: move it away")
        for root in (folder, staging / _OLD):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        _link_to_old(folder, staging, names)
    except OSError:  # FAT, SMB and mounted object stores have no links
        _replace_links(folder, staging)
        _swap_without_links(folder, staging, names)
    else:
        sync_folder(folder)
        _point(staging / _CURRENT, staging / _NEW, staging)


def _clear(folder: Path, staging: Path) -> None:
    _replace_links(folder, staging)
    sync_folder(folder)
    shutil.rmtree(staging, ignore_errors=True)


def _clear_abandoned(folder: Path) -> None:
    for staging in folder.glob(f"{_STAGING_PREFIX}*"):
        with try_lock(staging, exclusive=True) as is_abandoned:
            if is_abandoned:
                _clear(folder, staging)


@contextmanager
def staging_directory(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move to `folder` if all goes well."""
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    with ExitStack() as stack:
        with lock_folder(folder):
            _clear_abandoned(folder)
            staging = Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=folder))
            stack.enter_context(try_lock(staging, exclusive=True))
        stack.callback(_clear, folder, staging)
        staging.chmod(folder.stat().st_mode & 0o777 | 0o700)  # readers follow links into it
        (staging / _NEW).mkdir()
        yield staging / _NEW
        with lock_folder(folder), signals_held():
            _clear_abandoned(folder)
            _swap(folder, staging)
            stack.close()
