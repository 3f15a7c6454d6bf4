"""Choices of kernel and memory. They change how fast a shard's op runs, never what it computes.

Only the CPU has any so far; on other devices every op is torch's own.
"""

from spectp.backends.cpu_kernels import (
    embedding,
    fuses_product,
    gradient_kernel,
    kernel_for,
    multiply_and_sum,
    settings,
)
from spectp.backends.cpu_memory import is_large, out_for

__all__ = [
    "embedding",
    "fuses_product",
    "gradient_kernel",
    "is_large",
    "kernel_for",
    "multiply_and_sum",
    "out_for",
    "settings",
]
