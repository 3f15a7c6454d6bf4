"""Strategies for Lightning's Trainer and for Fabric. Lightning is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spectp.errors import missing_extra

if TYPE_CHECKING:
    from spectp.lightning.fabric import FabricStrategy
    from spectp.lightning.trainer import Strategy

__all__ = ["FabricStrategy", "Strategy"]
_HOMES = {"FabricStrategy": "fabric", "Strategy": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with missing_extra("lightning"):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
