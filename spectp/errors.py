"""The errors that spectp raises."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

EVERY_RANK = (
    "Every rank must run a split model and the ops on its tensors: evaluating, generating or "
    "saving only on rank 0 does not work"
)
CANNOT_SAVE_HERE = (
    "a save from a signal handler, or after Ctrl-C, has found another rank's GPU waiting for the "
    "interrupted code, so nothing was saved. Use spectp.StopSignals, and save between steps"
)
_MOST_LISTED_RANKS = 8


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


def listed_ranks(ranks: Sequence[int], separator: str = ", ") -> str:
    more = len(ranks) - _MOST_LISTED_RANKS
    listed = separator.join(f"rank {rank}" for rank in ranks[:_MOST_LISTED_RANKS])
    return f"{listed} and {more} more" if more > 0 else listed


def different_calls(calls: Mapping[int, str]) -> str:
    """The message for ranks that make these `calls`. Of many ranks, it shows one for each call."""
    if len(calls) > _MOST_LISTED_RANKS:
        firsts = {call: rank for rank, call in reversed(list(calls.items()))}
        calls = {rank: calls[rank] for rank in sorted(firsts.values())[:_MOST_LISTED_RANKS]}
    doing = "".join(f"\n  rank {rank}: {call}" for rank, call in calls.items())
    return (
        f"mismatched collectives: the ranks are not doing the same thing.{doing}\n"
        f"{EVERY_RANK}. To read a tensor on one rank, call spectp.full_tensor on all ranks first. "
        "Use split models from one thread at a time."
    )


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
