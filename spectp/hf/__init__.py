"""transformers' loader and Trainers, and accelerate. Each library is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from spectp.errors import missing_extra
from spectp.hf.loading import from_pretrained

if TYPE_CHECKING:
    from spectp.hf.accelerator import Accelerator
    from spectp.hf.trainer import Trainer, parallel

__all__ = ["Accelerator", "Trainer", "from_pretrained", "parallel"]
_HOMES = {"Accelerator": "accelerator", "Trainer": "trainer", "parallel": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with missing_extra("transformers"):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
