"""How the predicted times of a recovery read, as text and as fields."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from npu_async.analysis.recovery_time.result import Basis, RecoveryTime, StagePart, Time
from npu_async.settings import failures
from npu_async.settings.limits import MILLISECOND, SECOND

_BASES: dict[Basis, str] = {
    "job": "the job's own",
    "predicted": "predicted",
    "constant": "constant",
    "unknown": "not known",
}
CAVEAT = (
    "no recovery was compared with hardware; the constants for the driver's calls were never "
    f"measured, and those for processes are from {failures.GUIDE}, for a small job on 8 devices"
)
_PLACES = 6


class Row(NamedTuple):
    """One stage. `seconds` are since the fault, and None if not reached or not known."""

    stage: str
    is_reached: bool
    seconds: float | None
    seconds_after_detection: float | None
    parts: list[tuple[StagePart, float | None]]  # what it has taken beyond the last stage reached

    def when(self) -> str:
        if not self.is_reached:
            return "not reached"
        if self.seconds is not None:
            return _in_words(self.seconds)
        if self.seconds_after_detection:
            return f"detection + {_in_words(self.seconds_after_detection)}"
        return "not known"

    def why(self) -> str:
        """Say what the stage has taken, and what each figure rests on."""
        by_basis: dict[Basis, list[str]] = {}
        for (basis, what), seconds in self.parts:
            length = "" if seconds is None else f" {_in_words(seconds)}"
            by_basis.setdefault(basis, []).append(what + length)
        return "; ".join(
            f"{_BASES[basis]}: {', '.join(parts)}" for basis, parts in by_basis.items()
        )


def _in_words(seconds: float) -> str:
    if 0 < abs(seconds) < MILLISECOND / SECOND:
        return f"{seconds:.{_PLACES}f} s"
    return f"{seconds:,.3f}".rstrip("0").rstrip(".") + " s"


def _seconds(nanoseconds: int) -> float:
    return round(nanoseconds / SECOND, _PLACES)


def rows_of(recovery: RecoveryTime) -> Iterator[Row]:
    """Yield a row for each stage."""
    detection, earlier = recovery.stages[0].time or Time(), Time()
    is_known = all(part.basis != "unknown" for part in detection)
    for name, time in recovery.stages:
        if time is None:
            yield Row(name, False, None, None, [])
            continue
        parts: list[tuple[StagePart, float | None]] = []
        for part in sorted(time, key=lambda part: list(_BASES).index(part.basis)):
            if part.basis == "unknown" and part not in earlier:
                parts.append((part, None))
            elif seconds := _seconds(time[part] - earlier[part]):
                parts.append((part, seconds))
        since_fault = _seconds(time.total()) if is_known else None
        yield Row(name, True, since_fault, _seconds(time.total() - detection.total()), parts)
        earlier = time


def recovery_lines(recoveries: Sequence[RecoveryTime]) -> list[str]:
    """Return a short table for each recovery, and what they all rest on."""
    lines = []
    for recovery in recoveries:
        rows = list(rows_of(recovery))
        lines.append(f"predicted times on a cluster, from {recovery.fault}:")
        names, times = (max(map(len, column)) for column in zip(*map(_cells, rows), strict=True))
        for row in rows:
            lines.append(f"  {row.stage:<{names}}  {row.when():>{times}}  {row.why()}".rstrip())
    return [*lines, CAVEAT] if lines else []


def _cells(row: Row) -> tuple[str, str]:
    return row.stage, row.when()


def recovery_fields(recoveries: Sequence[RecoveryTime]) -> dict[str, Any]:
    """Return the field of `--json`, which only a job by shapes has whose fault mattered."""
    fields = [
        {"fault": recovery.fault, "stages": list(map(_fields_of, rows_of(recovery)))}
        for recovery in recoveries
    ]
    return {"recovery": fields} if fields else {}


def _fields_of(row: Row) -> dict[str, Any]:
    return {
        "stage": row.stage,
        "reached": row.is_reached,
        "seconds": row.seconds,
        "seconds_after_detection": row.seconds_after_detection,
        "parts": [{**part._asdict(), "seconds": seconds} for part, seconds in row.parts],
    }
