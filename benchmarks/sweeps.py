"""`explore`, beside the same runs started one by one by the job's own launcher."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import BIN, PROGRAMS, Row, check, in_turn, output_of, seconds_of, torchrun

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "docs/examples"
WITH_DEEPSPEED = ROOT / ".clients/deepspeed/bin"
KILLS = 4


def explore(folder):
    """A sweep of train.py on 2 ranks, two runs at a time."""
    program = EXAMPLES / "train.py"

    def in_a_sweep():
        words = "explore", "--json", "--budget", 16, "--jobs", 2, "--nproc", 2, "--out", folder
        # With one hash seed its repeats are forks too. They are no part of the rate.
        command = list(map(str, ("env", "PYTHONHASHSEED=0", BIN / "npu-async", *words, program)))
        # With 2 ranks, two faults can leave no replica, and so the status may be 1.
        done = subprocess.run(command, capture_output=True, check=False)
        return 1 / json.loads(done.stdout)["runs_per_second"]

    def with_torchrun(_):
        run = BIN / "npu-async", "run", "--fault", "uce:rank=1,step=3,target=param", "--"
        output_of(*run, *torchrun(2), program)

    def started_afresh():
        with ThreadPoolExecutor(2) as pool:
            return seconds_of(lambda: list(pool.map(with_torchrun, range(2)))) / 2

    both = in_turn(1, in_a_sweep, started_afresh)
    yield Row("explore on train.py, --jobs 2", "each run with torchrun", "s a run", *both, 1 / 10)


def _sweep_of_kills(folder, name, programs, script, peer, launch):
    """Kill a rank in each run, and let the job resume. The peer repeats the first run."""
    options = "--nproc", 2, "--max-restarts", 1, "--kinds", "kill", "--budget", KILLS
    began = time.perf_counter()
    words = "explore", "--json", *options, "--out", folder, script, "{tmp}"
    found = json.loads(output_of(programs / "npu-async", *words))
    whole, seconds_a_run = time.perf_counter() - began, 1 / found["runs_per_second"]
    check(found["runs"] == KILLS, "the number of runs")
    [fault] = found["tried"][0]["faults"]
    theirs = seconds_of(output_of, programs / "npu-async", "run", "--fault", fault, "--", *launch)
    work = f"explore on a {name} job"
    yield Row(work, f"each run with {peer}", "s a run", [seconds_a_run], [theirs], 1 / 5)
    rest = whole - KILLS * seconds_a_run
    yield Row(f"{work}, before and after the runs", "", "s", [rest])


def trainer(folder):
    """A sweep of a job under Transformers' Trainer."""
    script = EXAMPLES / "trainer_gpt2.py"
    launch = *torchrun(2), script, "{tmp}"
    yield from _sweep_of_kills(folder, "Trainer", BIN, script, "torchrun", _twice(launch))


def deepspeed(folder):
    """A sweep of a job under DeepSpeed, which `make bench` installs."""
    script = PROGRAMS / "deepspeed_gpt2.py"
    launch = "deepspeed", "--num_gpus=2", "--master_port={port}", script, "{tmp}"
    yield from _sweep_of_kills(
        folder, "DeepSpeed", WITH_DEEPSPEED, script, "deepspeed", _twice(launch)
    )


def _twice(launch):
    """Return a command that starts the launcher again if it fails, as a scheduler would."""
    return "sh", "-c", '"$@" || "$@"', "sh", *launch
