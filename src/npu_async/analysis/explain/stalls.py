"""Says whose fault a stall is, from the graph of waits and what became of the ranks at its ends."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from npu_async.analysis.explain.episodes import Episode, Sign, is_loss
from npu_async.analysis.explain.odd_group import odd_group
from npu_async.analysis.explain.ranks import Issued, Process, at
from npu_async.analysis.explain.result import Finding, Verdict, distinct
from npu_async.analysis.explain.timers import was_only_connecting
from npu_async.analysis.explain.waits import WaitGraph
from npu_async.events.ranks import ranks_named
from npu_async.settings.limits import SECOND

_SEVERITY: tuple[Verdict, ...] = ("dead", "device-fault", "diverged", "late")


class _Reason(NamedTuple):
    """Why a rank that waits for no one had not come."""

    verdict: Verdict
    text: str
    source: str | None = None
    only_waited: bool = False


def stall_finding(episode: Episode, graph: WaitGraph, moved_on: Mapping[int, Issued]) -> Finding:
    """Blame a stall on a wrong group, on the ranks that did not come, or on a deadlock."""
    sign = episode.sign
    processes, now = sign.job.processes, sign.event.t_ns
    op = sign.waited_in or next((wait.op for wait in graph.waits.values()), None)
    reasons = {rank: _why_absent(processes.get(rank), episode, moved_on) for rank in graph.ends}
    are_all_late = all(reason.verdict == "late" for reason in reasons.values())
    if are_all_late and (odd := odd_group(processes, graph.ranks)):
        op = odd.expected
        text = f"{ranks_named(odd.ranks)} called on another group, and did not come to {op.title()}"
        verdict: Verdict = "diverged" if reasons else "deadlock"
        finding = Finding(verdict, odd.ranks, now, text, odd.details, sources=odd.sources)
    elif reasons:
        finding = _absence(sign, op, reasons)
    elif cycle := graph.cycle():
        finding = _deadlock(graph, cycle, now)
    else:
        what = op.title() if op else "a call"
        finding = Finding("error", [], now, f"{what} did not complete, although all came to it")
    threads = [_thread_words(processes[rank]) for rank in sorted(graph.ranks) if rank in processes]
    finding = replace(finding, details=[*finding.details, *filter(None, threads)])
    if op is None:
        return finding
    began = op.call.t_ns if op.started_ns is None else op.started_ns
    return replace(finding, t_ns=began, group=op.call.group, sequence_number=op.number)


def _thread_words(process: Process) -> str | None:
    """Say where a process's threads were when the clock last skipped, if that is known."""
    places = [f"thread {name} was at {source}" for name, source in process.threads.items()]
    return f"rank {process.rank}: {'; '.join(places)}" if places else None


def _deadlock(graph: WaitGraph, cycle: list[int], now: int) -> Finding:
    """Return the finding for ranks that wait for each other in a ring."""
    ops = [graph.waits[rank].op for rank in cycle]
    details = [
        f"rank {rank} waits for rank {after} in {op.title()}"
        for rank, after, op in zip(cycle, (*cycle[1:], cycle[0]), ops, strict=True)
    ]
    text = f"{ranks_named(cycle)} wait for each other"
    sources = [op.call.source for op in ops if op.call.source]
    return Finding("deadlock", sorted(cycle), now, text, details, sources=sources)


def _absence(sign: Sign, op: Issued | None, reasons: dict[int, _Reason]) -> Finding:
    """Return the finding for ranks that did not come to `op`, with the gravest of their reasons."""
    if is_loss(sign.event) and sign.job.returned:
        # The launcher cut the wait short, so a rank that is only late may have been on its way.
        reasons = {rank: why for rank, why in reasons.items() if why.verdict != "late"} or reasons
    culprits = sorted([rank for rank, why in reasons.items() if not why.only_waited] or reasons)
    by_reason: defaultdict[_Reason, list[int]] = defaultdict(list)
    for rank in culprits:
        by_reason[reasons[rank]].append(rank)
    verdict = min((why.verdict for why in by_reason), key=_SEVERITY.index)
    text = f"{ranks_named(culprits)} did not come to {op.title()}" if op else "a stream stalled"
    details = [f"{ranks_named(ranks)}: {why.text}" for why, ranks in by_reason.items()]
    sources = [op.call.source if op else None, *(why.source for why in by_reason)]
    if op and verdict == "diverged" and (slip := sign.job.slips.get(op.call.group)):
        details += slip.lines()
        sources += [side.call.source for side in slip]
    return Finding(verdict, culprits, sign.event.t_ns, text, details, sources=distinct(sources))


def _why_absent(
    process: Process | None, episode: Episode, moved_on: Mapping[int, Issued]
) -> _Reason:
    """Say why a rank at the end of the graph of waits had not come."""
    if process is None:
        return _Reason("late", "had not used a device yet")
    if process.death is not None or not process.pending:
        return _why_idle(process)
    # It has issued an op that its stream has not begun. Only later events tell slow from stuck.
    op = moved_on.get(process.pending[0].call.seq, process.pending[0])
    is_slow = op.call.seq in moved_on or getattr(op.call, "duration_ns", 0) >= SECOND
    host_went_on = process.last_issued is not op.call or process.last_wait_seq > op.call.seq
    if is_slow or (process.is_real and not host_went_on):
        timeout = episode.timeouts.get(process.rank)
        only_waited = bool(timeout and was_only_connecting(timeout.process, timeout.event, op))
        return _Reason("late", f"alive, and held up in {op.title()}", op.call.source, only_waited)
    text = f"had issued {op.title()}, but its stream never got past it"
    return _Reason("device-fault", text, op.call.source)


def _why_idle(process: Process) -> _Reason:
    """Say why a rank had nothing pending: it had left, had died, or was busy on its host."""
    last = process.last_issued
    source, after = (last.source, f" after {last.name}{at(last.source)}") if last else (None, "")
    if process.has_returned and not getattr(process.returned, "error", None):
        who = "its main thread " if process.is_real else ""
        return _Reason("diverged", f"{who}had left the program{after}", source)
    if process.death is not None:
        return _Reason("dead", f"had died{after}", source)
    return _Reason("late", f"alive, and busy with something else{after}", source)
