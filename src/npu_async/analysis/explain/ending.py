"""How a job ended: whether it failed or was back in service, and the line that says why."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_async.analysis.explain.history import History
from npu_async.analysis.explain.ranks import at
from npu_async.analysis.explain.result import Finding, first_words


class Failure(NamedTuple):
    """When and how one rank ended badly."""

    t_ns: int
    rank: int
    text: str


def has_failed(history: History) -> bool:
    """Return whether the job failed, by its exit status or by the end of one of its ranks.

    A lost process does not count, as Ray ends even one that has done its work with a signal.
    """
    return bool(history.status) or any(
        (process.death and process.death.reason != "lost")
        or (process.returned and process.returned.error)
        for process in history.end.processes.values()
    )


def failures(history: History) -> Iterator[Failure]:
    """Yield the end of each rank that ended badly, and was not replaced."""
    for rank, process in history.end.processes.items():
        if (end := process.returned) is not None and end.error:
            yield Failure(end.t_ns, rank, f"raised {first_words(end.error)}{at(end.source)}")
        elif process.death is not None:
            yield Failure(process.death.t_ns, rank, f"died ({process.death.reason})")
        elif end is not None and process.exit_status:
            yield Failure(end.t_ns, rank, f"exited with status {process.exit_status}")


def has_mended(history: History, last: Finding) -> bool:
    """Return whether a job got over a finding that no collective followed.

    It may have had no collective left to do.
    """
    processes = history.end.processes.values()
    is_clear = all(process.recovery.is_back and not process.pending for process in processes)
    was_restarted = any(
        process.recovery.was_stopped or process.is_replacement for process in processes
    )
    was_handled = was_restarted or last.verdict in ("error", "not-emulated")
    return is_clear and was_handled and not history.is_timer_the_last_word


def ending_of(history: History, findings: Sequence[Finding]) -> str | None:
    """Say why the job ended as it did, unless the first finding does."""
    processes = history.end.processes.values()
    rounds = max((process.recovery.restarts for process in processes), default=0)
    # Only a job that has not recovered gets this line, so its restarts were no recoveries.
    after = f", after {rounds} device restart{'s' if rounds > 1 else ''}" if rounds else ""
    if not has_failed(history):
        wrong = next((finding for finding in findings if finding.verdict == "corrupted"), None)
        if wrong is None or wrong is findings[0]:
            return None
        return f"with no error{after}, but {wrong.summary}"
    troubles = [finding for finding in findings if finding.verdict != "race"]
    if not rounds and (len(findings) < 2 or not troubles):
        return None
    if history.abort is not None:
        why = first_words(history.abort.reason)
    elif first := min(failures(history), default=None):
        why = f"rank {first.rank} {first.text}"
    else:
        why = "the program failed"
    kinds = {(finding.verdict, *finding.culprits) for finding in troubles}
    if 1 < rounds < len(troubles) and len(kinds) == 1:
        return f"{why}{after}; each time the same fault came back"
    return why + after
