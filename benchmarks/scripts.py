"""Unmodified torch_npu programs under `npu-async run`, with the log on."""

import json
import time

from measure import BIN, PROGRAMS, Row, check, in_turn, output_of


def _run(folder):
    return BIN / "npu-async", "run", "--log", folder / "run.jsonl"


def ops(folder):
    """A script's training step, and a small add."""
    results = json.loads(output_of(*_run(folder), PROGRAMS / "ops.py"))
    for name, target in (("training step", 1.25), ("16-element add", 4)):
        yield Row(f"Script: {name}", "CPU torch", "µs", *results[name], within=target)


def hccl(folder):
    """All-reduces between two processes."""
    results = json.loads(output_of(*_run(folder), "--nproc", 2, PROGRAMS / "all_reduce.py"))
    for size, target in (("1 KiB", 1), ("16 MiB", 1.15)):
        work = f"Script: {size} all-reduce, 2 processes"
        yield Row(work, "gloo", "µs", *results[size], within=target)


def start(folder):
    """From the command to the first collective."""

    def seconds(backend, *launcher):
        began = time.monotonic()
        ends = output_of(*launcher, PROGRAMS / "first_collective.py", backend).split()
        check(len(ends) == 8, "the ranks' output")
        return max(map(float, ends)) - began

    torchrun = (BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=8")
    both = in_turn(
        3, lambda: seconds("hccl", *_run(folder), "--nproc", 8), lambda: seconds("gloo", *torchrun)
    )
    yield Row("Script: 8 ranks to a first collective", "torchrun, gloo", "s", *both, faster=2)
