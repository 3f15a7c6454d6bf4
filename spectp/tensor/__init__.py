"""Tensors that carry specs, their redistribution and the dispatcher."""

# First, because the classes and the dispatcher refer to each other.
from spectp.tensor import classes, fast_methods  # noqa: F401
