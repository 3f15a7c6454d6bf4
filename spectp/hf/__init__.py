"""transformers' loader and Trainer. transformers is imported when one of them is first used."""

from typing import TYPE_CHECKING, Any

from spectp.errors import missing_extra
from spectp.hf.loading import from_pretrained

if TYPE_CHECKING:
    from spectp.hf.trainer import Trainer

__all__ = ["Trainer", "from_pretrained"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with missing_extra("transformers"):
        import accelerate  # noqa: F401

        from spectp.hf.trainer import Trainer
    return Trainer
