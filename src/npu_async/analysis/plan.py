"""Says whether a job fits its devices, from the events of its run under `npu-async plan`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from npu_async.analysis.explain.shortages import (
    ROLE_WORDS,
    bytes_by_role,
    outside_parts,
    place_words,
)
from npu_async.events import inputs
from npu_async.events.base import Event, RunSettings, RunStart
from npu_async.events.memory import MemoryPeaks, MemoryRanOut, Peak
from npu_async.events.ranks import ranks_named
from npu_async.events.sizes import size_in_words

Fits = Literal["yes", "marginal", "no"]
# The most by which a dense model's peak has differed from hardware's, as docs/hardware.md shows.
MODEL_ERROR = 0.10
_PHASES = {"forward": "forward pass", "backward": "backward pass", "step": "optimizer"}
_DETAILED_ROLES = {"activations": 5, "temporaries": 2, "other": 3}  # and how many lines each gets
_WORTH_A_LINE = 0.01  # of the peak
_MAX_RANK_LINES = 8


@dataclass(frozen=True)
class RankAnswer:
    """Whether one rank fits the device on which it has the least to spare."""

    rank: int
    peak: Peak
    report: MemoryPeaks

    @property
    def margin(self) -> int:
        """The bytes by which hardware's peak may differ."""
        return int(MODEL_ERROR * self.peak.memory.allocated)

    @property
    def fits(self) -> Fits:
        if self.peak.spare < 0:
            return "no"
        return "marginal" if self.peak.spare < self.margin else "yes"

    @property
    def fragmentation(self) -> int:
        """The bytes that the allocator cannot do without, beyond the most that tensors take."""
        peak = self.peak
        return max(0, peak.limit - peak.spare - peak.memory.allocated)

    @property
    def available(self) -> int:
        """The device's bytes, less those that a memory fraction denies the process."""
        return self.peak.limit + sum(outside_parts(self.peak.outside).values())

    @property
    def needed(self) -> int:
        return self.available - self.peak.spare

    def fields(self) -> dict[str, Any]:
        """Return the rank's part of the JSON. All sizes are bytes."""
        peak, roles = self.peak, bytes_by_role(self.peak.memory.holdings)
        held = {role: roles.get(role, 0) for role in ROLE_WORDS} | {
            "fragmentation": self.fragmentation,
            "hccl": peak.outside.buffers,
            "runtime": peak.outside.context,
            "other_processes": sum(nbytes for _, nbytes in peak.outside.others),
        }
        held["workspaces"] += peak.outside.workspaces
        return {
            "fits": self.fits,
            "peak_allocated": peak.memory.allocated,
            "peak_reserved": peak.reserved,
            "rank": self.rank,
            "device": peak.memory.device,
            "needed": self.needed,
            "available": self.available,
            "spare": peak.spare,
            "steps": self.report.steps,
            "held": held,
        }


@dataclass(frozen=True)
class Answer:
    """Whether a job fits. It has at least one rank."""

    settings: RunSettings
    ranks: tuple[RankAnswer, ...]
    caught: int  # out-of-memory errors that the program met all the same

    @property
    def worst(self) -> RankAnswer:
        """The rank with the worst answer, and among such the one with the least to spare."""
        order = ("no", "marginal", "yes")
        return min(self.ranks, key=lambda rank: (order.index(rank.fits), rank.peak.spare))

    def fields(self) -> dict[str, Any]:
        """Return what `--json` prints: the worst rank's fields, and those of each rank."""
        return self.worst.fields() | {
            "holdings": msgspec.to_builtins(self.worst.peak.memory.holdings),
            "model_error": MODEL_ERROR,
            "notes": list(self.notes()),
            "ranks": [rank.fields() for rank in self.ranks],
        }

    def lines(self) -> list[str]:
        """Return the answer as text."""
        table = _table(self.worst)
        return [self.headline(), "", *table, "", *self._rank_lines(), *self.notes()]

    def headline(self) -> str:
        worst = self.worst
        needs = (
            f"rank {worst.rank} needs {size_in_words(worst.needed)} of "
            f"{size_in_words(worst.available)} on {self.settings.chip}"
        )
        if worst.fits == "no":
            return f"Fits: no. It is {size_in_words(-worst.peak.spare)} short: {needs}."
        return f"Fits: {worst.fits}. It has {size_in_words(worst.peak.spare)} to spare: {needs}."

    def notes(self) -> Iterator[str]:
        """Yield what the answer rests on, and what it leaves out."""
        worst = self.worst
        error = f"{MODEL_ERROR:.0%} of the peak, here {size_in_words(worst.margin)}"
        basis = f"Against published runs on hardware, the model is off by up to about {error}"
        if worst.fits == "marginal":
            yield f"{basis}, which is more than is to spare."
        elif worst.fits == "no" and -worst.peak.spare < worst.margin:
            yield f"{basis}, so hardware may just hold it."
        else:
            yield f"{basis}."
        yield from self._notes_on_steps()
        if self.caught:
            yield "The program met an out-of-memory error and went on; that request is left out."

    def _notes_on_steps(self) -> Iterator[str]:
        """Yield a line on how far the ranks ran, one for all that ran alike."""
        ranks: dict[str, list[int]] = {}
        for rank in self.ranks:
            ranks.setdefault(_steps_words(rank.report), []).append(rank.rank)
        for text, who in ranks.items():
            yield f"{ranks_named(who).capitalize()} {text}."

    def _rank_lines(self) -> list[str]:
        """Return a line for each set of ranks whose figures read the same."""
        ranks: dict[str, list[int]] = {}
        for rank in sorted(self.ranks, key=lambda rank: rank.peak.spare):
            text = (
                f"{rank.fits}; at most {size_in_words(rank.peak.memory.allocated)} allocated and "
                f"{size_in_words(rank.peak.reserved)} reserved"
            )
            ranks.setdefault(text, []).append(rank.rank)
        lines = [f"{ranks_named(sorted(who)).capitalize()}: {text}." for text, who in ranks.items()]
        if len(lines) > _MAX_RANK_LINES:
            lines[_MAX_RANK_LINES:] = ["The other ranks have more to spare; --json lists them."]
        return lines


