"""The environment variables that spectp reads. docs/hosts.md says what each does."""

import math
import os

from spectp.errors import ShardError

_DEFAULT_TIMEOUT_SECONDS = 600.0


def debugging() -> bool:
    return os.environ.get("SPECTP_DEBUG", "0") not in ("", "0")


def guards_enabled(given: bool | None) -> bool:
    return os.environ.get("SPECTP_GUARDS", "1") != "0" if given is None else given


def shm_directory() -> str:
    return os.environ.get("SPECTP_SHM_DIR", "/dev/shm")


def timeout_seconds(given: float | None) -> float:
    value = os.environ.get("SPECTP_TIMEOUT", _DEFAULT_TIMEOUT_SECONDS) if given is None else given
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 0 < seconds < 1e9:
        raise ShardError(f"the timeout must be a positive number of seconds, not {value!r}")
    return seconds
