"""The commands that read logs."""

import json
import math
import os
import re
import subprocess
import time
from pathlib import Path

from measure import BIN, Row, check, in_new_process, in_turn, seconds_of

import npu_async as npu

EVENTS = int(os.environ.get("EXPLAIN_EVENTS", 1_000_000))
RANKS, EVENTS_PER_ROUND = 8, 6


async def _write_log(path, rounds):
    async def program(rank):
        tensor = rank.device.zeros(4)
        for _ in range(rounds):
            rank.stream.launch(tensor.neg_)
            await rank.world.all_reduce(tensor)

    async with npu.Cluster(RANKS, faults=[f"hang:rank=5,collective={rounds}"], log=path) as job:
        await job.run(program, return_exceptions=True)


def _parse(path):
    with path.open("rb") as lines:
        check(sum(bool(json.loads(line)) for line in lines) >= EVENTS, "the log's length")


def _explain(path):
    """Return the seconds and the peak MiB of `explain`.

    The peak is polled, since `ru_maxrss` would count the memory of this process too.
    """
    began, peak = time.perf_counter(), 0
    words = BIN / "npu-async", "explain", "--json", path
    with subprocess.Popen(words, stdout=subprocess.PIPE) as command:
        while command.poll() is None:
            status = Path(f"/proc/{command.pid}/status").read_text()
            if found := re.search(r"VmHWM:\s*(\d+)", status):  # an ended process has none
                peak = max(peak, int(found[1]))
            time.sleep(0.02)
        seconds = time.perf_counter() - began
        check(json.load(command.stdout)["culprits"] == [5], "explain's culprit")
    return seconds, peak / 1024


def explain(folder):
    """Reading a long log."""
    path = folder / "long.jsonl"
    in_new_process(npu.run, _write_log, path, math.ceil(EVENTS / (RANKS * EVENTS_PER_ROUND)))
    runs, parsing = in_turn(2, lambda: _explain(path), lambda: seconds_of(_parse, path))
    seconds, memory = map(list, zip(*runs, strict=True))
    work = f"explain, {EVENTS:,} events"
    yield Row(work, "json.loads of each line", "s", seconds, parsing, target=1)
    yield Row(work, "a limit", "peak MiB", memory, [500] * len(memory), target=1)
