"""Joins the explanations of a job's worlds, each of which has been judged by itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from npu_async.analysis.explain.episodes import Episode
from npu_async.analysis.explain.history import History
from npu_async.analysis.explain.judgement import diagnose
from npu_async.analysis.explain.result import Explanation, Finding
from npu_async.analysis.explain.state import NO_DAMAGE
from npu_async.events import inputs
from npu_async.events.roles import Roles

_BETWEEN_ROLES = "damage that went from one role to another through the host, as in a queue"


def leading_first(histories: Mapping[int, History]) -> dict[int, History]:
    """Return the histories with that of the first trouble ahead, and the others as bystanders.

    What befalls the whole job is then told once, by the world that may have caused it.
    """

    def precedence(world: int) -> tuple[bool, float, bool]:
        causes = diagnose(histories[world]).causes
        has_a_culprit = any(cause.finding.culprits for cause in causes)
        began = min((cause.t_ns for cause in causes), default=math.inf)
        return not has_a_culprit, began, not histories[world].processes

    if len(histories) == 1:
        return dict(histories)
    leader, *others = sorted(histories, key=precedence)
    return {leader: histories[leader], **{world: _aside(histories[world]) for world in others}}


def _aside(history: History) -> History:
    """Return a history without what only follows from another world's trouble."""

    def is_its_own(episode: Episode) -> bool:
        is_the_jobs_end = isinstance(episode.sign.event, inputs.RunAbort) and not episode.sign.graph
        return not (is_the_jobs_end or episode.is_mere_loss)

    return replace(
        history.with_episodes(is_its_own),
        raised=tuple(raised for raised in history.raised if raised.rank is not None),
        is_a_bystander=True,
    )


def joined(explanations: Mapping[int, Explanation], roles: Roles) -> Explanation:
    """Return one explanation for all worlds. The first is that of the one that leads."""
    findings: list[Finding] = []
    for world, explanation in explanations.items():
        named = (_with_role(finding, world, roles) for finding in explanation.findings)
        findings += [finding for finding in named if finding.culprits or finding not in findings]
    leading, *others = explanations.values()
    if not others:
        return replace(leading, findings=tuple(findings))
    findings = _in_order(findings, len(leading.findings))

    def label(world: int) -> str | None:
        return roles.of(world) if len(roles.worlds) > 1 else None

    def lines(part: Callable[[Explanation], Sequence[str]]) -> tuple[str, ...]:
        """Return each line once, and say where it holds unless it holds everywhere."""
        worlds: defaultdict[str, list[int]] = defaultdict(list)
        for world, explanation in explanations.items():
            for line in part(explanation):
                worlds[line].append(world)
        return tuple(
            line if set(own) >= set(roles.worlds) else _in_roles(list(map(label, own)), line)
            for line, own in worlds.items()
        )

    troubled = [own for own in explanations.values() if own.findings]
    recovered = bool(troubled) and all(own.recovered for own in troubled)
    is_corrupted = any(finding.verdict == "corrupted" for finding in findings)
    # A world sees only its own damage, and may have been sent that of a corrupted one.
    withheld = [NO_DAMAGE] if is_corrupted else []
    checked = lines(lambda own: [line for line in own.checked if line not in withheld])
    unchecked = lines(lambda own: own.unchecked)
    if any(NO_DAMAGE in own.checked for own in explanations.values()):
        unchecked += (_BETWEEN_ROLES,)
    is_in_doubt = (recovered or checked) and not is_corrupted
    alike = (finding for finding in findings if finding.world == findings[0].world)
    return Explanation(
        verdict=findings[0].verdict if findings else "ok",
        culprits=tuple(sorted({rank for finding in alike for rank in finding.culprits})),
        recovered=recovered,
        findings=tuple(findings),
        advice=lines(lambda own: own.advice),
        notes=lines(lambda own: own.notes),
        ending=next(iter(lines(lambda own: [own.ending] if own.ending else [])), None),
        stacks=tuple(
            _in_roles([label(world)], line)
            for world, own in explanations.items()
            for line in own.stacks
        ),
        checked=checked,
        unchecked=unchecked if is_in_doubt else (),
        not_restored=lines(lambda own: own.not_restored),
        same_as_fault_free=leading.same_as_fault_free,
        out_of_memory=tuple(
            replace(shortage, summary=_in_roles([label(world)], shortage.summary))
            for world, own in explanations.items()
            for shortage in own.out_of_memory
        ),
    )


def _with_role(finding: Finding, world: int, roles: Roles) -> Finding:
    """Say whose ranks a finding speaks of, unless it is about the whole job."""
    if not (finding.culprits or finding.group):
        return finding
    return replace(finding, world=world, role=roles.of(world, finding.culprits, finding.t_ns))


def _in_order(findings: list[Finding], of_the_leader: int) -> list[Finding]:
    """Sort findings by time, but keep the leader's first ahead of all but earlier races.

    A stall is dated from when the first rank began to wait, which may be long before its cause.
    """
    if not of_the_leader:
        return sorted(findings, key=lambda finding: finding.t_ns)
    first, *rest = findings
    races = [other for other in rest if other.verdict == "race" and other.t_ns < first.t_ns]
    later = (other for other in rest if other not in races)
    return [*races, first, *sorted(later, key=lambda finding: finding.t_ns)]


def _in_roles(roles: Sequence[str | None], line: str) -> str:
    names = " and ".join(filter(None, roles))
    return f"in {names}, {line}" if names else line
