"""Follows who waits for whom, from a rank that has waited too long to those who wait for no one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from npu_async.analysis.explain.meetings import Meetings
from npu_async.analysis.explain.odd_group import odd_group
from npu_async.analysis.explain.ranks import Issued, Process, at
from npu_async.analysis.explain.result import Finding, Verdict, ranks_named
from npu_async.events.derived import RankDied
from npu_async.settings.limits import SECOND

_ANSWERS = {"send": "recv", "recv": "send"}
_NOT_STUCK = ("completed", "withdrawn", "dropped")
_SEVERITY: tuple[Verdict, ...] = ("dead", "device-fault", "diverged", "late")


class _Reason(NamedTuple):
    verdict: Verdict
    text: str
    source: str | None = None
    only_waited: bool = False


class Stall:
    """Taken when the wait ends. Whether a rank was slow or stuck shows only later in the log."""

    def __init__(
        self,
        processes: Mapping[int, Process],
        meetings: Meetings,
        ranks: Iterable[int],
        waited_in: Issued | None = None,
        is_cut_short: bool = False,
    ) -> None:
        """With `is_cut_short` the launcher ended the wait, so a rank may have been on its way."""
        self._is_cut_short = is_cut_short
        self._processes = processes
        self._meetings = meetings
        self._waited_in = waited_in
        self._waits: dict[int, tuple[Issued, list[int]]] = {}  # by rank: for whom
        self._absentees: dict[object, list[int]] = {}  # by group, as most of its ranks share them
        self._reasons: dict[int, Callable[[], _Reason]] = {}
        queue = list(ranks)
        seen, followed = set(queue), set()
        for rank in queue:
            if id(absent := self._visit(rank)) not in followed:
                followed.add(id(absent))
                queue += [each for each in absent if each not in seen]
                seen.update(absent)
        self.ranks = seen
        self._odd = odd_group(processes, queue)
        self._threads = {rank: processes[rank].threads for rank in seen if rank in processes}

    @property
    def is_anyone_missing(self) -> bool:
        return any(absent for _, absent in self._waits.values())

    def finding(self, now: int) -> Finding:
        op = self._waited_in or next((op for op, _ in self._waits.values()), None)
        if self._odd is not None and not self._is_a_stream_stuck():
            ranks, op, details, sources = self._odd
            text = f"{ranks_named(ranks)} called on another group, and did not come to {op.title()}"
            verdict: Verdict = "diverged" if self._reasons else "deadlock"
            finding = Finding(verdict, ranks, now, text, details, sources=sources)
        elif self._reasons:
            finding = self._blame(op, now)
        elif cycle := self._cycle():
            finding = Finding(
                "deadlock", sorted(cycle), now, f"{ranks_named(cycle)} wait for each other"
            )
            for rank, after in zip(cycle, (*cycle[1:], cycle[0]), strict=True):
                waiting = self._waits[rank][0]
                finding.details.append(f"rank {rank} waits for rank {after} in {waiting.title()}")
                finding.sources += filter(None, [waiting.call.source])
        else:
            what = op.title() if op else "a call"
            finding = Finding("error", [], now, f"{what} did not complete, although all came to it")
        if op is not None:
            finding.t_ns = op.call.t_ns if op.started_ns is None else op.started_ns
            finding.group, finding.sequence_number = op.call.group, op.number
        for rank, threads in sorted(self._threads.items()):
            places = (f"thread {name} was at {source}" for name, source in threads.items())
            finding.details += [f"rank {rank}: {'; '.join(places)}"] * bool(threads)
        return finding

    def _is_a_stream_stuck(self) -> bool:
        return any(reason().verdict != "late" for reason in self._reasons.values())

    def _blame(self, op: Issued | None, now: int) -> Finding:
        by_reason: defaultdict[_Reason, list[int]] = defaultdict(list)
        reasons = {rank: reason() for rank, reason in self._reasons.items()}
        if self._is_cut_short and any(each.verdict != "late" for each in reasons.values()):
            reasons = {rank: each for rank, each in reasons.items() if each.verdict != "late"}
        culprits = sorted([rank for rank in reasons if not reasons[rank].only_waited] or reasons)
        for rank in culprits:
            by_reason[reasons[rank]].append(rank)
        verdict = min((reason.verdict for reason in by_reason), key=_SEVERITY.index)
        summary = (
            f"{ranks_named(culprits)} did not come to {op.title()}" if op else "a stream stalled"
        )
        finding = Finding(verdict, culprits, now, summary)
        finding.details = [f"{ranks_named(ranks)}: {why.text}" for why, ranks in by_reason.items()]
        sources = [op and op.call.source, *(reason.source for reason in by_reason)]
        if (
            op
            and verdict == "diverged"
            and (slip := self._meetings.first_difference(op.call.group))
        ):
            finding.details += slip.lines()
            sources += [each.call.source for each in slip]
        finding.sources = list(dict.fromkeys(filter(None, sources)))  # type: ignore[arg-type]
        return finding

    def _visit(self, rank: int) -> list[int]:
        process = self._processes.get(rank)
        if process is None or process.death is not None or (first := process.oldest) is None:
            reason = _why_idle(process)
            self._reasons[rank] = lambda: reason
            return _NO_ONE
        if calls := process.waiting_in():
            absent = self._absent(process, calls[0])
            if absent or calls[0].started_ns is not None:
                self._waits[rank] = (calls[0], absent)
                return absent
        if unseen := process.unseen_partners(self._processes):  # so it cannot connect
            self._waits[rank] = (first, unseen)
            return unseen
        self._reasons[rank] = _held_up(process, first)
        return _NO_ONE

    def _absent(self, process: Process, op: Issued) -> list[int]:
        key = (process.rank if op.is_message else None, op.call.group)
        if key not in self._absentees:
            partners = dict.fromkeys(process.partners(op))
            self._absentees[key] = [n for n in partners if not self._answers(n, process, op)]
        return self._absentees[key]

    def _answers(self, rank: int, caller: Process, op: Issued) -> bool:
        other = self._processes.get(rank)
        for theirs in other.waiting_in() if other and other.death is None else ():
            if op.started_ns is not None and theirs.started_ns is None:
                continue  # the pair has connected, so something else holds that one up
            if theirs.call.group == op.call.group and theirs.is_message == op.is_message:
                fits = _ANSWERS.get(op.call.name) in (None, theirs.call.name)
                if not op.is_message or (fits and other and caller.rank in other.partners(theirs)):
                    return True
        return False

    def _cycle(self) -> list[int]:
        path: dict[int, None] = {}
        rank = next(iter(self._waits), None)
        while rank is not None and rank not in path:
            path[rank] = None
            rank = next(iter(self._waits[rank][1]), None)
        return [] if rank is None else list(path)[list(path).index(rank) :]


_NO_ONE: list[int] = []


def _why_idle(process: Process | None) -> _Reason:
    if process is None:
        return _Reason("late", "had not used a device yet")
    last = process.last_issued
    source, after = (last.source, f" after {last.name}{at(last.source)}") if last else (None, "")
    if process.has_returned and not getattr(process.returned, "error", None):
        return _Reason(
            "diverged", f"{'its main thread ' * process.is_real}had left the program{after}", source
        )
    if isinstance(process.death, RankDied):
        return _Reason("dead", f"had died{after}", source)
    return _Reason("late", f"alive, and busy with something else{after}", source)


def _held_up(process: Process, op: Issued) -> Callable[[], _Reason]:
    """It has issued the op, but its stream has not finished or even begun it."""
    host_went_on = process.last_issued is not op.call or process.last_wait_seq > op.call.seq

    def reason() -> _Reason:
        went_through = op.started_ns is not None or op.state in _NOT_STUCK
        is_slow = getattr(op.call, "duration_ns", 0) >= SECOND
        if went_through or is_slow or (process.is_real and not host_went_on):
            text = f"alive, and held up in {op.title()}"
            return _Reason("late", text, op.call.source, op.was_connecting)
        text = f"had issued {op.title()}, but its stream never got past it"
        return _Reason("device-fault", text, op.call.source)

    return reason
