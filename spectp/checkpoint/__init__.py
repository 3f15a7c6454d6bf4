"""Checkpoints that are atomic, checksummed, and load on any layout."""

from spectp.checkpoint.blocks import ParamDistMeta, build_checkpoints
from spectp.checkpoint.exporting import export, full_state_dict
from spectp.checkpoint.loading import load
from spectp.checkpoint.offline import check, inspect, merge, redist
from spectp.checkpoint.saving import async_save, save
from spectp.errors import CheckpointError

__all__ = [
    "CheckpointError",
    "ParamDistMeta",
    "async_save",
    "build_checkpoints",
    "check",
    "export",
    "full_state_dict",
    "inspect",
    "load",
    "merge",
    "redist",
    "save",
]
