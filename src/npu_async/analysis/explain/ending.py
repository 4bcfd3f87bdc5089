"""Why a job ended as it did, when more happened than its first finding."""

from collections.abc import Collection, Sequence

from npu_async.analysis.explain.ranks import Process, at
from npu_async.analysis.explain.result import Finding, first_words


def ending_of(
    processes: Collection[Process], findings: Sequence[Finding], abort: str | None, has_failed: bool
) -> str | None:
    rounds = max((each.recovery.restarts for each in processes), default=0)
    after = f", after {rounds} recover{'y' if rounds == 1 else 'ies'}" if rounds else ""
    if not has_failed:
        wrong = next((each for each in findings if each.verdict == "corrupted"), None)
        if wrong is None or wrong is findings[0]:
            return None
        return f"with no error{after}, but {wrong.summary}"
    if not rounds and len(findings) < 2:
        return None
    recurs = "; each time the same fault came back" * (
        rounds > 1
        and len(findings) > rounds
        and len({each.verdict for each in findings}) == 1
        and len({tuple(each.culprits) for each in findings}) == 1
    )
    return f"{first_words(abort) if abort else _first_failure(processes)}{after}{recurs}"


def _first_failure(processes: Collection[Process]) -> str:
    failures = []
    for each in processes:
        if (end := each.returned) is not None and end.error:
            text = f"raised {first_words(end.error)}{at(end.source)}"
            failures.append((end.t_ns, each.rank, text))
        elif each.death is not None:
            failures.append((each.death.t_ns, each.rank, f"died ({each.death.reason})"))
        elif end is not None and each.exit_status:
            failures.append((end.t_ns, each.rank, f"exited with status {each.exit_status}"))
    return "rank {1} {2}".format(*min(failures)) if failures else "the program failed"
