"""The commands that read logs and sweep faults."""

import json
import math
import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import BIN, Row, check, in_new_process, in_turn, output_of, seconds_of

import npu_async as npu

EVENTS = int(os.environ.get("EXPLAIN_EVENTS", 1_000_000))
RANKS, EVENTS_PER_ROUND = 8, 6
EXAMPLE = Path(__file__).parents[1] / "docs/examples/train.py"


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
    runs, parsing = in_turn(3, lambda: _explain(path), lambda: seconds_of(_parse, path))
    seconds, memory = map(list, zip(*runs, strict=True))
    work = f"explain, {EVENTS:,} events"
    yield Row(work, "json.loads of each line", "s", seconds, parsing, within=1)
    yield Row(work, "a limit", "peak MiB", memory, [500] * len(memory), within=1)


def explore(folder):
    """A sweep of train.py on 2 ranks, two runs at a time."""

    def in_a_sweep():
        words = "explore", "--json", "--budget", 16, "--jobs", 2, "--nproc", 2, "--out", folder
        command = list(map(str, (BIN / "npu-async", *words, EXAMPLE)))
        # With 2 ranks, two faults can leave no replica, and so the status may be 1.
        done = subprocess.run(command, capture_output=True, check=False)
        return 1 / json.loads(done.stdout)["runs_per_second"]

    def with_torchrun(_):
        run = BIN / "npu-async", "run", "--fault", "uce:rank=1,step=3,target=param", "--"
        torchrun = "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
        output_of(*run, *torchrun, EXAMPLE)

    def started_afresh():
        with ThreadPoolExecutor(2) as pool:
            return seconds_of(lambda: list(pool.map(with_torchrun, range(2)))) / 2

    both = in_turn(2, in_a_sweep, started_afresh)
    yield Row(
        "explore on train.py, --jobs 2", "each run with torchrun", "s a run", *both, faster=10
    )
