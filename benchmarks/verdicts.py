"""How often the verdict on a script is right: who is to blame, and whether it has recovered."""

import argparse
import contextlib
import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from recovery_cases import BROKEN, CORRECT

import npu_async as npu
from npu_async.analysis.feeding import unlinked

HERE = Path(__file__).parent
RECOVERING = (str(HERE.parent / "docs/examples/train.py"),)
PROGRAMS = [
    RECOVERING,
    *((str(HERE / "programs/training.py"), shape) for shape in ("ddp", "fsdp", "pipeline", "grid")),
]
VERDICTS = {
    **dict.fromkeys(("uce", "ecc", "suspect-mem", "suspect-remote"), "device-fault"),
    **dict.fromkeys(("retry-failed", "aicore", "hang"), "device-fault"),
    **dict.fromkeys(("link", "async-error"), "link-fault"),
    "oom": "error",
    "bitflip": "corrupted",
    "delay": "late",
    "kill": "dead",
}
PRELOADED = ["torch._dynamo", "npu_async.cli.main", "npu_async.dropin.launcher.elastic"]


def draw(seed, is_faulty):
    """Return the program, the number of ranks and the fault that a seed picks.

    A correct run has a harmless fault, so that its weights are checked too.
    """
    rng = random.Random(seed)
    program = rng.choice(PROGRAMS)
    ranks = 4 if "grid" in program else rng.choice([2, 3, 4])
    kind = list(VERDICTS)[seed % len(VERDICTS)] if is_faulty else "delay"
    point = rng.choice([("step", 2, 4), ("collective", 4, 9), ("op", 60, 120)])
    fields = {}
    if kind in ("link", "async-error"):
        point = ("collective", 4, 9)
        fields = {"seconds": 0.005} if kind == "link" else {}
    elif kind == "bitflip":
        point, fields = ("step", 2, 4), {"target": rng.choice(["optimizer", "grad"])}
    elif kind == "delay":
        fields = {"seconds": rng.randint(4000, 6000) if is_faulty else 0.05}
    trigger, first, last = point
    fields[trigger] = rng.randint(first, last)
    return program, ranks, npu.Fault(kind, rank=rng.randrange(ranks), **fields)


def be_the_run(words, output):
    """Become `npu-async run` in a forked process, with all its output in one file."""
    from npu_async.cli.main import main

    for number in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv[:] = ["npu-async", "run", *map(str, words)]
    main()


def status_of_run(words, output):
    run = CONTEXT.Process(target=be_the_run, args=(words, output))
    run.start()
    run.join()
    return run.exitcode


def miss(seed, is_faulty):
    """Run one seed. If `explain` is wrong, print what it said and return the seed.

    It sees no fault's event and no link to a cause.
    """
    program, ranks, fault = draw(seed, is_faulty)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        options = ["--skip-after", 0.3, "--timeout", 60, "--log", log, "--fault", fault]
        words = ["--nproc", ranks, *options, *program]
        status_of_run(words, Path(folder, "output"))
        hidden = ("fault.", "work.blocked")
        found = npu.explain(
            unlinked(e) for e in npu.read_log(log) if not e.event.startswith(hidden)
        )
    right = (VERDICTS[fault.kind], (fault.rank,)) if is_faulty else ("ok", ())
    is_false_alarm = fault.kind != "bitflip" and any(
        e.verdict == "corrupted" for e in found.findings
    )
    if (found.verdict, found.culprits) == right and not is_false_alarm:
        return None
    name = " ".join(map(os.path.basename, program))
    print(f"seed {seed}: --nproc {ranks} --fault {fault} {name} gave\n{found}", flush=True)
    return seed


def is_misjudged(case, seed):
    """Return whether a recovery gets the wrong verdict with default options.

    A seed moves the damage, and where the stop lands.
    """
    with tempfile.TemporaryDirectory() as folder:
        output, log = Path(folder, "output"), Path(folder, "run.jsonl")
        words = ["--timeout", 300, "--seed", seed, "--log", log, *case.words(folder)]
        status = status_of_run(words, output)
        if status == case.status and (case.phrase or "") in str(npu.explain(log)):
            return False
        print(f"{case.name}, seed {seed}: status {status}\n{output.read_text()}", flush=True)
    return True


