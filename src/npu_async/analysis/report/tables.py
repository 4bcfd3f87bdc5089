"""The page's tables. Every cell is escaped here."""

from collections.abc import Iterable, Mapping
from html import escape

from npu_async.analysis.latency import STAGES, Round
from npu_async.analysis.report.latencies import Clocks, Histogram, Latencies, Stage
from npu_async.analysis.report.timeline import Tally
from npu_async.analysis.report.tracks import clip
from npu_async.events.base import Event
from npu_async.events.ranks import rank_spans
from npu_async.settings.limits import MICROSECOND, MILLISECOND, SECOND

_PERCENTS = (50, 90, 99)
_COLUMNS = ("min", *(f"p{percent}" for percent in _PERCENTS), "max")
_CLOCKS = (
    f'<tr><td></td><td></td><th colspan="{len(_COLUMNS)}">Emulated</th>'
    f'<th colspan="{len(_COLUMNS)}">Measured: the emulator\'s own time</th></tr>'
)
_MAX_RANKS_TEXT = 20


def duration(ns: int, digits: int = 4) -> str:
    """To so many significant digits, or to the millisecond, so that times after a hang differ."""
    if abs(ns) >= 2**63:
        return "out of range"
    digits = max(digits, len(str(abs(ns) // MILLISECOND)))
    for unit, size in (("s", SECOND), ("ms", MILLISECOND), ("µs", MICROSECOND)):
        if abs(ns) >= size:
            return f"{ns / size:,.{digits}g} {unit}"
    return f"{ns} ns" if ns else "0"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _heading_row(text: str) -> str:
    columns = 2 + 2 * len(_COLUMNS)
    return f'<tr class="since"><th colspan="{columns}"><span>{escape(text)}</span></th></tr>'


def _table(style: str, caption: str, head: str, rows: Iterable[str]) -> str:
    """Its frame takes the focus, so that the arrow keys can scroll a wide one."""
    body = "\n".join(rows)
    return (
        f'<div class="scroll" tabindex="0" role="region" aria-label="{escape(caption)}">'
        f'<table class="{style}"><caption><span>{escape(caption)}</span></caption>'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _spread(values: Histogram) -> list[str]:
    if not values.count:
        return [""] * len(_COLUMNS)
    return list(map(duration, (values.least, *map(values.percentile, _PERCENTS), values.greatest)))


def _percentiles(name: str, extent: str, clocks: Clocks) -> str:
    return _row("td", (name, extent, *_spread(clocks.emulated), *_spread(clocks.measured)))


def _latency_table(caption: str, extent: str, rows: Iterable[str]) -> str:
    head = _CLOCKS + _row("th", ("to", extent, *_COLUMNS, *_COLUMNS))
    return _table("latency", caption, head, rows)


def _moment(event: Event) -> str:
    return f"rank {event.rank}'s {event.event} at {duration(event.t_ns)}"


def _caption(of: Round) -> str:
    spec = clip(of.fault.spec)
    if of.number == 1:
        return f"From the fault {spec} at {duration(of.start.t_ns)}"
    return f"Round {of.number} of {spec}: from {_moment(of.start)}"


def _stage_row(name: str, stage: Stage) -> str:
    ranks = rank_spans(stage.ranks)
    if len(ranks) > _MAX_RANKS_TEXT:
        ranks = f"{len(stage.ranks):,} ranks"
    return _percentiles(name, ranks, stage)


def _round_table(of: Round, stages: Mapping[str, Stage]) -> str:
    rows = [_stage_row("detection", stages["detection"])] if "detection" in stages else []
    later = [name for name in STAGES if name in stages and name != "detection"]
    if later and of.detected:
        rows.append(_heading_row(f"From the first detection: {_moment(of.detected)}"))
        rows += [_stage_row(name, stages[name]) for name in later]
    return _latency_table(_caption(of), "ranks", rows)


def latency_tables(latencies: Latencies) -> str:
    tables = [_round_table(of, stages) for of, stages in latencies.rounds.items() if stages]
    if latencies.rounds_left_out:
        tables.append(f"<p>{latencies.rounds_left_out:,} later faults or rounds have no table.</p>")
    if latencies.since_cause:
        rows = (
            _percentiles(name, f"{clocks.emulated.count:,}", clocks)
            for name, clocks in sorted(latencies.since_cause.items())
        )
        tables.append(_latency_table("From each event's direct cause", "events", rows))
    return "\n".join(tables) or "<p>No event of this log has a latency.</p>"


def _tally_row(tally: Tally) -> str:
    times = duration(tally.first_ns, 7), duration(tally.last_ns, 7)
    return _row("td", (tally.title, f"{tally.count:,}", *times))


def folded_table(caption: str, tallies: Iterable[Tally]) -> str:
    head = _row("th", ("event", "count", "first", "last"))
    return _table("folded", caption, head, map(_tally_row, tallies))
