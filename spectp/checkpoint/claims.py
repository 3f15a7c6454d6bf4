"""Claims on files that are in use, so that nobody clears them away. Nobody ever waits for one.

A claim is a `flock`, which ends with its process. Where the file system has none, claims hold only
within a process.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_own: dict[object, tuple[int, int, bool]] = {}  # device, inode, and whether it is exclusive


def _take(descriptor: int, key: object, exclusive: bool) -> bool:
    status = os.fstat(descriptor)
    file = status.st_dev, status.st_ino
    if any(held[:2] == file and (exclusive or held[2]) for held in list(_own.values())):
        return False
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass
    _own[key] = *file, exclusive
    return os.fstat(descriptor).st_nlink > 0


@contextmanager
def claim(path: Path, exclusive: bool) -> Iterator[bool]:
    """Yields False if `path` is gone, or if another's claim is in the way."""
    try:  # NFS grants an exclusive lock only to a writer
        is_written = exclusive and path.is_file() and os.access(path, os.W_OK)
        descriptor = os.open(path, os.O_RDWR if is_written else os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    key = object()
    try:
        yield _take(descriptor, key, exclusive)
    finally:
        _own.pop(key, None)
        with suppress(OSError):  # a child forked meanwhile would hold on to it
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


os.register_at_fork(after_in_child=_own.clear)
