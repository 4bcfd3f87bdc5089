"""The page's tables. Every cell is escaped here."""

from collections.abc import Iterable, Sequence
from html import escape

from npu_async.analysis.latency import STAGES, Round
from npu_async.analysis.report.latencies import Clocks, Histogram, Latencies
from npu_async.analysis.report.timeline import Tally
from npu_async.analysis.report.tracks import clip
from npu_async.settings.limits import MICROSECOND, MILLISECOND, SECOND

_PERCENTS = (50, 90, 99)
_COLUMNS = ("min", *(f"p{percent}" for percent in _PERCENTS), "max")
_CLOCKS = (
    f'<tr><td colspan="2"></td><th colspan="{len(_COLUMNS)}">Emulated</th>'
    f'<th colspan="{len(_COLUMNS)}">Measured: the emulator\'s own time</th></tr>'
)


def duration(ns: int, digits: int = 4) -> str:
    """To so many significant digits."""
    if abs(ns) >= 2**63:
        return "out of range"
    for unit, size in (("s", SECOND), ("ms", MILLISECOND), ("µs", MICROSECOND)):
        if abs(ns) >= size:
            return f"{ns / size:,.{max(digits, len(str(ns // size)))}g} {unit}"
    return f"{ns} ns" if ns else "0"


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _table(style: str, caption: str, head: str, rows: Iterable[Sequence[str]]) -> str:
    body = "\n".join(_row("td", row) for row in rows)
    return (
        f'<div class="scroll"><table class="{style}"><caption>{escape(caption)}</caption>'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _spread(values: Histogram) -> list[str]:
    if not values.count:
        return [""] * len(_COLUMNS)
    return list(map(duration, (values.least, *map(values.percentile, _PERCENTS), values.greatest)))


def _percentiles(caption: str, what: str, rows: Iterable[tuple[str, Clocks]]) -> str:
    cells = (
        [name, f"{clocks.emulated.count:,}", *_spread(clocks.emulated), *_spread(clocks.measured)]
        for name, clocks in rows
    )
    head = _CLOCKS + _row("th", (what, "events", *_COLUMNS, *_COLUMNS))
    return _table("latency", caption, head, cells)


def _caption(of: Round) -> str:
    spec, when = clip(of.fault.spec), duration(of.start.t_ns)
    if of.number == 1:
        return f"From the fault {spec} at {when}"
    return f"Round {of.number} of {spec}: from rank {of.start.rank}'s {of.start.event} at {when}"


def latency_tables(latencies: Latencies) -> str:
    tables = [
        _percentiles(
            _caption(each),
            "to",
            ((stage, stages[stage]) for stage in STAGES if stage in stages),
        )
        for each, stages in latencies.rounds.items()
        if stages
    ]
    if latencies.rounds_left_out:
        tables.append(f"<p>{latencies.rounds_left_out:,} later faults or rounds have no table.</p>")
    if latencies.since_cause:
        rows = sorted(latencies.since_cause.items())
        tables.append(_percentiles("From each event's direct cause", "to", rows))
    return "\n".join(tables) or "<p>No event of this log has a latency.</p>"


def folded_table(caption: str, tallies: Iterable[Tally]) -> str:
    rows = (
        [tally.title, f"{tally.count:,}", duration(tally.first_ns, 7), duration(tally.last_ns, 7)]
        for tally in tallies
    )
    return _table("folded", caption, _row("th", ("event", "count", "first", "last")), rows)
