"""Compares a run's log with a stored one."""

import json
from pathlib import Path
from typing import Any

from npu_async.analysis.explain import explain
from npu_async.events.base import Event
from npu_async.events.files import writing_log
from npu_async.events.log import EventLog, read_log


def write(log: EventLog, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(event.to_dict(wall=False), separators=(",", ":")) for event in log)
    with writing_log(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def difference(log: EventLog, path: Path) -> str | None:
    """Source lines move with every edit, and so are left out."""
    from npu_async.analysis.replay import replay  # imports torch

    stored = read_log(path)
    if (replayed := replay(path).difference) is not None:
        return f"it no longer replays: {replayed}"
    expected, got = map(_comparable, (stored, log))
    for position in range(max(len(expected), len(got))):
        old, new = (each[position] if position < len(each) else None for each in (expected, got))
        if old != new:
            return f"the run differs from it:\n  golden: {old}\n  now:    {new}"
    return None


def _comparable(log: EventLog) -> list[dict[str, Any]]:
    """Real processes never repeat exactly, so of theirs only the outcome counts.

    What a later release has added to the log is left out, so that a stored one still serves.
    """
    if log.find("run.start")[0].settings.clock == "virtual":
        events = list(map(_fields, log))
        events[0]["settings"]["revision"] = None
        return events
    found = explain(log)
    outcome = {"verdict": found.verdict, "culprits": found.culprits, "recovered": found.recovered}
    return [{**outcome, "status": [event.status for event in log.find("run.close")]}]


def _fields(event: Event) -> dict[str, Any]:
    """An empty tuple that is a default is left out only on some versions of Python."""
    left_out, fields = ("source", *event._added_fields), event.to_dict(wall=False)
    return {key: value for key, value in fields.items() if key not in left_out and value != ()}
