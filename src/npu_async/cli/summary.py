"""What happened in a job of real processes, in a few lines."""

import dataclasses
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_async.analysis.explain import why_it_may_not_repeat
from npu_async.analysis.explain.result import Explanation, first_words, outcome_of, scope_of
from npu_async.analysis.explain.shortages import shortage_lines
from npu_async.analysis.folded import fold_fields, fold_lines
from npu_async.analysis.latency import recovery_latencies
from npu_async.events.base import Event
from npu_async.events.log import EventLog
from npu_async.events.roles import Roles, ranks_of_role, who_logged
from npu_async.faults.fault import SLOWDOWNS, Fault
from npu_async.faults.plan import waits_for_collective
from npu_async.settings.limits import SECOND
from npu_async.settings.rates import calibration_in_words

NEVER_FIRED = 3
_MAX_LINES = 6  # of each kind
_MAX_PLACES = 3
_WIDTH = 160


class Summary(NamedTuple):
    """The exit status of `run`, and what it prints as text or as JSON."""

    status: int
    lines: list[str]
    fields: dict[str, Any]
    answer: Sequence[str] = ()  # of `plan`, for stdout

    def extended(self, lines: Sequence[str], fields: dict[str, Any]) -> "Summary":
        """Return it with more lines and fields. The line with the status stays the last."""
        *earlier, last = self.lines
        return self._replace(lines=[*earlier, *lines, last], fields=self.fields | fields)


