"""The errors that spectp raises."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

EVERY_RANK = (
    "Every rank must run a split model and the ops on its tensors: evaluating, generating or "
    "saving only on rank 0 does not work"
)


class ShardError(ValueError, RuntimeError):
    """A spec, plan or argument does not fit the tensor, model or group it was given for."""


class RankError(RuntimeError):
    """Another rank died, stalled, or is not doing what this one does."""


class MismatchError(RankError):
    """The ranks met in different collectives. No data has moved."""


class CheckpointError(OSError, RuntimeError):
    """A checkpoint could not be written or read. Nothing was changed."""


def expect(value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ShardError(f"{wanted}, not {type(value).__name__}")


def warn_once(message: str) -> None:
    """Warns on the first rank only, for a condition that all ranks find."""
    if os.environ.get("RANK", "0") == "0":
        warnings.warn(message, stacklevel=3)


def version_problem(found: object, known: int) -> str | None:
    """Why a file whose "version" is `found` cannot be read, if it cannot."""
    if found in range(1, known + 1):
        return None
    if type(found) is int and found > known:
        return f"it has format version {found}, and this spectp reads up to {known}: upgrade spectp"
    if found is None:
        return f'it has no "version", which should be 1 to {known}'
    kind = "the text " if isinstance(found, str) else ""
    return f'its "version" is {kind}{found!r:.20}, but must be a number, 1 to {known}, unquoted'


@contextmanager
def missing_extra(extra: str) -> Iterator[None]:
    """Around the import of an optional dependency: says which extra brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}, which comes with spectp's '{extra}' extra: run "
            f"pip install 'spectp[{extra}]'",
            name=error.name,
        ) from error
