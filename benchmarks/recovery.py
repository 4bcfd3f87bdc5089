"""From a fault to each stage of the demo's recovery, by kind of fault and number of ranks."""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy
import torch
from measure import check
from rich.console import Console
from rich.table import Table

import npu_async as npu
from npu_async.analysis.latency import STAGES, recovery_latencies
from npu_async.cli.demo_job import STEPS, Training

KINDS = {
    "uce": {"target": "param"},
    "ecc": {"target": "param"},
    "link": {"seconds": 0.05},
    "hang": {},
    "kill": {},
}
CLOCKS = ("emulated", "measured")


async def train(ranks, faults, log):
    """Run the demo's training, and return all ranks' weights in one tensor."""
    async with npu.Cluster(ranks, faults=faults, log=log) as cluster:
        weights = await Training(cluster, seed=0).run()
    return torch.cat([tensor.flatten() for rank in weights for tensor in rank])


def measure(rank_counts, runs, log):
    """Return a row of latencies for each kind of fault, number of ranks and stage.

    The kinds take turns, each at a seeded rank and collective.
    """
    samples, rng = defaultdict(list), random.Random(0)
    for ranks in rank_counts:
        expected = npu.run(train, ranks, [], log)
        for _ in range(runs):
            for kind, options in KINDS.items():
                point = {"rank": rng.randrange(ranks), "collective": rng.randint(2, STEPS)}
                fault = npu.Fault(kind, **point, **options)
                check(npu.run(train, ranks, [fault], log).equal(expected), f"weights after {fault}")
                for row in recovery_latencies(npu.read_log(log)):
                    samples[kind, ranks, row.stage].append((row.emulated_ns, row.wall_ns))
    return [
        {"kind": kind, "ranks": ranks, "stage": stage, "runs": len(pairs), **percentiles(pairs)}
        for (kind, ranks, stage), pairs in samples.items()
    ]


def percentiles(pairs):
    """Return the p50 and p99 in milliseconds on each clock, from pairs of nanoseconds."""
    by_clock = numpy.percentile(numpy.array(pairs) / 1e6, [50, 99], axis=0).T
    return {f"{clock}_ms": list(values) for clock, values in zip(CLOCKS, by_clock, strict=True)}


def show(rows):
    for clock in CLOCKS:
        cells = defaultdict(dict)
        for row in rows:
            text = " / ".join(f"{value:,.1f}" for value in row[f"{clock}_ms"])
            cells[row["kind"], str(row["ranks"])][row["stage"]] = text
        table = Table("fault", "ranks", *STAGES, title=f"{clock} ms, p50 / p99", box=None)
        for key, by_stage in cells.items():
            table.add_row(*key, *(by_stage.get(stage, "") for stage in STAGES))
        Console(width=160).print(table)


def plot(rows, path):
    figure, grid = plt.subplots(
        2, len(KINDS), figsize=(13, 6), sharex=True, sharey="row", layout="constrained"
    )
    rank_counts = sorted({row["ranks"] for row in rows})
    for clock, line in zip(CLOCKS, grid, strict=True):
        line[0].set_ylabel(f"{clock} ms since the fault")
        for kind, axes in zip(KINDS, line, strict=True):
            axes.set_title(kind if clock == CLOCKS[0] else "")
            axes.set_yscale("symlog", linthresh=1)
            axes.grid(alpha=0.3)
            for ranks in rank_counts:
                own = [row for row in rows if (row["kind"], row["ranks"]) == (kind, ranks)]
                places = [list(STAGES).index(row["stage"]) for row in own]
                p50, p99 = zip(*(row[f"{clock}_ms"] for row in own), strict=True)
                axes.plot(places, p50, marker="o", markersize=4, label=f"{ranks} ranks")
                axes.fill_between(places, p50, p99, alpha=0.2)
            axes.set_xticks(range(len(STAGES)), STAGES, rotation=40, ha="right")
        line[0].set_ylim(bottom=0)
    grid[0][0].legend()
    figure.suptitle("Lines are p50 and bands reach p99. Neither clock measures Ascend hardware.")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--runs", type=int, default=20, help="of each kind and size")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the JSON and the plot")
    options = parser.parse_args()
    if min(options.ranks) < 2 or options.runs < 1:
        parser.error("it takes at least one run, and two ranks so that one can repair the other")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(options.ranks, options.runs, Path(folder, "run.jsonl"))
    show(rows)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "recovery.json").write_text(json.dumps(rows, indent=1))
    plot(rows, options.out / "recovery.png")


if __name__ == "__main__":
    main()
