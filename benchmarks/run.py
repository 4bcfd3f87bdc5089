"""Measures each piece of work beside its peer, and prints one table."""

import argparse
import dataclasses
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

# Before torch is imported: one thread for every side, and no traffic off loopback.
os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", RES_OPTIONS="attempts:0")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import collectives
import scripts
import sweeps
import tools
from rich import box
from rich.console import Console
from rich.table import Table

BENCHMARKS = {
    function.__name__: function
    for function in (
        *(collectives.small, collectives.wide, collectives.large, collectives.calls),
        *(collectives.hang, scripts.ops, scripts.shapes, scripts.hccl, scripts.many),
        *(scripts.steps, scripts.start, scripts.one_op, tools.explain),
        *(sweeps.explore, sweeps.trainer, sweeps.deepspeed),
        collectives.long,  # last, since the disk stays busy with its logs
    )
}


def number(value):
    """Write a figure with three digits, or as a whole number from 100 on."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(values):
    """Write the median of the values, and their range if they differ."""
    if not values:
        return ""
    low, middle, high = map(number, (min(values), statistics.median(values), max(values)))
    return middle if low == high else f"{middle} ({low}-{high})"


def table_of(rows):
    table = Table(
        "Work", "Unit", "npu_async", "Peer", "Its figure", "Ratio", "Target", box=box.MARKDOWN
    )
    for row in rows:
        target = ""
        if row.theirs:
            target = f"{number(row.target)}: {'met' if row.holds else 'missed'}"
        figures = spread(row.ours), row.peer, spread(row.theirs), spread(row.ratios)
        table.add_row(row.work, row.unit, *figures, target)
    return table


def main():
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(f"  {name:9} {function.__doc__}" for name, function in BENCHMARKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="by default all of those below")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), metavar="FILE")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {min(unknown)}")
    rows = []
    for name in options.names or BENCHMARKS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            rows += BENCHMARKS[name](Path(folder))
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
    Console(width=240, highlight=False).print(table_of(rows))
    fields = [dataclasses.asdict(row) | {"ratios": row.ratios, "holds": row.holds} for row in rows]
    options.json.parent.mkdir(parents=True, exist_ok=True)
    options.json.write_text(json.dumps(fields, indent=1))


if __name__ == "__main__":
    main()
