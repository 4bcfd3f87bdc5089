"""An explanation, and how it reads."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, final

from npu_async.analysis.explain.shortages import Shortage, shortage_lines
from npu_async.events.ranks import ranks_named
from npu_async.events.roles import ranks_of_role
from npu_async.settings.limits import MILLISECOND, SECOND

Verdict = Literal[
    "ok",
    "device-fault",
    "link-fault",
    "mismatch",
    "diverged",
    "deadlock",
    "late",
    "dead",
    "race",
    "error",
    "not-emulated",
    "corrupted",
]
_MAX_SHOWN = 8
_PARTICULARS = re.compile(r"(?<=time us=)\d+|(?<=ran for )\d+|\[Rank \d+\] ")


def first_words(error: str) -> str:
    """Shorten an error for display, to its first line without torch_npu's preamble."""
    line = error.partition("\n")[0].rpartition(" function error: ")[2]
    return line.removeprefix("RuntimeError: ").rstrip(",. ")


def common_words(error: str) -> str:
    """Quote an error without what differs between ranks, so that they can share a line."""
    return _PARTICULARS.sub("", first_words(error))


def distinct(sources: Iterable[str | None]) -> list[str]:
    """Return the source lines that are known, each once and in their order."""
    return [source for source in dict.fromkeys(sources) if source]


def duration(nanoseconds: int) -> str:
    """Write a time in milliseconds, or from a second on in seconds."""
    if abs(nanoseconds) < SECOND:
        return f"{nanoseconds / MILLISECOND:.3f} ms"
    return f"{nanoseconds / SECOND:,.1f} s"


@dataclass(slots=True)
class Timer:
    """A timer that fired, the setting that controls it, and its length."""

    name: str
    setting: str
    seconds: float | None


@dataclass(slots=True)
class Step:
    """Something that followed from a cause. Latencies are emulated, by rank."""

    what: str
    latency_ns: dict[int, int] = field(default_factory=dict)

    def line(self, detection_ns: int) -> str:
        """Return the step in words, timed from the detection, whose latency is given."""
        first = min(self.latency_ns.values()) - detection_ns
        last = max(self.latency_ns.values()) - detection_ns
        upto = f" (the last after {duration(last)})" if duration(last) != duration(first) else ""
        return f"+{duration(first):>12}  {ranks_named(self.latency_ns)}: {self.what}{upto}"


@dataclass(slots=True)
class Finding:
    """One root cause."""

    verdict: Verdict
    culprits: list[int]
    t_ns: int
    summary: str
    details: list[str] = field(default_factory=list)
    group: str | None = None
    sequence_number: int | None = None
    sources: list[str] = field(default_factory=list)
    timer: Timer | None = None
    chain: list[Step] = field(default_factory=list)
    world: int = 0  # whose ranks it speaks of
    role: str | None = None  # of the culprits, if the job has several

    def lines(self, short: bool) -> list[str]:
        """Return the finding as text. The short form leaves out the chain."""
        place = duration(self.t_ns) + (f" in {self.role}" if self.role else "")
        lines = [f"{self.verdict} at {place}: {self.summary}", *_few(self.details)]
        if timer := self.timer:
            value = "" if timer.seconds is None else f", now {timer.seconds:,g} s"
            lines.append(f"{timer.name} fired; it is set by {timer.setting}{value}")
        if self.chain and not short:
            lines += self._chain_lines()
        return [lines[0], *(f"  {line}" for line in lines[1:])]

    def _chain_lines(self) -> list[str]:
        """Time each step from the first, since after a hang all are equally far from the cause."""
        detection_ns = min(min(step.latency_ns.values()) for step in self.chain)
        steps = _few([step.line(detection_ns) for step in self.chain], 2 * _MAX_SHOWN)
        return [f"it showed after {duration(detection_ns)}, and from then on:", *steps]


def _few(lines: list[str], limit: int = _MAX_SHOWN) -> list[str]:
    """Return the first lines, and a count of those that are left out."""
    return lines if len(lines) <= limit else [*lines[:limit], f"and {len(lines) - limit} more"]


