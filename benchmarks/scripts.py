"""Unmodified torch_npu programs under `npu-async run`, with the log on."""

import json
import sys
import time
from operator import itemgetter
from statistics import mean, median

from measure import BIN, PROGRAMS, Row, check, in_turn, output_of, seconds_of, torchrun


def _run(folder):
    """Return the words that start a job with its log in the folder."""
    return BIN / "npu-async", "run", "--log", folder / "run.jsonl"


def ops(folder):
    """A script's training step, and a small add."""
    results = json.loads(output_of(*_run(folder), PROGRAMS / "ops.py"))
    for name, target in (("training step", 1.25), ("16-element add", 4)):
        yield Row(f"Script: {name}", "CPU torch", "µs", *results[name], target)


def shapes(folder):
    """A training step at full size, by shapes."""
    both = json.loads(output_of(*_run(folder), "--shapes-only", PROGRAMS / "by_shapes.py"))
    yield Row("Script: training step by shapes", "FakeTensorMode", "ms", *both, target=1 / 3)


def _on_hccl(folder, ranks, program, *words):
    """Run a program on the emulator, and return what it prints. Its ranks start as forks."""
    options = "--nproc", ranks, "--devices", max(ranks, 8)
    command = "env", "PYTHONHASHSEED=0", *_run(folder), *options, PROGRAMS / program
    return json.loads(output_of(*command, "hccl", *words))


def _beside_gloo(turns, folder, ranks, program, *words):
    """Run a program by turns on the emulator, and on gloo in processes that have no emulator."""
    return in_turn(
        turns,
        lambda: _on_hccl(folder, ranks, program, *words),
        lambda: json.loads(output_of(*torchrun(ranks), PROGRAMS / program, "gloo", *words)),
    )


def _figures(both, times_of, average):
    """Return one figure for each run of either side."""
    return ([average(times_of(run)) for run in runs] for runs in both)


def hccl(folder):
    """All-reduces between 2 and 8 processes."""
    two = _beside_gloo(3, folder, 2, "all_reduce.py", "queued:300", "small:600", "large:30")
    eight = _beside_gloo(2, folder, 8, "all_reduce.py", "queued:60", "large:8")
    for work, both, name, averages, target in (
        ("16 MiB all-reduce read back, 2 processes", two, "large", (median, mean), 1 / 1.5),
        ("16 MiB all-reduce read back, 8 processes", eight, "large", (median, mean), 1 / 1.5),
        ("1 KiB all-reduce read back, 2 processes", two, "small", (median, mean), 1),
        ("1 KiB all-reduce queued, 2 processes", two, "queued", (mean,), 1),
        ("1 KiB all-reduce queued, 8 processes", eight, "queued", (mean,), 1 / 1.5),
    ):
        for average in averages:
            figures = _figures(both, itemgetter(name), average)
            yield Row(f"Script: {work}, {average.__name__}", "gloo", "µs", *figures, target)


def many(folder):
    """A small all-reduce on 64 processes."""

    def microseconds_a_rank(ranks, repeats):
        return mean(_on_hccl(folder, ranks, "all_reduce.py", f"queued:{repeats}")["queued"]) / ranks

    both = in_turn(2, lambda: microseconds_a_rank(64, 60), lambda: microseconds_a_rank(8, 480))
    yield Row("Script: 1 KiB all-reduce, 64 processes", "itself at 8", "µs a rank", *both, 1.5)


def steps(folder):
    """Whole steps of DDP and FSDP2."""
    both = _beside_gloo(3, folder, 4, "parallel_step.py")
    for kind in ("DDP", "FSDP2"):
        losses = [run[kind]["loss"] for runs in both for run in runs]
        check(max(losses) - min(losses) < 1e-3, f"the loss with {kind}")
        figures = _figures(both, lambda run, kind=kind: run[kind]["milliseconds"], median)
        yield Row(f"Script: {kind} step, 4 ranks", "CPU torch with gloo", "ms", *figures, 1)


def one_op(folder):
    """A whole run of a script with one op."""
    both = in_turn(
        5,
        lambda: seconds_of(output_of, *_run(folder), PROGRAMS / "one_op.py"),
        lambda: seconds_of(output_of, sys.executable, "-c", "import torch"),
    )
    yield Row("Script: a whole run of one op", "import torch", "s", *both, 1.3)


def start(folder):
    """From the command to the first collective."""

    def seconds(backend, *launcher):
        began = time.monotonic()
        ends = output_of(*launcher, PROGRAMS / "first_collective.py", backend).split()
        check(len(ends) == 8, "the ranks' output")
        return max(map(float, ends)) - began

    def with_hash_seed(seed):
        return lambda: seconds("hccl", "env", f"PYTHONHASHSEED={seed}", *_run(folder), "--nproc", 8)

    own, theirs, shared = in_turn(
        2, with_hash_seed(""), lambda: seconds("gloo", *torchrun(8)), with_hash_seed(0)
    )
    work = "Script: 8 ranks to a first collective"
    yield Row(f"{work}, one hash seed", "torchrun, gloo", "s", shared, theirs, 1 / 2)
    yield Row(f"{work}, each with its own", "torchrun, gloo", "s", own, theirs, 1 / 2)
