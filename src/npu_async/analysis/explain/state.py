"""Words for what the checks of a job's state found, and for what they could not tell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from npu_async.analysis.explain.result import Finding
from npu_async.checks.flaws import Flaw, advice_on, flaws_in
from npu_async.events.base import Event
from npu_async.events.checks import Checks, Compared, Resume
from npu_async.events.ranks import ranks_named
from npu_async.faults.result import Result

_RESULT_UNCHECKED = (
    "whether the result is the fault-free one; a batch that is used twice, for one, shows only "
    "with run --compare or explore"
)


def comparison_of(result: Result, expected: str, after: Event) -> Compared:
    """Compare a result with the expected one, and return the event to follow a log's last."""
    ranks: dict[str, list[int]] = {}
    for part in result.differences(expected):
        differing = ranks.setdefault(part.label, [])
        if part.rank is not None:
            differing.append(part.rank)
    lines = (f"{label} on {ranks_named(who)}" if who else label for label, who in ranks.items())
    return Compared(tuple(lines), seq=after.seq + 1, t_ns=after.t_ns, wall_ns=after.wall_ns)


class StateReport(NamedTuple):
    """What the checks of the state add to an explanation."""

    findings: list[Finding]
    advice: list[str]
    checked: tuple[str, ...]
    unchecked: tuple[str, ...]
    same_as_fault_free: bool | None
    random_states: tuple[str, ...]


def report_on(checks: Checks | None, compared: Compared | None) -> StateReport:
    """Turn the checks and the comparison into findings, advice and the lines on their scope."""
    is_the_same = None if compared is None else not compared.differences
    findings: list[Finding] = []
    advice: list[str] = []
    if checks is not None:
        # Damage has changed nothing in a state that is the fault-free one, bit for bit.
        damaged = tuple(
            where for where in checks.damaged if not (is_the_same and where.is_compared)
        )
        checks = replace(checks, damaged=damaged)
        findings += map(_as_finding, flaws_in(checks))
        advice += advice_on(checks)
    if compared is not None and compared.differences:
        findings.append(_comparison_finding(compared))
    return StateReport(
        findings,
        advice,
        tuple(_checked(checks, is_the_same, is_right=not findings)),
        () if findings else tuple(_unchecked(checks, is_the_same)),
        is_the_same,
        tuple(_random_states(checks.resumes if checks else ())),
    )


def _as_finding(flaw: Flaw) -> Finding:
    details, sources = list(flaw.details), list(flaw.sources)
    return Finding("corrupted", flaw.culprits, flaw.t_ns, flaw.summary, details, sources=sources)


def _comparison_finding(compared: Compared) -> Finding:
    summary = "the final state differs from the fault-free run's"
    return Finding("corrupted", [], compared.t_ns, summary, list(compared.differences))


def _random_states(resumes: Sequence[Resume]) -> Iterator[str]:
    """Yield a line for each random state that a recovery did not restore."""
    ranks: defaultdict[str, list[int]] = defaultdict(list)
    for resume in resumes:
        for lost in resume.lost:
            if lost.kind == "random":
                ranks[lost.label].append(resume.rank)
    for label, who in ranks.items():
        yield f"{label} on {ranks_named(who)}, which was then drawn from"


def _checked(checks: Checks | None, is_the_same: bool | None, is_right: bool) -> Iterator[str]:
    """Yield a line for each check that held. One that did not is a finding."""
    if is_the_same:
        yield "the modules and optimizers end as in the fault-free run, bit for bit"
    if checks is None or not checks.ranks:
        return
    if not checks.damaged and "damage" not in checks.unchecked:
        yield "no damage reached the final state or a checkpoint"
    steps = sorted({resume.step for resume in checks.resumes if resume.step is not None})
    is_known = all(resume.step is not None and not resume.unknown for resume in checks.resumes)
    if steps and is_known and is_right:
        after = f"step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"
        yield f"the modules and optimizers resumed from a state that the job had, after {after}"


def _unchecked(checks: Checks | None, is_the_same: bool | None) -> Iterator[str]:
    """Yield a line for each thing that could still be wrong with the result."""
    if is_the_same:
        return
    if checks is None:
        yield "where damage went, and what a recovery restored: the log does not say"
    elif not checks.ranks:
        yield "what a recovery restored: no rank tracked a model"
    else:
        yield from (f"where damage went once it had left torch at {at}" for at in checks.unfollowed)
        yield from (f"{kind}, as the job has asked" for kind in checks.unchecked)
        unplaced = [resume.rank for resume in checks.resumes if resume.step is None]
        if unplaced:
            yield f"which state {ranks_named(unplaced)} resumed from: none like it was seen before"
        placed = (resume for resume in checks.resumes if resume.step is not None)
        for label in dict.fromkeys(label for resume in placed for label in resume.unknown):
            yield f"{label}: the right values for the step that was resumed were never seen"
    if is_the_same is None:
        yield _RESULT_UNCHECKED
