"""Where the async API's time goes, by package, for the rows that miss their targets."""

import cProfile
import pstats
import tempfile
from collections import Counter
from pathlib import Path

import collectives
import torch
from rich import box
from rich.console import Console
from rich.table import Table

import npu_async as npu

PACKAGE = Path(npu.__file__).parent
PROFILED = {  # each with the number of times that a rank does it
    "All-reduce, 8 ranks": (lambda folder: collectives.all_reduces(8, 2000, folder), 8 * 2000),
    "Hang, 4,096 ranks": (lambda folder: collectives.time_out(4096, folder), 4096),
}


def part_of(file, function):
    """Return the row of the table that a profiled function counts towards."""
    if PACKAGE in Path(file).parent.parents:
        return f"`{Path(file).relative_to(PACKAGE).parent}/`"
    return "torch" if "torch" in file + function else "asyncio, built-ins and the rest"


def profile(work, folder):
    """Return the seconds and the calls by part, and a line on the costliest function."""
    with cProfile.Profile() as profiler:
        work(folder)
    seconds, calls = Counter(), Counter()
    stats = pstats.Stats(profiler).stats
    for (file, _, function), (_, count, own_seconds, *_) in stats.items():
        seconds[part_of(file, function)] += own_seconds
        calls[part_of(file, function)] += count
    (file, _, function), (_, _, most, *_) = max(stats.items(), key=lambda item: item[1][2])
    return seconds, calls, f"{Path(file).name} {function}: {most / seconds.total():.0%}"


def main():
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        collectives.all_reduces(8, 1, Path(folder))
        for title, (work, times) in PROFILED.items():
            seconds, calls, costliest = profile(work, Path(folder))
            table = Table(title, "Time", "Calls a rank", box=box.MARKDOWN)
            for part, own in seconds.most_common():
                if (share := own / seconds.total()) >= 0.005:
                    table.add_row(part, f"{share:.0%}", f"{calls[part] / times:,.0f}")
            total = f"In all, {calls.total() / times:,.0f} calls. The costliest is {costliest}"
            Console(highlight=False).print(table, total)


if __name__ == "__main__":
    main()
