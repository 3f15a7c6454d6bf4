"""Choices of kernel and memory. They change how fast a shard's op runs, never what it computes.

Only the CPU has any so far; on other devices every op is torch's own.
"""

from spectp.tensor.backends.cpu_int8 import fits_int8_product, int8_product
from spectp.tensor.backends.cpu_kernels import (
    choose_kernels,
    embedding,
    gradient_kernel,
    kernel_for,
    settings,
)
from spectp.tensor.backends.cpu_memory import is_large, out_for
from spectp.tensor.backends.cpu_weights import on_huge_pages

__all__ = [
    "choose_kernels", "embedding", "fits_int8_product", "gradient_kernel", "int8_product",
    "is_large", "kernel_for", "on_huge_pages", "out_for", "settings",
]  # fmt: skip
