"""Words for what the checks of a job's state found, and for what they could not tell."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from npu_async.analysis.explain.result import Finding
from npu_async.checks.flaws import Flaw, advice_on, flaws_in
from npu_async.events.base import Event
from npu_async.events.checks import Checks, Compared, Resume
from npu_async.events.ranks import ranks_named
from npu_async.events.roles import ranks_of_role
from npu_async.faults.result import FinalPart, Result, downloads_in, expects_a_state

NO_DAMAGE = "no damage reached the final state or a checkpoint"
_RESULT_UNCHECKED = (
    "whether the result is the fault-free one; a batch that is used twice, for one, shows only "
    "with run --compare or explore"
)
_LOOSE_TENSORS_UNCHECKED = (
    "whether tensors that no module or optimizer holds were restored, such as an average in a "
    "plain list"
)
_MAX_NAMES = 6
_MAX_PARTS = 3


def comparison_of(result: Result, expected: str, after: Event) -> Compared:
    """Compare a result with the expected one, and return the event to follow a log's last."""
    ranks: dict[tuple[str, str | None], list[int]] = {}
    for part in result.differences(expected):
        differing = ranks.setdefault((part.label, part.role), [])
        if part.rank is not None:
            differing.append(part.rank)
    lines = (
        f"{label} on {ranks_of_role(who, role)}" if who else label
        for (label, role), who in ranks.items()
    )
    compared, rest = result.placed_parts(expected)
    unread = [
        *(part for part in compared if part.unknown),
        *(part for part in rest if part.unknown is not None),
    ]
    return Compared(
        (*lines, *filter(None, [result.missing_downloads(expected)])),
        _labels(part for part in compared if part.unknown is None),
        _labels(part for part in rest if part.unknown is None),
        _labels(part for part in unread if part.is_needed),
        downloads=len(downloads_in(expected)),
        has_no_state=not expects_a_state(expected),
        seq=after.seq + 1,
        t_ns=after.t_ns,
        wall_ns=after.wall_ns,
    )


def _labels(parts: Iterable[FinalPart]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.label for part in parts))


class StateReport(NamedTuple):
    """What the checks of the state add to an explanation."""

    findings: list[Finding]
    advice: list[str]
    checked: tuple[str, ...]
    unchecked: tuple[str, ...]
    same_as_fault_free: bool | None
    not_restored: tuple[str, ...]


def report_on(checks: Checks | None, compared: Compared | None) -> StateReport:
    """Turn the checks and the comparison into findings, advice and the lines on their scope."""
    is_the_same = None if compared is None else not compared.differences
    if is_the_same and compared is not None and compared.unread:
        is_the_same = None
    is_state_the_same = is_the_same and compared is not None and not compared.has_no_state
    findings: list[Finding] = []
    advice: list[str] = []
    if checks is not None:
        # Damage has changed nothing in a state that is the fault-free one, bit for bit.
        damaged = tuple(
            where for where in checks.damaged if not (is_state_the_same and where.is_compared)
        )
        checks = replace(checks, damaged=damaged)
        findings += map(_as_finding, flaws_in(checks))
        advice += advice_on(checks)
    if compared is not None and compared.differences:
        findings.append(_comparison_finding(compared))
    return StateReport(
        findings,
        advice,
        tuple(_checked(checks, compared, is_right=not findings)),
        () if findings else tuple(_unchecked(checks, compared)),
        is_the_same,
        tuple(_not_restored(checks.resumes if checks else ())),
    )


def _as_finding(flaw: Flaw) -> Finding:
    details, sources = list(flaw.details), list(flaw.sources)
    return Finding("corrupted", flaw.culprits, flaw.t_ns, flaw.summary, details, sources=sources)


def _comparison_finding(compared: Compared) -> Finding:
    what = "result" if compared.downloads else "final state"
    summary = f"the {what} differs from the fault-free run's"
    return Finding("corrupted", [], compared.t_ns, summary, list(compared.differences))


def _not_restored(resumes: Sequence[Resume]) -> Iterator[str]:
    """Yield a line for each part that was not restored, but fails only a comparison."""
    ranks: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for resume in resumes:
        for lost in resume.lost:
            if lost.kind == "random":
                ranks[lost.label, "which was then drawn from"].append(resume.rank)
            elif lost.is_excused:
                ranks[lost.label, "which was not rolled back"].append(resume.rank)
    for (label, remark), who in ranks.items():
        yield f"{label} on {ranks_named(who)}, {remark}"


