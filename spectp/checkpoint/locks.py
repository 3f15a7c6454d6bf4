"""Locks on files that are in use, so that no other save deletes them.

On NFS and Lustre, `flock` may be missing or may hold only within a host. So a lock is also a
*lease*: an empty file beside the locked one, which its process keeps touching. A lease expires by
age, or when its process is seen to be gone. A reader without write access has only the `flock`.
"""

import fcntl
import os
import re
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from spectp.comm.segment import boot_id

_LEASE = re.compile(r"\.lease-(?P<on>\w{8})-(?P<kind>[xs])-(?P<host>\w{8})-(?P<pid>\d{1,9})-\w+")
_RENEWAL_SECONDS, _LAPSE_SECONDS = 60, 600


def _short(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _host() -> str:
    """An id that is equal for processes that can see each other's process ids."""
    with suppress(OSError):
        return _short(socket.gethostname() + boot_id() + os.readlink("/proc/self/ns/pid"))
    return _short(socket.gethostname())


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _has_conflict(own: Path) -> bool:
    """Whether another lease conflicts with `own`. Ages are measured by the file server's clock."""
    mine, now, found = _LEASE.fullmatch(own.name), own.stat().st_mtime, False
    assert mine is not None
    for lease in filter(None, map(_LEASE.fullmatch, os.listdir(own.parent))):
        path = own.with_name(lease[0])
        with suppress(OSError):
            is_orphan = lease["host"] == mine["host"] and _has_ended(int(lease["pid"]))
            if is_orphan or path.stat().st_mtime < now - _LAPSE_SECONDS:
                path.unlink()
            elif path != own and lease["on"] == mine["on"]:
                found |= "x" in (lease["kind"], mine["kind"])
    return found


def _renew(lease: Path, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SECONDS):
        with suppress(OSError):
            os.utime(lease)


def _lease(path: Path, exclusive: bool, leases: Path, stack: ExitStack) -> bool:
    parts = _short(path.name), "sx"[exclusive], _host(), os.getpid(), secrets.token_hex(4)
    lease, released = leases / "-".join(map(str, (".lease", *parts))), threading.Event()
    try:
        lease.touch()
    except OSError:
        return True
    stack.callback(lease.unlink, missing_ok=True)
    stack.callback(released.set)
    threading.Thread(target=_renew, args=(lease, released), daemon=True).start()
    return not _has_conflict(lease)


def _lock(descriptor: int, how: int) -> bool:
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def try_lock(path: Path, exclusive: bool, leases: Path | None = None) -> Iterator[bool]:
    """Yields False if `path` is gone, or if another process holds a conflicting lock.

    The lease goes beside `path`, or in the folder `leases`.
    """
    try:  # NFS grants an exclusive lock only to a writer
        is_written = exclusive and path.is_file() and os.access(path, os.W_OK)
        descriptor = os.open(path, os.O_RDWR if is_written else os.O_RDONLY)
    except FileNotFoundError:
        yield False
        return
    with ExitStack() as stack:
        stack.callback(os.close, descriptor)
        # Unlocks explicitly, because a child forked meanwhile would keep the lock.
        stack.callback(_lock, descriptor, fcntl.LOCK_UN)
        is_locked = _lock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield is_locked and _lease(path, exclusive, leases or path.parent, stack) and path.exists()


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Waits for an exclusive lock, for work that takes only a moment."""
    deadline = time.monotonic() + _LAPSE_SECONDS + _RENEWAL_SECONDS
    while folder.is_dir() and time.monotonic() < deadline:
        with try_lock(folder, exclusive=True, leases=folder) as is_held:
            if is_held:
                yield
                return
        time.sleep((1 + secrets.randbelow(50)) / 1000)  # two leases may have blocked each other
    raise OSError(f"another process has removed {str(folder)!r}, or keeps it locked")
