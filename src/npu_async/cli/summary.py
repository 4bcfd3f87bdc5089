"""What happened in a job of real processes, in a few lines."""

import textwrap
from pathlib import Path
from typing import Any, NamedTuple

from npu_async.analysis.explain import why_it_may_not_repeat
from npu_async.analysis.explain.result import Explanation, first_words
from npu_async.analysis.latency import recovery_latencies
from npu_async.events.log import EventLog
from npu_async.events.ranks import ranks_named
from npu_async.faults.fault import Fault
from npu_async.faults.plan import arming
from npu_async.settings.limits import SECOND

NEVER_FIRED = 3
_MAX_LINES = 6  # of each kind
_WIDTH = 160


class Summary(NamedTuple):
    status: int
    lines: list[str]
    fields: dict[str, Any]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _hint(spec: str) -> str:
    waits = arming(Fault.parse(spec)).waits_for_collective
    return " (it needs a collective after that point)" if waits else ""


def _by_text(pairs: list[tuple[int, str]]) -> list[str]:
    ranks: dict[str, list[int]] = {}
    for rank, text in pairs:
        ranks.setdefault(text, []).append(rank)
    lines = [f"{ranks_named(who)} {text}" for text, who in ranks.items()]
    lines = [textwrap.shorten(line, _WIDTH, placeholder=" ...") for line in lines]
    more = len(lines) - _MAX_LINES
    return lines[:_MAX_LINES] + [f"and {more} more"] * (more > 0)


def summarise(
    log: EventLog, completed_works: int, status: int, path: Path | None, explanation: Explanation
) -> Summary:
    """`log` needs none of the routine events."""
    end = log[-1]
    unfired = [spec for event in log.find("run.end") for spec in event.unfired]
    status = status or (NEVER_FIRED if unfired else 0)
    starts = log.find("process.start")
    renamed = {start.was for start in starts}
    ranks = len({start.rank for start in starts if (start.rank, start.attempt) not in renamed})
    [header] = log.find("run.start")
    ranks = ranks if header.settings.clock == "paced" else header.settings.ranks
    skipped = sum(event.skipped_ns for event in log.find("time.skipped")) / SECOND
    fired = log.find("fault.injected")
    errors = [(e.rank, f"saw {first_words(e.error)}") for e in log.find("host.raised")]
    seen = {
        (event.rank, event.attempt): event.seq for event in log.find("host.raised", "rank.died")
    }
    unseen = [e for e in log.find("device.error") if seen.get((e.rank, e.attempt), -1) < e.seq]
    errors += [(e.rank, f"never saw its device's error: {first_words(e.text)}") for e in unseen]
    # The launcher has reported those that a signal ended.
    deaths = [(e.rank, e.text) for e in log.find("rank.died") if e.reason in ("killed", "watchdog")]
    recovered = sorted({event.rank for event in log.find("rank.recovered")})

    lines = [
        f"{e.spec} fired at {e.t_ns / SECOND:,.2f} s" + (f", in {e.tensor}" if e.tensor else "")
        for e in fired[:_MAX_LINES]
    ]
    lines += _by_text([(event.rank, f"noted: {event.text}") for event in log.find("notice")])
    lines += _by_text(errors)
    lines += _by_text([(rank, f"died: {first_words(text)}") for rank, text in deaths])
    back = (
        explanation.outcome if explanation.recovered else "completed a collective after a restart"
    )
    lines += _by_text([(rank, back) for rank in recovered])
    for row in recovery_latencies(log):
        if row.stage == "first good collective" and len(fired) == 1:
            since = "the fault" if row.round == 1 else f"the error of round {row.round}"
            lines[-1] += f", {row.emulated_ns / SECOND:,.2f} s after {since}"
    lines += [f"never fired: {spec}{_hint(spec)}" for spec in unfired[:_MAX_LINES]]
    has_details = any(finding.details for finding in explanation.findings)
    if status and (explanation.culprits or explanation.advice or explanation.stacks or has_details):
        lines += explanation.lines(short=True)
    else:
        lines += explanation.scope()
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
        "completed_works": completed_works,
        "emulated_seconds": end.t_ns / SECOND,
        "skipped_seconds": skipped,
        "fired": [event.spec for event in fired],
        "unfired": unfired,
        "died": sorted({event.rank for event in log.find("rank.died")}),
        "recovered": recovered,
        "unseen_errors": sorted({event.rank for event in unseen}),
        "job_recovered": explanation.recovered,
        "verdict": explanation.verdict,
        "culprits": explanation.culprits,
        "checked": explanation.checked,
        "unchecked": explanation.unchecked,
        "same_as_fault_free": explanation.same_as_fault_free,
    }
    return Summary(status, lines, fields)
