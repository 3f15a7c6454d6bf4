"""A block of memory shared by the ranks of one host, and the semaphores that live in it.

The file behind it has no name: the other ranks open it through its creator's descriptor. So nothing
is left in /dev/shm however the job ends, and two jobs cannot meet.
"""

import ctypes
import mmap
import os
import secrets
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any

from spectp.comm.axis import Axis
from spectp.comm.raw_memory import libc
from spectp.settings import shm_directory

SEMAPHORE_BYTES = 64
TOKEN_BYTES = 64


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def wait_for(semaphore: ctypes.c_void_p, seconds: float) -> bool:
    """Sleeps until `semaphore` can be taken; False after `seconds` or a signal."""
    until = _Timespec(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
    return bool(libc().sem_timedwait(semaphore, ctypes.byref(until)) == 0)


def semaphore_at(memory: mmap.mmap, index: int) -> ctypes.c_void_p:
    offset = TOKEN_BYTES + index * SEMAPHORE_BYTES
    return ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory, offset)))


def share(axis: Axis, size: int, semaphores: int) -> mmap.mmap | None:
    """Maps the same `size` bytes on every rank of `axis`, or returns None on every rank."""
    offer: Any = None
    memory = None
    # Among hosts it would be of no use, and for thousands of ranks it would take gigabytes.
    if len(set(axis.exchange_bytes("the hosts", boot_id().encode()))) > 1:
        return None
    with ExitStack() as files:
        if axis.rank == 0 and sys.platform == "linux":
            try:
                file = files.enter_context(tempfile.TemporaryFile(dir=shm_directory()))
                os.posix_fallocate(file.fileno(), 0, size)  # or a full tmpfs kills with SIGBUS
                memory = mmap.mmap(file.fileno(), size)
            except OSError as error:
                _warn_once(f"cannot reserve shared memory in {shm_directory()} ({error.strerror})")
            else:
                memory[:TOKEN_BYTES] = token = secrets.token_bytes(TOKEN_BYTES)
                for index in range(semaphores):
                    libc().sem_init(semaphore_at(memory, index), 1, 0)
                status = os.fstat(file.fileno())
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                offer = path, status.st_dev, status.st_ino, token.hex()
        if (offer := axis.broadcast_json("shared memory", offer)) and axis.rank:
            memory = _attach(size, *offer)
        attached = axis.exchange_json("shared memory", memory is not None)
    return memory if all(attached) else None


def _attach(size: int, path: str, device: int, inode: int, token: str) -> mmap.mmap | None:
    with suppress(OSError, ValueError):
        if os.stat(shm_directory()).st_dev != device:
            return None
        status = os.stat(path)  # in another container, that process is a stranger
        if (status.st_dev, status.st_ino) == (device, inode):
            with open(path, "r+b") as file:
                memory = mmap.mmap(file.fileno(), size)
            return memory if memory[:TOKEN_BYTES].hex() == token else None
    return None


def boot_id() -> str:
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return file.read()
    return ""


@cache
def _warn_once(cause: str) -> None:
    warnings.warn(
        f"spectp {cause} and uses torch.distributed, which is slower. Give it 2 MB a rank for each "
        "axis (docker: --shm-size), or set SPECTP_SHM_DIR",
        stacklevel=2,
    )
