"""Tables for the terminal."""

import itertools
from collections.abc import Iterator, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from npu_async.analysis.explain.result import first_words
from npu_async.analysis.latency import Latency
from npu_async.errors import printable
from npu_async.events.base import Event
from npu_async.events.log import EventLog
from npu_async.events.ranks import rank_spans
from npu_async.settings.limits import MILLISECOND

# What is worth a row, and what to say of it.
_TIMELINE = {
    "fault.injected": "{spec}",
    "device.error": "{text}",
    "host.raised": "{error}",
    "work.blocked": "a collective waits for rank {on_rank}",
    "comm.async_error": "code {code}, seen by {seen_by}",
    "watchdog.timeout": "",
    "rank.died": "{reason}",
    "rank.respawn": "attempt {attempt}",
    "device.stopped": "result {result}",
    "watchdog.status": "{status}",
    "uce.checked": "result {result}",
    "comm.resumed": "{comm}",
    "workmeta.cleared": "{works} works, {pending_count} of them pending",
    "device.restarted": "",
    "rank.recovered": "first good collective",
}


def _detail(event: Event) -> str:
    """Return what the timeline says of an event beside its name."""
    fields = event.to_dict()
    text = _TIMELINE[event.event].format(**fields, pending_count=len(fields.get("pending", ())))
    return printable(first_words(text))


def _table(title: str, *columns: str) -> Table:
    """Return an empty table, in which columns of times are set to the right."""
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right" if column.endswith("ms") else "left")
    return table


def timeline(log: EventLog) -> Table:
    """Return a table of a run's faults and recovery steps, with a row for ranks that are alike."""
    rows: dict[tuple[int, str, str], list[int]] = {}
    for event in log.find(*_TIMELINE):
        rows.setdefault((event.t_ns, event.event, _detail(event)), []).append(event.rank)
    table = _table("Timeline", "emulated ms", "ranks", "event", "")
    for (t_ns, name, detail), ranks in rows.items():
        table.add_row(f"{t_ns / MILLISECOND:.3f}", rank_spans(ranks), name, Text(detail))
    return table


def latency_tables(rows: Sequence[Latency]) -> Iterator[Table]:
    """Yield a table of stages for each round of each fault."""
    for (fault, number), stages in itertools.groupby(rows, lambda row: (row.fault, row.round)):
        start = fault if number == 1 else f"the error of round {number} of {fault}"
        table = _table(f"Latency from {start}", "to", "ranks", "emulated ms", "measured ms")
        for row in stages:
            times = (f"{ns / MILLISECOND:.3f}" for ns in (row.emulated_ns, row.wall_ns))
            table.add_row(row.stage, str(row.ranks), *times)
        yield table