def differs_by_shapes(case):
    """Return whether a recovery with wide layers ends otherwise by shapes than with values."""
    statuses, outputs = [], []
    for mode in ((), ("--shapes-only",)):
        with tempfile.TemporaryDirectory() as folder:
            words, output = [*mode, *case.words(folder), "wide"], Path(folder, "output")
            log = Path(folder, "run.jsonl")
            statuses.append(status_of_run(["--timeout", 300, "--log", log, *words], output))
            outputs.append(output.read_text())
    with_values, by_shapes = statuses
    if with_values != by_shapes:
        text = f"{case.name}: status {with_values} with values and {by_shapes} by shapes"
        print(f"{text}\n{outputs[1]}", flush=True)
    return with_values != by_shapes


def spin():
    while True:
        pass


@contextlib.contextmanager
def every_core_busy():
    spinners = [CONTEXT.Process(target=spin, daemon=True) for _ in range(os.cpu_count())]
    for spinner in spinners:
        spinner.start()
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()


def judge_culprits(pool, faulty, correct):
    """Print how often `explain` names the right rank, and how often it flags a correct run."""
    wrong = sum(seed is not None for seed in pool.map(miss, range(faulty), [True] * faulty))
    seeds = range(faulty, faulty + correct)
    flagged = sum(seed is not None for seed in pool.map(miss, seeds, [False] * correct))
    print(
        f"right in {faulty - wrong} of {faulty} faulty runs; flagged {flagged} of {correct} correct"
    )


def judge_recoveries(pool, names, seeds, machine):
    """Print how many broken recoveries are caught, and how many correct ones are flagged.

    Whether a broken recovery shows may depend on where the damage lies, so it has one seed.
    """
    broken = [(case, 0) for case in BROKEN if not names or case.name in names]
    correct = [
        (case, seed) for case in CORRECT if not names or case.name in names for seed in seeds
    ]
    missed, flagged = (
        sum(pool.map(lambda run: is_misjudged(*run), runs)) for runs in (broken, correct)
    )
    print(
        f"{machine}: caught {len(broken) - missed} of {len(broken)} broken recoveries; "
        f"flagged {flagged} of {len(correct)} runs of correct ones"
    )


def judge_by_shapes(pool, names):
    """Print how many recoveries get the same verdict by shapes as with values."""
    for kind, cases in (("broken", BROKEN), ("correct", CORRECT)):
        chosen = [case for case in cases if not names or case.name in names]
        same = len(chosen) - sum(pool.map(differs_by_shapes, chosen))
        print(f"the same verdict by shapes for {same} of {len(chosen)} {kind} recoveries")


CONTEXT = multiprocessing.get_context("forkserver")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faulty", type=int, nargs="?", default=300, help="runs with a random fault")
    parser.add_argument(
        "correct", type=int, nargs="?", default=100, help="runs with a harmless one"
    )
    parser.add_argument("--seeds", type=int, default=1, help="for each correct recovery")
    parser.add_argument("--only", nargs="+", metavar="CLASS", help="these recoveries")
    parser.add_argument("--idle", action="store_true", help="leave out the pass with busy cores")
    parser.add_argument(
        "--by-shapes", action="store_true", help="only compare verdicts by shapes and with values"
    )
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    CONTEXT.set_forkserver_preload(PRELOADED)
    with ThreadPoolExecutor(2) as pool:
        if options.by_shapes:
            judge_by_shapes(pool, options.only)
            sys.exit()
        if options.faulty or options.correct:
            judge_culprits(pool, options.faulty, options.correct)
        judge_recoveries(pool, options.only, range(options.seeds), "idle")
        if not options.idle:
            with every_core_busy():
                judge_recoveries(pool, options.only, range(options.seeds), "every core busy")
