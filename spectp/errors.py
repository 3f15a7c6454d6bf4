"""The errors that spectp raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class ShardError(ValueError, RuntimeError):
    """A spec, plan or argument does not fit the tensor, model or group it was given for."""


class RankError(RuntimeError):
    """Another rank died, stalled, or is not doing what this one does."""


class CheckpointError(OSError, RuntimeError):
    """A checkpoint could not be written or read. Nothing was changed."""


def expect(value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ShardError(f"{wanted}, not {type(value).__name__}")


@contextmanager
def missing_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional dependency: says which extra brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which comes with spectp's '{extra}' extra: in a checkout of "
            f"spectp, run pip install '.[{extra}]'",
            name=error.name,
        ) from error
