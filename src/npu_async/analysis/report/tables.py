"""The page's tables. Every cell is escaped here."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from npu_async.analysis.latency import STAGES, Round
from npu_async.analysis.recovery_time.result import RecoveryTime
from npu_async.analysis.recovery_time.wording import CAVEAT, rows_of
from npu_async.analysis.report.latencies import Clocks, Histogram, Latencies, Stage
from npu_async.analysis.report.seats import Seats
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
    """Write a time to so many significant digits, and at least to the millisecond.

    Otherwise the times after a hang would all read the same.
    """
    if abs(ns) >= 2**63:
        return "out of range"
    digits = max(digits, len(str(abs(ns) // MILLISECOND)))
    for unit, size in (("s", SECOND), ("ms", MILLISECOND), ("µs", MICROSECOND)):
        if abs(ns) >= size:
            return f"{ns / size:,.{digits}g} {unit}"
    return f"{ns} ns" if ns else "0"


def _row(tag: str, cells: Iterable[str]) -> str:
    """Return a row of `td` or `th` cells."""
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _heading_row(text: str) -> str:
    """Return a heading that spans a latency table."""
    columns = 2 + 2 * len(_COLUMNS)
    return f'<tr class="since"><th colspan="{columns}"><span>{escape(text)}</span></th></tr>'


def _table(style: str, caption: str, head: str, rows: Iterable[str]) -> str:
    """Return a table in a frame that takes the focus, so that the arrow keys can scroll it."""
    body = "\n".join(rows)
    return (
        f'<div class="scroll" tabindex="0" role="region" aria-label="{escape(caption)}">'
        f'<table class="{style}"><caption><span>{escape(caption)}</span></caption>'
        f"<thead>{head}</thead><tbody>{body}</tbody></table></div>"
    )


def _spread(values: Histogram) -> list[str]:
    """Return the cells for a histogram's least value, its percentiles and its greatest."""
    if not values.count:
        return [""] * len(_COLUMNS)
    return list(map(duration, (values.least, *map(values.percentile, _PERCENTS), values.greatest)))


def _percentile_row(name: str, extent: str, clocks: Clocks) -> str:
    """Return a row of a latency table. `extent` says how many ranks or events it covers."""
    return _row("td", (name, extent, *_spread(clocks.emulated), *_spread(clocks.measured)))


def _latency_table(caption: str, extent: str, rows: Iterable[str]) -> str:
    head = _CLOCKS + _row("th", ("to", extent, *_COLUMNS, *_COLUMNS))
    return _table("latency", caption, head, rows)


def _moment(event: Event, seats: Seats) -> str:
    """Name an event by its rank and time."""
    return f"{seats.name([event.rank or 0])}'s {event.event} at {duration(event.t_ns)}"


def _caption(round_: Round, seats: Seats) -> str:
    spec = clip(round_.fault.spec)
    if round_.number == 1:
        return f"From the fault {spec} at {duration(round_.start.t_ns)}"
    return f"Round {round_.number} of {spec}: from {_moment(round_.start, seats)}"


def _stage_row(name: str, stage: Stage, seats: Seats) -> str:
    spans = rank_spans(stage.ranks)
    ranks = seats.name(stage.ranks) if seats.have_roles else spans
    if len(spans) > _MAX_RANKS_TEXT:
        ranks = f"{len(stage.ranks):,} ranks"
    return _percentile_row(name, ranks, stage)


def _round_table(round_: Round, stages: Mapping[str, Stage], seats: Seats) -> str:
    """Return a round's table: its detection, and then each stage from the first detection."""
    rows = [_stage_row("detection", stages["detection"], seats)] if "detection" in stages else []
    later = [name for name in STAGES if name in stages and name != "detection"]
    if later and round_.detected:
        rows.append(_heading_row(f"From the first detection: {_moment(round_.detected, seats)}"))
        rows += [_stage_row(name, stages[name], seats) for name in later]
    return _latency_table(_caption(round_, seats), "ranks", rows)


def _round_tables(latencies: Latencies, seats: Seats) -> list[str]:
    tables = [
        _round_table(round_, stages, seats) for round_, stages in latencies.rounds.items() if stages
    ]
    if latencies.rounds_left_out:
        tables.append(f"<p>{latencies.rounds_left_out:,} later faults or rounds have no table.</p>")
    return tables


def _predicted_tables(recoveries: Sequence[RecoveryTime]) -> list[str]:
    """Return a table of the predicted times of each recovery, and what they all rest on."""
    head = _row("th", ("to", "from the fault", "of which, since the stage before"))
    tables = [
        _table(
            "predicted",
            f"Predicted on a cluster, from the fault {clip(recovery.fault)}",
            head,
            (_row("td", (row.stage, row.when(), row.why())) for row in rows_of(recovery)),
        )
        for recovery in recoveries
    ]
    return [*tables, f"<p>So far {escape(CAVEAT)}.</p>"] if tables else []


def latency_tables(
    latencies: Latencies, seats: Seats, predicted: Sequence[RecoveryTime] | None = None
) -> str:
    """Return a table for each round, and one for every kind of event, as HTML.

    A job by shapes has `predicted` times in place of its rounds, which are on this machine's clock.
    """
    tables = _round_tables(latencies, seats) if predicted is None else _predicted_tables(predicted)
    if latencies.since_cause:
        rows = (
            _percentile_row(name, f"{clocks.emulated.count:,}", clocks)
            for name, clocks in sorted(latencies.since_cause.items())
        )
        tables.append(_latency_table("From each event's direct cause", "events", rows))
    return "\n".join(tables) or "<p>No event of this log has a latency.</p>"


def _tally_row(tally: Tally) -> str:
    times = duration(tally.first_ns, 7), duration(tally.last_ns, 7)
    return _row("td", (tally.title, f"{tally.count:,}", *times))


def folded_table(caption: str, tallies: Iterable[Tally]) -> str:
    """Return the table of what the folded ranks logged."""
    head = _row("th", ("event", "count", "first", "last"))
    return _table("folded", caption, head, map(_tally_row, tallies))
