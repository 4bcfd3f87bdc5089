"""Decides whether a job fits its devices."""

from dataclasses import dataclass
from typing import Literal

from npu_async.analysis.explain.shortages import outside_parts
from npu_async.analysis.plan.progress import Progress
from npu_async.events import inputs
from npu_async.events.base import Event, RunSettings, RunStart
from npu_async.events.memory import MemoryPeaks, MemoryRanOut, Peak
from npu_async.events.ranks import ranks_named

Fits = Literal["yes", "marginal", "no"]
# The margin for a dense model's peak. Of the runs in docs/hardware.md, one old one is beyond it.
MODEL_ERROR = 0.10
# A mixture of experts may be further off, since its routing is made up.
MOE_MODEL_ERROR = 0.15


@dataclass(frozen=True)
class RankAnswer:
    """Whether one rank fits the device on which it has the least to spare."""

    rank: int
    peak: Peak
    report: MemoryPeaks

    @property
    def model_error(self) -> float:
        """The share of the peak by which hardware's may differ."""
        return MOE_MODEL_ERROR if self.report.has_made_up_routing else MODEL_ERROR

    @property
    def margin(self) -> int:
        """The bytes by which hardware's peak may differ."""
        return int(self.model_error * self.peak.memory.allocated)

    @property
    def fits(self) -> Fits:
        if self.peak.spare < 0:
            return "no"
        return "marginal" if self.peak.spare < self.margin else "yes"

    @property
    def has_missed_its_optimizer(self) -> bool:
        """Whether it was ended with an optimizer in place, before any had stepped."""
        report = self.report
        return not report.has_ended and report.steps == 0 and report.idle_optimizers > 0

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


@dataclass(frozen=True)
class Answer:
    """Whether a job fits. It has at least one rank."""

    settings: RunSettings
    ranks: tuple[RankAnswer, ...]
    caught: int  # out-of-memory errors that the program met all the same
    unreported: int  # processes that used a device beside a rank, and gave no figures

    @property
    def worst(self) -> RankAnswer:
        """The rank with the worst answer, and among such the one with the least to spare."""
        return min(self.ranks, key=_worst_first)


@dataclass(frozen=True)
class NoAnswer:
    """The run says nothing of whether the job fits."""

    problem: str


class Planner:
    """Is fed a job's events, and says what the answer is."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.refusals = 0  # how many out-of-memory errors there were
        self._settings = RunSettings(0, "", 0, "paced", {})
        self._status: int | None = None

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        if event._routine:
            return
        self.progress.feed(event)
        match event:
            case RunStart():
                self._settings = event.settings
            case inputs.RunClose():
                self._status = event.status
            case MemoryRanOut():
                self.refusals += 1

    def answer(self, verdict: str, recovered: bool) -> Answer | NoAnswer:
        """Return the answer, given what `explain` says of the run."""
        if self._status is None:
            return NoAnswer("the log has no end")
        if self._status:
            return NoAnswer(f"the program failed or was ended, with status {self._status}")
        if verdict not in ("ok", "race") and not recovered:
            return NoAnswer(f"the job failed, with the verdict {verdict}")
        if missing := self.progress.missing_ranks():
            return NoAnswer(f"{ranks_named(missing)} ended early, without torch_npu's exit hook")
        by_rank: dict[int, list[RankAnswer]] = {}
        for (rank, _), report in self.progress.reports.items():
            for peak in report.peaks:
                by_rank.setdefault(rank, []).append(RankAnswer(rank, peak, report))
        if not by_rank:
            return NoAnswer("no process of the program used an NPU's memory")
        ranks = tuple(min(by_rank[rank], key=_worst_first) for rank in sorted(by_rank))
        answer = Answer(self._settings, ranks, self.refusals, len(self.progress.silent()))
        waiting = [rank.rank for rank in ranks if rank.has_missed_its_optimizer]
        if waiting and answer.worst.fits != "no":
            return NoAnswer(
                f"no optimizer stepped on {ranks_named(waiting)}, so its state was never made; "
                "the program may have skipped its steps on reading a stand-in"
            )
        return answer


def _worst_first(rank: RankAnswer) -> tuple[int, int]:
    return ("no", "marginal", "yes").index(rank.fits), rank.peak.spare
