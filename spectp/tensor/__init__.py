"""Tensors that carry specs, their redistribution and the dispatcher."""

# First, because the classes and the dispatcher refer to each other.
from spectp.tensor import classes  # noqa: F401