@final
@dataclass(frozen=True)
class Explanation:
    """What `explain` finds.

    The verdict is that of the earliest finding, and `culprits` are of all in the same world.
    """

    verdict: Verdict
    culprits: tuple[int, ...]
    recovered: bool
    findings: tuple[Finding, ...]
    advice: tuple[str, ...]  # recovery steps that were left out or misordered
    notes: tuple[str, ...]
    ending: str | None = None  # why the job ended as it did, if the first finding does not say
    stacks: tuple[str, ...] = ()  # where the ranks stood, if `--timeout` ended the run
    checked: tuple[str, ...] = ()  # what held, in a run that had faults
    unchecked: tuple[str, ...] = ()  # what could still be wrong with its result
    not_restored: tuple[str, ...] = ()  # what fails only a comparison, as a random state does
    same_as_fault_free: bool | None = None  # None if the final states were not compared
    out_of_memory: tuple[Shortage, ...] = ()  # also those that the program caught; the latest first

    @property
    def role(self) -> str | None:
        """The role that the verdict blames, if the job has several."""
        return self.findings[0].role if self.findings else None

    def lines(self, short: bool = False) -> list[str]:
        """Return the text, line by line. `short` gives two findings, without chains or notes."""
        lines = [f"verdict: {headline_of(self)}"]
        if self.ending:
            lines.append(f"ended: {self.ending}")
        shown = self.findings[: 2 if short else 4 * _MAX_SHOWN]
        lines += [line for finding in shown for line in finding.lines(short)]
        if more := len(self.findings) - len(shown):
            lines.append(f"and {more} more finding{'s' if more > 1 else ''}")
        lines += shortage_lines(self.out_of_memory, short)
        if self.stacks:
            lines += [self.stacks[0], *(f"  {line}" for line in _few(list(self.stacks[1:])))]
        lines += _few([f"recovery: {text}" for text in self.advice])
        lines += scope_of(self)
        if not short:
            lines += _few([f"note: {text}" for text in self.notes])
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as `explain --json` prints them."""
        return dataclasses.asdict(self) | {"role": self.role}

    def __str__(self) -> str:
        return "\n".join(self.lines())


def culprits_of_verdict(findings: Sequence[Finding]) -> list[int]:
    """Return the culprits of the findings that have the first one's verdict and role."""
    alike = (
        finding
        for finding in findings
        if (finding.verdict, finding.role) == (findings[0].verdict, findings[0].role)
    )
    return sorted({rank for finding in alike for rank in finding.culprits})


def headline_of(explanation: Explanation) -> str:
    """Return the verdict, the ranks that caused it, and how the job ended."""
    culprits = culprits_of_verdict(explanation.findings)
    who = f", caused by {ranks_of_role(culprits, explanation.role)}" if culprits else ""
    if explanation.verdict in ("ok", "race", "not-emulated"):  # No recovery mends the last two.
        return f"{explanation.verdict}{who}"
    return f"{explanation.verdict}{who}; {outcome_of(explanation)}"


def outcome_of(explanation: Explanation) -> str:
    """Say how the job ended. Only a run whose result was compared is "recovered"."""
    if explanation.recovered:
        return "recovered" if explanation.same_as_fault_free else "back in service"
    is_only_a_cause = is_corrupted(explanation) and explanation.verdict != "corrupted"
    return "corrupted, not recovered" if is_only_a_cause else "not recovered"


def scope_of(explanation: Explanation) -> list[str]:
    """Return the lines on what was checked, and what was not."""
    lines = [f"not restored: {text}" for text in explanation.not_restored]
    lines += [f"checked: {text}" for text in explanation.checked]
    return lines + _few([f"not checked: {text}" for text in explanation.unchecked])


def is_corrupted(explanation: Explanation) -> bool:
    """Return whether any finding, and not only the first, is a corrupted state."""
    return any(finding.verdict == "corrupted" for finding in explanation.findings)
