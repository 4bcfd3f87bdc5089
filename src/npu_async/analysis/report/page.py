"""Puts the page together."""

import base64
import hashlib
import shlex
from dataclasses import dataclass
from html import escape
from importlib import resources
from pathlib import Path
from string import Template
from typing import TextIO

from npu_async.analysis.explain.result import (
    Explanation,
    culprits_of_verdict,
    outcome_of,
    scope_of,
)
from npu_async.analysis.plan.answer import Answer, NoAnswer, Planner
from npu_async.analysis.plan.wording import headline_of
from npu_async.analysis.predicted_step import StepFinder
from npu_async.analysis.recovery_time.incidents import IncidentReader
from npu_async.analysis.recovery_time.prediction import recovery_times
from npu_async.analysis.report.latencies import Latencies
from npu_async.analysis.report.memory import memory_section
from npu_async.analysis.report.memory_curves import MemoryCurves
from npu_async.analysis.report.seats import Seats
from npu_async.analysis.report.step import step_section
from npu_async.analysis.report.survey import Survey
from npu_async.analysis.report.tables import duration, folded_table, latency_tables
from npu_async.analysis.report.timeline import FOLDED, Timeline, script_json
from npu_async.analysis.report.tracks import Lane, clip
from npu_async.events.base import Event
from npu_async.events.roles import ranks_of_role

_SCRIPTS = ("scale.js", "chart.js", "details.js", "controls.js", "keys.js")
_MAX_LINES = 400
_OPEN_LINES = 16
_MAX_RANKS_TEXT = 206
_TONES = {"yes": "good", "marginal": "mended", "no": "bad"}


@dataclass(frozen=True)
class ReportSummary:
    events: int
    ranks: int
    folded_ranks: int
    merged_ops: int
    items_left_out: int


def write_report(log: Path, explanation: Explanation, file: TextIO) -> ReportSummary:
    """Write a log to the file as one HTML page, and return how much of it that shows."""
    latencies, curves, planner = Latencies(), MemoryCurves(), Planner()
    finder = StepFinder()
    incidents = IncidentReader()

    def predict(event: Event) -> None:
        incidents.feed(event)
        planner.feed(event)
        finder.feed(event)

    def observe(event: Event) -> None:
        latencies.observe(event)
        curves.feed(event)

    survey = Survey(log, predict, observe)
    seats = survey.seats
    culprits = sorted(
        {
            seats.seat_of(found.world, rank)
            for found in explanation.findings
            for rank in found.culprits
        }
    )
    is_a_plan = survey.start.settings.is_a_plan
    answer = planner.answer(explanation.verdict, explanation.recovered) if is_a_plan else None
    memory = memory_section(curves.highest_of_each_rank(), answer, seats)
    is_about_memory = is_a_plan or planner.refusals > 0
    timeline = Timeline(survey, culprits, latencies.later_rounds)
    style = _asset("page.css")
    script = '"use strict";\n' + "\n".join(map(_asset, _SCRIPTS))
    tone, headline = _tone_and_headline(explanation, answer)
    page = Template(_asset("page.html")).substitute(
        # A second line of defence: the browser runs and loads nothing but these two texts.
        policy=f"default-src 'none'; img-src data:; style-src {_hash(style)}; "
        f"script-src {_hash(script)}",
        style=style,
        script=script,
        name=escape(log.name),
        facts=escape(_facts(survey)),
        tone=tone,
        headline=escape(headline),
        explanation=_explanation(explanation.lines(), scope_of(explanation)),
        omissions=_omissions(survey, timeline),
        memory_first=memory if is_about_memory else "",
        memory="" if is_about_memory else memory,
        step=step_section(finder.prediction()),
        folded=_folded(timeline, seats),
        latencies=latency_tables(
            latencies, seats, recovery_times(incidents) if incidents.run else None
        ),
        data=_data(survey, timeline, set(culprits)),
    )
    file.write(page)
    folded = len(timeline.folded)
    return ReportSummary(
        survey.events, len(survey.ops), folded, timeline.merged_ops, timeline.left_out
    )


def _asset(name: str) -> str:
    """Return the text of one of the page's own files."""
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """Return the form in which a content security policy allows exactly this text."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _counted(count: int, noun: str) -> str:
    """Write a number with its noun, such as "1 rank" or "2 ranks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _is_mended(explanation: Explanation) -> bool:
    """Return whether the page may look like good news, which with wrong data it must not."""
    return explanation.recovered and explanation.verdict != "corrupted"


