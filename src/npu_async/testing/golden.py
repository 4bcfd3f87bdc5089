"""Compares a run's log with a stored one."""

import itertools
import json
from pathlib import Path
from typing import Any

from npu_async.analysis.explain import explain
from npu_async.events.base import Event
from npu_async.events.files import writing_log
from npu_async.events.log import EventLog, read_log
from npu_async.events.migration import earlier_release_of

_WITH_SOURCE_LINES = ("source", "checks")


def write(log: EventLog, path: Path) -> None:
    """Store a log without its measured times."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps(event.to_dict(wall=False), separators=(",", ":")) for event in log)
    with writing_log(path) as file:
        file.writelines(f"{line}\n".encode() for line in lines)


def difference(log: EventLog, path: Path) -> str | None:
    """Describe how a run's log differs from the stored one, or return None if it does not."""
    from npu_async.analysis.replay import replay  # It imports torch.

    stored = read_log(path)
    if (replayed := replay(path).difference) is not None:
        return f"it no longer replays: {replayed}"
    for old, new in itertools.zip_longest(_comparable(stored), _comparable(log)):
        if old != new:
            problem = f"the run differs from it:\n  golden: {old}\n  now:    {new}"
            age = earlier_release_of(stored.find("run.start")[0])
            return problem if age is None else f"{problem}\n{age} Record it anew."
    return None


def _comparable(log: EventLog) -> list[dict[str, Any]]:
    """Return what has to stay the same: each event's fields, or for a script only the outcome.

    Real processes never repeat exactly.
    """
    if log.find("run.start")[0].settings.clock == "virtual":
        return [_stable_fields(event) for event in log]
    found = explain(log)
    outcome = {"verdict": found.verdict, "culprits": found.culprits, "recovered": found.recovered}
    return [{**outcome, "status": [event.status for event in log.find("run.close")]}]


def _stable_fields(event: Event) -> dict[str, Any]:
    """Return the fields that neither an edit of the test nor another Python changes.

    An empty tuple that is a default is left out of the log only on some versions of Python.
    """
    fields = event._comparable_fields().items()
    return {key: value for key, value in fields if key not in _WITH_SOURCE_LINES and value != ()}
