"""From a job's history to its explanation, by pure functions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from npu_async.analysis.explain import ending, remarks
from npu_async.analysis.explain.causes import exception_details, finding_of, gap_finding
from npu_async.analysis.explain.episodes import Episode, Sign, stall_sign
from npu_async.analysis.explain.history import History
from npu_async.analysis.explain.result import Explanation, Finding, distinct
from npu_async.analysis.explain.state import StateReport
from npu_async.events import derived, inputs
from npu_async.settings.limits import SECOND

_LONGEST_RECOVERY_CALL = SECOND // 2


class Cause(NamedTuple):
    """A finding, and the time by which it takes its place among the others."""

    t_ns: int  # Findings are put in this order.
    finding: Finding


class Diagnosis(NamedTuple):
    """What the ranks' own behaviour shows."""

    causes: list[Cause]
    is_back_in_service: bool


def diagnose(history: History) -> Diagnosis:
    """Find the cause of each episode, and whether the job was back in service at the end."""
    unended = list(_unended(history))
    causes = [_cause_of(episode, history) for episode in (*_real_episodes(history), *unended)]
    last = unended[-1] if unended else history.ongoing
    if not causes or ending.has_failed(history):
        return Diagnosis(causes, False)
    return Diagnosis(causes, last is None or ending.has_mended(history, finding_of(last, history)))


def explanation_of(
    history: History, diagnosis: Diagnosis, checked: Sequence[Finding], state: StateReport
) -> Explanation:
    """Put the diagnosis together with what the checks have found."""
    is_back = diagnosis.is_back_in_service
    fatal = _fatal_exceptions(history, diagnosis)
    # At the same instant a race comes first, as it may lead to an error but cannot follow from one.
    causes = sorted(
        [
            *diagnosis.causes,
            *(Cause(found.t_ns, found) for found in checked),
            *_exception_causes(fatal, history),
        ],
        key=lambda cause: (cause.t_ns, cause.finding.verdict != "race"),
    )
    findings = [cause.finding for cause in causes]
    is_untroubled = history.is_a_bystander and not findings
    why_ended = None if is_untroubled else ending.ending_of(history, findings)
    if not findings and history.status and not history.is_a_bystander:
        text = f"the program failed (status {history.status}), and the log does not say why"
        findings.append(Finding("error", [], history.last.t_ns, text))
    harmless = [raised for raised in history.raised if raised not in fatal]
    return Explanation(
        verdict=findings[0].verdict if findings else "ok",
        culprits=tuple(sorted({rank for finding in findings for rank in finding.culprits})),
        recovered=is_back and all(finding.verdict != "corrupted" for finding in findings),
        findings=tuple(findings),
        advice=(*remarks.advice_of(history, has_failed=not is_back), *state.advice),
        notes=tuple(remarks.notes_of(history, harmless)),
        ending=why_ended,
        stacks=tuple(remarks.stacks_of(history)),
        checked=state.checked,
        unchecked=state.unchecked if is_back or state.checked else (),
        not_restored=state.not_restored,
        same_as_fault_free=state.same_as_fault_free,
    )


def _real_episodes(history: History) -> Iterator[Episode]:
    """Yield the episodes, except those whose sign turned out to be none."""
    following = (*history.episodes[1:], None)
    for episode, after in zip(history.episodes, following, strict=False):
        event = episode.sign.event
        is_ended_by_abort = after is not None and isinstance(after.sign.event, inputs.RunAbort)
        has_resumed = any(stage == "resumed" for _, stage in episode.sequels)
        if episode.is_mere_loss and is_ended_by_abort and not has_resumed:
            continue
        # A process that tells of its own failure may only be a helper with a rank's environment.
        is_own_word = isinstance(event, derived.FailedEarly) and event.error is not None
        if not is_own_word or history.status or (event.rank, "exit") in episode.sequels:
            yield episode


def _unended(history: History) -> Iterator[Episode]:
    """Yield the trouble that no event shows, but the lack of one at the log's end."""
    is_trouble_known = history.ongoing is not None
    for process in history.processes:
        call, end = process.recovery.in_progress, process.death or history.last
        if call is not None and end.t_ns - call.t_ns > _LONGEST_RECOVERY_CALL:
            is_trouble_known = True
            yield Episode(Sign(call, [process.rank], process))
    if history.status is None and not is_trouble_known:
        waiting = [rank for rank, process in history.end.processes.items() if process.started]
        sign = stall_sign(history.last, history.end, waiting)
        if sign.graph and any(wait.absent for wait in sign.graph.waits.values()):
            yield Episode(sign)


def _cause_of(episode: Episode, history: History) -> Cause:
    """Return an episode's finding, dated by its sign unless it is a device's fault.

    The others may have begun to wait long before the rank at fault went wrong, and whatever else it
    did until the sign may be why. But nothing that a program does makes a stream stick.
    """
    finding = finding_of(episode, history)
    is_device_fault = finding.verdict == "device-fault"
    return Cause(finding.t_ns if is_device_fault else episode.sign.event.t_ns, finding)


def _fatal_exceptions(history: History, diagnosis: Diagnosis) -> list[derived.ProcessRaised]:
    """Return the exceptions outside the ranks after which the job failed.

    One that comes after a failure follows from it, as when a launcher reports a rank's.
    """
    if not diagnosis.causes:
        return list(history.raised) if ending.has_failed(history) else []
    if diagnosis.is_back_in_service:
        return []
    ends = [failure.t_ns for failure in ending.failures(history)]
    if history.abort is not None:
        ends.append(history.abort.t_ns)
    if history.ongoing is not None and isinstance(history.ongoing.sign.event, derived.FailedEarly):
        ends.append(history.ongoing.sign.event.t_ns)
    return [raised for raised in history.raised if all(raised.t_ns < end for end in ends)]


def _exception_causes(exceptions: list[derived.ProcessRaised], history: History) -> Iterator[Cause]:
    """Yield one cause for all the exceptions that have the same text and line."""
    by_text: defaultdict[object, list[derived.ProcessRaised]] = defaultdict(list)
    for raised in exceptions:
        by_text[raised.error, raised.source].append(raised)
    for alike in by_text.values():
        first = alike[0]
        if first.gap is not None:
            yield Cause(first.t_ns, gap_finding(first.gap, first.t_ns, first.source))
            continue
        finding = Finding(
            "error",
            sorted(raised.rank for raised in alike if raised.rank is not None),
            first.t_ns,
            remarks.raised_words(alike),
            exception_details(first, first.source, history),
            sources=distinct([first.source]),
        )
        yield Cause(first.t_ns, finding)
