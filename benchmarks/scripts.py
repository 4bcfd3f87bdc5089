"""Unmodified torch_npu programs under `npu-async run`, with the log on."""

import json
import time

from measure import BIN, PROGRAMS, Row, check, in_turn, output_of


def _run(folder):
    """Return the words that start a job with its log in the folder."""
    return BIN / "npu-async", "run", "--log", folder / "run.jsonl"


def ops(folder):
    """A script's training step, and a small add."""
    results = json.loads(output_of(*_run(folder), PROGRAMS / "ops.py"))
    for name, target in (("training step", 1.25), ("16-element add", 4)):
        yield Row(f"Script: {name}", "CPU torch", "µs", *results[name], within=target)


def shapes(folder):
    """A training step at full size, by shapes."""
    both = json.loads(output_of(*_run(folder), "--shapes-only", PROGRAMS / "by_shapes.py"))
    yield Row("Script: training step by shapes", "FakeTensorMode", "ms", *both, faster=3)


def _all_reduces(folder, ranks, *words):
    options = "--nproc", ranks, "--devices", max(ranks, 8)
    return json.loads(output_of(*_run(folder), *options, PROGRAMS / "all_reduce.py", *words))


def hccl(folder):
    """All-reduces between 2 and 8 processes."""
    two = _all_reduces(folder, 2, "small:200", "read back:200", "large:5")
    eight = _all_reduces(folder, 8, "small:40", "large:2")
    for size, ranks, both, faster in (
        ("16 MiB all-reduce", 2, two["large"], 1.5),
        ("16 MiB all-reduce", 8, eight["large"], 1.5),
        ("1 KiB all-reduce", 2, two["small"], 1),
        ("1 KiB all-reduce", 8, eight["small"], 1.5),
        ("1 KiB all-reduce read back", 2, two["read back"], 1),
    ):
        yield Row(f"Script: {size}, {ranks} processes", "gloo", "µs", *both, faster=faster)


def many(folder):
    """A small all-reduce on 64 processes."""
    costs = (
        [
            microseconds / ranks
            for microseconds in _all_reduces(folder, ranks, f"small:{repeats}", "alone")["small"][0]
        ]
        for ranks, repeats in ((64, 20), (8, 160))
    )
    yield Row(
        "Script: 1 KiB all-reduce, 64 processes", "itself at 8", "µs a rank", *costs, within=1.5
    )


def steps(folder):
    """Whole steps of DDP and FSDP2."""
    results = json.loads(output_of(*_run(folder), "--nproc", 4, PROGRAMS / "parallel_step.py"))
    for kind, both in results.items():
        yield Row(f"Script: {kind} step, 4 ranks", "CPU torch with gloo", "ms", *both, faster=1)


def start(folder):
    """From the command to the first collective."""

    def seconds(backend, *launcher):
        began = time.monotonic()
        ends = output_of(*launcher, PROGRAMS / "first_collective.py", backend).split()
        check(len(ends) == 8, "the ranks' output")
        return max(map(float, ends)) - began

    torchrun = (BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=8")
    for name, seed, faster in (("", "", 1), (", one hash seed", "0", 2)):
        ours = "env", f"PYTHONHASHSEED={seed}", *_run(folder), "--nproc", 8
        both = in_turn(
            2, lambda ours=ours: seconds("hccl", *ours), lambda: seconds("gloo", *torchrun)
        )
        name = f"Script: 8 ranks to a first collective{name}"
        yield Row(name, "torchrun, gloo", "s", *both, faster=faster)