def _checked(checks: Checks | None, compared: Compared | None, is_right: bool) -> Iterator[str]:
    """Yield a line for each check that held. One that did not is a finding."""
    if compared is not None and not compared.differences:
        if compared.unread:
            yield "step counts, learning rates and known values end as in the fault-free run"
        elif not compared.has_no_state:
            yield "the modules and optimizers end as in the fault-free run, bit for bit"
        if compared.downloads:
            values = f"{compared.downloads:,} values that the fault-free run read from the device"
            yield f"{values} were read again, bit for bit"
        if compared.included:
            yield f"the same holds for {_listed(compared.included)}"
    if checks is None or not checks.ranks:
        return
    if not checks.damaged and "damage" not in checks.unchecked:
        yield NO_DAMAGE
    steps = sorted({resume.step for resume in checks.resumes if resume.step is not None})
    is_known = all(resume.step is not None and not resume.unknown for resume in checks.resumes)
    if steps and is_known and is_right:
        after = f"step{'s' if len(steps) > 1 else ''} {', '.join(map(str, steps))}"
        if not any(resume.traced or resume.untraced for resume in checks.resumes):
            yield f"the modules and optimizers resumed from a state that the job had, after {after}"
            return
        yield f"step counts, learning rates and known values resumed as they were after {after}"
        if traced := _traced(checks.resumes):
            yield f"{_parts(traced)} came by copies from tensors that were made then"


def _untraced(resumes: Sequence[Resume]) -> list[str]:
    return list(dict.fromkeys(label for resume in resumes for label in resume.untraced))


def _traced(resumes: Sequence[Resume]) -> list[str]:
    """Return the parts with unknown values whose step is known on every rank."""
    labels = dict.fromkeys(label for resume in resumes for label in resume.traced)
    untraced = _untraced(resumes)
    return [label for label in labels if label not in untraced]


def _unread(resumes: Sequence[Resume]) -> Iterator[str]:
    """Yield a line for each thing about a resume that a run by shapes cannot tell."""
    if traced := _traced(resumes):
        yield (
            f"the values of {_parts(traced)}, which are unknown by shapes: a copy that is "
            "partial, rounded or of another rank's shard would pass"
        )
    if untraced := _untraced(resumes):
        ranks = ranks_named(resume.rank for resume in resumes if resume.untraced)
        yield (
            f"whether {ranks} restored {_parts(untraced)}: the values are unknown by shapes, and "
            "no copy of a step's tensors could be followed into them"
        )


def _unchecked(checks: Checks | None, compared: Compared | None) -> Iterator[str]:
    """Yield a line for each thing that could still be wrong with the result."""
    if compared is not None:
        if compared.unread:
            yield from _unread(checks.resumes if checks else ())
            yield from _unfollowed(checks.unfollowed if checks else ())
            yield f"whether {_parts(compared.unread)} end with the fault-free run's values"
        if compared.downloads:
            yield "the order of those reads, any further ones, and what the host made of them"
        if compared.has_no_state:
            yield "the final state of the modules: no process told of it"
        tensors = f"{_listed(compared.left_out)}, and " if compared.left_out else ""
        yield f"{tensors}what else the program keeps, such as counters and other values on the host"
        return
    if checks is None:
        yield "where damage went, and what a recovery restored: the log does not say"
    elif not checks.ranks:
        yield "what a recovery restored: no rank tracked a model"
    else:
        yield from _unfollowed(checks.unfollowed)
        yield from (f"{kind}, as the job has asked" for kind in checks.unchecked)
        unplaced = [resume.rank for resume in checks.resumes if resume.step is None]
        if unplaced and _untraced(checks.resumes):
            yield f"which step {ranks_named(unplaced)} resumed from: shapes do not show it"
        elif unplaced:
            yield f"which state {ranks_named(unplaced)} resumed from: none like it was seen before"
        placed = (resume for resume in checks.resumes if resume.step is not None)
        for label in dict.fromkeys(label for resume in placed for label in resume.unknown):
            yield f"{label}: the right values for the step that was resumed were never seen"
        yield from _unread(checks.resumes)
    yield _RESULT_UNCHECKED
    if checks is not None and checks.resumes:
        yield _LOOSE_TENSORS_UNCHECKED


def _unfollowed(sources: Sequence[str]) -> Iterator[str]:
    return (f"where damage went once it had left torch at {source}" for source in sources)


def _parts(labels: Sequence[str]) -> str:
    """Join the first few labels of parts, which are long and have commas of their own."""
    shown, rest = " and ".join(labels[:_MAX_PARTS]), len(labels) - _MAX_PARTS
    return f"{shown} and {rest} more like them" if rest > 0 else shown


def _listed(labels: Sequence[str]) -> str:
    """Join the first few labels, and count the rest."""
    shown = ", ".join(labels[:_MAX_NAMES])
    return shown if len(labels) <= _MAX_NAMES else f"{shown} and {len(labels) - _MAX_NAMES} more"