@dataclass(frozen=True)
class NoAnswer:
    """The run says nothing of whether the job fits."""

    problem: str


class Planner:
    """Is fed a job's events, and says when it has run enough and what the answer is."""

    def __init__(self) -> None:
        self.has_run_enough = False
        self.refusals = 0  # how many out-of-memory errors there were
        self._settings = RunSettings(0, "", 0, "paced", {})
        self._started: dict[tuple[int | None, int | None], int] = {}  # each process's rank
        self._world_size = 0
        self._reports: list[MemoryPeaks] = []
        self._stepped: set[int] = set()
        self._status: int | None = None

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        if event._routine:
            return
        match event:
            case RunStart():
                self._settings, self._world_size = event.settings, event.settings.ranks
            case inputs.ProcessStart():
                if event.was is not None:
                    self._started.pop(event.was, None)
                self._started[event.rank, event.attempt] = event.rank or 0
            case inputs.RunClose():
                self._status = event.status
            case MemoryRanOut():
                self.refusals += 1
            case MemoryPeaks():
                self._note_report(event)

    def answer(self, verdict: str, recovered: bool) -> Answer | NoAnswer:
        """Return the answer, given what `explain` says of the run."""
        if self._status is None:
            return NoAnswer("the log has no end")
        if self._status:
            return NoAnswer(f"the program failed or was ended, with status {self._status}")
        if verdict not in ("ok", "race") and not recovered:
            return NoAnswer(f"the job failed, with the verdict {verdict}")
        if silent := {*self._started.values()} - {report.rank or 0 for report in self._reports}:
            return NoAnswer(f"{ranks_named(silent)} ended early, without torch_npu's exit hook")
        by_rank: dict[int, RankAnswer] = {}
        for report in self._reports:
            for peak in report.peaks:
                known = by_rank.get(rank := report.rank or 0)
                if known is None or peak.spare < known.peak.spare:
                    by_rank[rank] = RankAnswer(rank, peak, report)
        if not by_rank:
            return NoAnswer("no process of the program used an NPU's memory")
        ranks = tuple(by_rank[rank] for rank in sorted(by_rank))
        return Answer(self._settings, ranks, self.refusals)

    def _note_report(self, report: MemoryPeaks) -> None:
        """Keep a report. A job whose rank has ended by itself is left to end, as that may fail."""
        self._reports.append(report)
        self._world_size = max(self._world_size, report.world_size)
        if not report.has_ended:
            self._stepped.add(report.rank or 0)
            is_whole = len(self._stepped) >= self._world_size
            self.has_run_enough |= is_whole and self._stepped.issuperset(self._started.values())


def _steps_words(report: MemoryPeaks) -> str:
    """Say how far a rank ran, as the rest of a sentence that begins with the rank."""
    steps = f"{report.steps} optimizer step{'' if report.steps == 1 else 's'}"
    if not report.has_ended and report.steps == 0:
        text = "had no torch optimizer after many backward passes; the answer is only for what ran"
    elif not report.has_ended:
        text = f"ran {steps} by shapes; what comes later, such as an evaluation, was not seen"
    elif report.steps == 0:
        text = "ended with no step of a torch optimizer, so the answer is only for what ran"
    elif report.steps == 1:
        text = "ended after 1 optimizer step; a second would peak higher, with the state in place"
    else:
        text = f"ended after {steps}, so the answer is for all that ran"
    if report.steps and report.idle_optimizers:
        text += f"; optimizers that never stepped: {report.idle_optimizers}"
    return text


def _table(rank: RankAnswer) -> list[str]:
    """Return the lines that say what holds a rank's memory. The unindented sizes add up."""
    peak, holdings = rank.peak, rank.peak.memory.holdings
    when = f", in the {_PHASES[peak.phase]} of step {peak.step}" if peak.phase in _PHASES else ""
    where = f" ({peak.source})" if peak.source else ""
    lines = [f"At the peak{when}{where}:"]
    for role, nbytes in bytes_by_role(holdings).items():
        lines.append(f"{size_in_words(nbytes):>12}  {ROLE_WORDS[role]}")
        named = [holding for holding in holdings if holding.role == role and place_words(holding)]
        lines += [
            f"{size_in_words(holding.nbytes):>26}  {place_words(holding)}"
            for holding in named[: _DETAILED_ROLES.get(role, 0)]
            if holding.nbytes >= _WORTH_A_LINE * peak.memory.allocated
        ]
    rest = {"fragmentation": rank.fragmentation, **outside_parts(peak.outside)}
    return lines + [f"{size_in_words(nbytes):>12}  {who}" for who, nbytes in rest.items()]