def _explanation(lines: list[str], scope: list[str]) -> str:
    """Return the explanation as HTML.

    The first findings show, and the rest open on request, so that the timeline stays near.
    """

    def block(part: list[str]) -> str:
        return "<pre>" + "".join(f"<span>{escape(clip(line))}\n</span>" for line in part) + "</pre>"

    lines = [line for line in lines if line not in scope]
    if len(lines) <= _OPEN_LINES:
        return block(lines + scope)
    between_findings = (n for n in range(_OPEN_LINES, 4, -1) if not lines[n].startswith(" "))
    cut = next(between_findings, _OPEN_LINES)
    rest = lines[cut:_MAX_LINES]
    if len(lines) > _MAX_LINES:
        rest.append(
            f"… `npu-async explain` prints {_counted(len(lines) - _MAX_LINES, 'line')} more"
        )
    summary = f"<summary>{_counted(len(lines) - cut, 'more line')}</summary>"
    return f"{block(lines[:cut] + scope)}<details>{summary}{block(rest)}</details>"


def _tone_and_headline(
    explanation: Explanation, answer: Answer | NoAnswer | None
) -> tuple[str, str]:
    """Return the page's colour and its heading, which for a plan is whether the job fits."""
    if isinstance(answer, Answer):
        return _TONES[answer.worst.fits], headline_of(answer)
    if explanation.verdict == "ok":
        return ("good", "ok") if answer is None else ("bad", "no answer")
    return "mended" if _is_mended(explanation) else "bad", _headline(explanation)


def _headline(explanation: Explanation) -> str:
    """Return the verdict, the culprits and, unless it is plain, the outcome."""
    culprits = culprits_of_verdict(explanation.findings)
    role = explanation.findings[0].role if culprits else None
    who = f", {clip(ranks_of_role(culprits, role), _MAX_RANKS_TEXT)}" if culprits else ""
    is_plain = explanation.verdict == "corrupted" or outcome_of(explanation) == "not recovered"
    outcome = "" if is_plain else f": {outcome_of(explanation)}"
    return f"{explanation.verdict}{who}{outcome}"


def _facts(survey: Survey) -> str:
    """Return the line that describes the run: its size, its chip and its length."""
    settings = survey.start.settings
    facts = [
        _counted(len(survey.ops), "rank"),
        f"emulated {clip(settings.chip, 50)}",
        "real processes" if settings.clock == "paced" else "async API",
        _counted(survey.events, "event"),
        f"{duration(survey.end_ns)} of emulated time",
    ]
    if not survey.is_whole:
        facts.append("the log stops before the run's end")
    return " · ".join(facts)


def _omissions(survey: Survey, timeline: Timeline) -> str:
    """Return a paragraph on what the page leaves out of a large log, if it leaves out any."""
    notes = []
    if timeline.folded:
        notes.append(f"{len(timeline.folded):,} of {len(survey.ops):,} ranks are folded.")
    if timeline.merged_ops:
        notes.append(f"{timeline.merged_ops:,} healthy ops are merged into bars.")
    if timeline.left_out:
        notes.append(f"{_counted(timeline.left_out, 'item')} did not fit on the page.")
    if not notes:
        return ""
    command = escape(f"npu-async trace {shlex.quote(str(survey.path))} -o trace.json")
    return (
        f'<p id="omissions">This log is large. {" ".join(notes)} For every rank and op, '
        f"run <code>{command}</code> and open the result in Perfetto.</p>"
    )


def _folded(timeline: Timeline, seats: Seats) -> str:
    """Return the section on the ranks that have no lanes, if there are such."""
    if not timeline.folded:
        return ""
    return "<h2>Folded ranks</h2>" + folded_table(
        clip(seats.name(timeline.folded), _MAX_RANKS_TEXT), timeline.folded_events.values()
    )


def _data(survey: Survey, timeline: Timeline, culprits: set[int]) -> str:
    """Return the lanes and items as JSON, the culprits first so that they are seen first."""

    def owner(lane: Lane) -> str:
        if lane == FOLDED:
            return f"{len(timeline.folded):,} more"
        return "job" if lane.rank is None else survey.seats.name([lane.rank])

    def order(lane: Lane) -> tuple[int, ...]:
        section = lane == FOLDED, lane.rank is not None, lane.rank not in culprits
        within_rank = lane.stream is not None, lane.attempt, lane.device, lane.stream or 0
        return *section, lane.rank or 0, *within_rank

    lanes = [
        {
            "id": timeline.lanes[lane],
            "owner": owner(lane),
            "title": lane.title(),
            "isCulprit": lane.rank in culprits,
        }
        for lane in sorted(timeline.lanes, key=order)
    ]
    items = ",\n".join(timeline.rows)
    return f'{{"end":{survey.end_ns},"lanes":{script_json(lanes)},"items":[{items}]}}'
