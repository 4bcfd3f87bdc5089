"""Sizes past which input is refused."""

from datetime import timedelta
from pathlib import Path

from npu_async.errors import InputError

MAX_RANKS = 16_384
MAX_DEVICES = 64
MAX_PROCESSES = 256  # for --nproc
MAX_PROCESS_IDS = 1 << 20  # processes in one job, over all its restarts
MAX_FAULTS = 10_000
MAX_SPEC_CHARS = 1_000
MAX_SECONDS = 2**31 - 1
MAX_SCENARIO_BYTES = 1 << 20
MAX_RANK_TABLE_BYTES = 16 << 20
MAX_LOG_LINE_BYTES = 16 << 20

SECOND = 1_000_000_000
MILLISECOND = 1_000_000
MICROSECOND = 1_000


def seconds_to_ns(name: str, seconds: object) -> int:
    """Convert seconds or a timedelta, and refuse a bad value under the setting's name."""
    if isinstance(seconds, timedelta):
        seconds = seconds.total_seconds()
    if (
        isinstance(seconds, bool)
        or not isinstance(seconds, int | float)
        or not 0 <= seconds <= MAX_SECONDS
    ):
        raise InputError(f"{name} must be 0 to {MAX_SECONDS} seconds, not {seconds!r}")
    return round(seconds * SECOND)


def check_seed(seed: object) -> None:
    if type(seed) is not int or not -(2**63) <= seed < 2**63:
        raise InputError(f"seed must be a whole number that fits 64 bits, not {seed!r}")


def read_bounded(path: Path, limit: int) -> bytes:
    """Return a file's bytes, and refuse one that is unreadable or over the limit."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit >> 20} MiB")
    return data
