"""Choices of kernel and memory. They change how fast a shard's op runs, never what it computes.

Only the CPU has any so far; on other devices every op is torch's own.
"""

from spectp.backends.cpu_kernels import embedding, gradient_kernel, kernel_for, settings
from spectp.backends.cpu_memory import is_large, out_for

__all__ = ["embedding", "gradient_kernel", "is_large", "kernel_for", "out_for", "settings"]
