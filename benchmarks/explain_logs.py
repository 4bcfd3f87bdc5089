"""How long `npu-async explain` takes on a long log, beside parsing each line with `json`.

python benchmarks/explain_logs.py [EVENTS]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, EVENTS_PER_ROUND = 8, 6


def write_log(path: str, rounds: int) -> None:
    import npu_async as npu

    async def program(rank: npu.Rank) -> None:
        tensor = rank.device.zeros(4)
        for _ in range(rounds):
            rank.stream.launch(tensor.neg_)
            await rank.world.all_reduce(tensor)

    async def main() -> None:
        async with npu.Cluster(RANKS, faults=[f"hang:rank=5,collective={rounds}"], log=path) as job:
            await job.run(program, return_exceptions=True)

    npu.run(main)


def main(events: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.jsonl")
        # In a child, as this process's peak memory would count towards the command's.
        if not (child := os.fork()):
            write_log(str(path), -(-events // (RANKS * EVENTS_PER_ROUND)))
            os._exit(0)
        os.waitpid(child, 0)
        began = time.perf_counter()
        with path.open("rb") as lines:
            count = sum(bool(json.loads(line)) for line in lines)
        parsing, began = time.perf_counter() - began, time.perf_counter()
        words = [Path(sys.executable).with_name("npu-async"), "explain", "--json", path]
        command = subprocess.Popen(words, stdout=subprocess.PIPE)
        answer, usage = json.load(command.stdout), os.wait4(command.pid, 0)[2]
        seconds = time.perf_counter() - began
    assert answer["culprits"] == [5]
    print(
        f"{count:,} events: {seconds:.1f} s and {usage.ru_maxrss / 1024:.0f} MiB; "
        f"json.loads alone takes {parsing:.1f} s"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
