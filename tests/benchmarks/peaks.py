"""How far a piece of work raises this process's memory, as Linux or torch's allocator counts it."""

import ctypes
import gc
import re
from pathlib import Path

import torch

_MMAP_THRESHOLD = -3


def _kilobytes(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def return_freed_tensors():
    """glibc otherwise does so only above 32 MiB, and reuses the holes that earlier ones left."""
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)


def peak_of(work):
    gc.collect()
    return_freed_tensors()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _kilobytes("VmRSS")
    work()
    return 1024 * (_kilobytes("VmHWM") - before)


def peak_on_gpu(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