def _count(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 rank" or "2 ranks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _hint(spec: str, roles: Roles) -> str:
    """Say why a fault may never have fired, if its role or its kind gives a reason."""
    fault, ranks = Fault.parse(spec), roles.ranks_by_role()
    if fault.role is not None and fault.rank not in ranks.get(fault.role, ()):
        what = f"was rank {fault.rank} of" if fault.role in ranks else "had the role"
        seen = f"; the roles were {roles.in_words()}" if ranks else ""
        return f" (no process that used a device {what} {fault.role}{seen})"
    if waits_for_collective(fault):
        return " (it needs a collective after that point)"
    if fault.step is not None:
        return " (step= counts an optimizer's steps; forward= counts those of inference)"
    return ""


def _by_text(pairs: Iterable[tuple[Event, str]], roles: Roles) -> list[str]:
    """Return one line for all the ranks that have the same text, up to the limit of lines."""
    ranks: dict[tuple[str, str | None], list[int]] = {}
    for event, text in pairs:
        role = roles.of(event.world, [event.rank], event.t_ns)
        ranks.setdefault((text, role), []).append(event.rank or 0)
    lines = [f"{ranks_of_role(who, role)} {text}" for (text, role), who in ranks.items()]
    lines = [textwrap.shorten(line, _WIDTH, placeholder=" ...") for line in lines]
    if len(lines) <= _MAX_LINES:
        return lines
    return [*lines[:_MAX_LINES], f"and {len(lines) - _MAX_LINES} more"]


def _rank_count(log: EventLog) -> int:
    """Return how many ranks used a device."""
    [header] = log.find("run.start")
    if header.settings.clock != "paced":
        return int(header.settings.ranks)
    return Roles(log).rank_count


def _unseen_errors(log: EventLog) -> list[Any]:
    """Return the errors of devices after which their process neither raised nor died."""
    shown = log.find("host.raised", "rank.died")
    last_shown = {who_logged(event): event.seq for event in shown}
    errors = log.find("device.error")
    return [error for error in errors if last_shown.get(who_logged(error), -1) < error.seq]


def _slowdown_lines(log: EventLog) -> list[str]:
    """Return the line that says what a slow rank or link does not do to real processes."""
    [header] = log.find("run.start")
    has_one = any(fault.kind in SLOWDOWNS for fault in log.find("fault.injected"))
    if not has_one or header.settings.clock != "paced" or header.settings.is_a_plan:
        return []
    return ["a slow rank or link changes no wall time; `plan` shows what it does to the step"]


def _trouble_lines(log: EventLog, roles: Roles) -> list[str]:
    """Return the lines on the faults that fired, and on the notices, errors and deaths."""
    lines = []
    for fault in log.find("fault.injected")[:_MAX_LINES]:
        where = f", in {fault.tensor}" if fault.tensor else ""
        if Fault.parse(fault.spec).role is None and roles.are_several:
            role = roles.of(fault.world, [fault.rank], fault.t_ns)
            where += f", on {ranks_of_role([fault.rank], role)}"
        lines.append(f"{fault.spec} fired at {fault.t_ns / SECOND:,.2f} s{where}")
    lines += _slowdown_lines(log)
    lines += _by_text([(notice, f"noted: {notice.text}") for notice in log.find("notice")], roles)
    errors = [(event, f"saw {first_words(event.error)}") for event in log.find("host.raised")]
    for error in _unseen_errors(log):
        errors.append((error, f"never saw its device's error: {first_words(error.text)}"))
    lines += _by_text(errors, roles)
    # The launcher has reported those that a signal ended.
    deaths = [death for death in log.find("rank.died") if death.reason in ("killed", "watchdog")]
    last_words = [(death, f"died: {first_words(death.text)}") for death in deaths]
    return lines + _by_text(last_words, roles)


def _shapes_lines(log: EventLog) -> list[str]:
    """Say of a run by shapes where the program has read stand-ins, and what a profile changed."""
    [header] = log.find("run.start")
    if not header.settings.shapes_only:
        return []
    reads = log.find("stand_in.read")
    places = list(dict.fromkeys(read.within or read.source or "no line" for read in reads))
    shown = ", ".join(places[:_MAX_PLACES])
    if len(places) > _MAX_PLACES:
        more = _count(len(places) - _MAX_PLACES, "more line")
        shown += f" and {more}, which --log keeps as stand_in.read"
    read = f"; the program read stand-ins at {shown}" if places else ""
    lines = [f"ran by shapes, with no values in large tensors{read}"]
    if header.settings.calibration and not header.settings.is_a_plan:  # whose answer says so
        lines.append(f"the {calibration_in_words(header.settings.calibration)}")
    return lines


def summarise(
    log: EventLog, completed_works: int, status: int, path: Path | None, explanation: Explanation
) -> Summary:
    """Return what `run` ends with. The log needs none of the routine events."""
    end = log[-1]
    unfired = [spec for event in log.find("run.end") for spec in event.unfired]
    status = status or (NEVER_FIRED if unfired else 0)
    ranks = _rank_count(log)
    skipped = sum(event.skipped_ns for event in log.find("time.skipped")) / SECOND
    fired = log.find("fault.injected")
    recovered = sorted({event.rank for event in log.find("rank.recovered")})

    [header] = log.find("run.start")
    fold = header.settings.fold
    lines = [*_shapes_lines(log), *fold_lines(fold, explanation.verdict)]
    roles = Roles(log)
    if roles.are_several:
        lines.append(f"roles: {roles.in_words()}")
    lines += _trouble_lines(log, roles)
    back = "completed a collective after a restart"
    if explanation.recovered:
        back = outcome_of(explanation)
    lines += _by_text([(event, back) for event in log.find("rank.recovered")], roles)
    failures = [fault for fault in fired if fault.kind not in SLOWDOWNS]
    # By shapes the times are predicted, and this machine's would only be mistaken for them.
    for row in () if header.settings.shapes_only else recovery_latencies(log):
        if row.stage == "first good collective" and len(failures) == 1:
            since = "the fault" if row.round == 1 else f"the error of round {row.round}"
            lines[-1] += f", {row.emulated_ns / SECOND:,.2f} s after {since}"
    lines += [f"never fired: {spec}{_hint(spec, roles)}" for spec in unfired[:_MAX_LINES]]
    has_details = any(finding.details for finding in explanation.findings)
    if status and (explanation.culprits or explanation.advice or explanation.stacks or has_details):
        lines += explanation.lines(short=True)
    else:
        lines += [*shortage_lines(explanation.out_of_memory, short=True), *scope_of(explanation)]
    lines += why_it_may_not_repeat(log)
    total = "no process used an NPU"
    if ranks:
        total = (
            f"{_count(ranks, 'rank')} completed {_count(completed_works, 'HCCL call')} in "
            f"{end.t_ns / SECOND:,.1f} s" + (f", {skipped:,.0f} s of it skipped" if skipped else "")
        )
    lines.append(f"{total}; exit status {status}" + (f"; the log is {path}" if path else ""))
    fields = {
        "status": status,
        "ranks": ranks,
        "roles": roles.ranks_by_role(),
        **fold_fields(fold),
        "completed_works": completed_works,
        "emulated_seconds": end.t_ns / SECOND,
        "skipped_seconds": skipped,
        "fired": [event.spec for event in fired],
        "unfired": unfired,
        "died": sorted({event.rank for event in log.find("rank.died")}),
        "recovered": recovered,
        "unseen_errors": sorted({event.rank for event in _unseen_errors(log)}),
        "job_recovered": explanation.recovered,
        "verdict": explanation.verdict,
        "culprits": explanation.culprits,
        "role": explanation.role,
        "checked": explanation.checked,
        "unchecked": explanation.unchecked,
        "same_as_fault_free": explanation.same_as_fault_free,
        "out_of_memory": list(map(dataclasses.asdict, explanation.out_of_memory)),
    }
    return Summary(status, lines, fields)
