"""Whether a scenario that `explore` saved ends the same way each time: `repeats.py [RERUNS]`."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from example_edits import edited
from measure import BIN
from verdicts import CONTEXT, HERE, PRELOADED, RECOVERING, be_the_run

import npu_async as npu

RANKS = ("--nproc", "3")


def programs(folder):
    """Yield the words of programs with a bug or no recovery, so that `explore` saves something."""
    example = Path(RECOVERING[0])
    yield [str(edited(example, folder / "no_rewind.py", {"trainer.rewind()": "pass"}))]
    yield [str(edited(example, folder / "runs_ahead.py", without_lines="torch.npu.synchronize()"))]
    yield [str(HERE / "programs/training.py"), "ddp"]


def outcome(words, folder):
    """Run a job. Return its status, its lines on steps and weights, and each rank's steps."""
    output, log = folder / "output", folder / "log"
    output.unlink(missing_ok=True)
    run = CONTEXT.Process(target=be_the_run, args=(["--log", log, *words], output))
    run.start()
    run.join()
    printed = re.findall(r"rank \d, step \d+: [A-Z ]+|weights by rank.*", output.read_text())
    steps = Counter(event.rank for event in npu.read_log(log).find("kernel.step"))
    return run.exitcode, *sorted(printed), *sorted(steps.items())


def main(reruns, folder):
    for program in programs(folder):
        explore = BIN / "npu-async", "explore", "--json", "--out", folder, "--budget", "6", *RANKS
        found = subprocess.run(
            [*explore, "--jobs", "2", *program], stdout=subprocess.PIPE, check=False
        )
        failure = json.loads(found.stdout)["failures"][0]
        words = [*RANKS, "--scenario", failure["scenario"], *program]
        outcomes = Counter(outcome(words, folder) for _ in range(reruns))
        hogs = [
            subprocess.Popen([sys.executable, "-c", "while 1: 0"]) for _ in range(os.cpu_count())
        ]
        try:
            outcomes.update(outcome(words, folder) for _ in range(reruns))
        finally:
            for hog in hogs:
                hog.kill()
        print(
            os.path.basename(program[0]), *failure["faults"], f"(half of {2 * reruns} under load)"
        )
        print(
            *(f"  {count} times: {ending}" for ending, count in outcomes.items()),
            sep="\n",
            flush=True,
        )


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    CONTEXT.set_forkserver_preload(PRELOADED)
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 20, Path(scratch))
