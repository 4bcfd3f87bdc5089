"""How often `explain` is right about scripts: `verdicts.py [FAULTY RUNS] [CORRECT RUNS]`."""

import multiprocessing
import os
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    """A correct run has a harmless fault, so that its weights are checked too."""
    rng = random.Random(seed)
    program = rng.choice(PROGRAMS)
    ranks = 4 if "grid" in program else rng.choice([2, 3, 4])
    kind = list(VERDICTS)[seed % len(VERDICTS)] if is_faulty else "delay"
    point = rng.choice([("step", 2, 4), ("collective", 4, 9), ("op", 60, 120)])
    fields = {}
    if kind in ("link", "async-error"):
        point, fields = ("collective", 4, 9), {"seconds": 0.005} if kind == "link" else {}
    elif kind == "bitflip":
        point, fields = ("step", 2, 4), {"target": rng.choice(["optimizer", "grad"])}
    elif kind == "delay":
        fields = {"seconds": rng.randint(4000, 6000) if is_faulty else 0.05}
    fields[point[0]] = rng.randint(*point[1:])
    return program, ranks, npu.Fault(kind, rank=rng.randrange(ranks), **fields)


def be_the_run(words, output):
    from npu_async.cli.main import main

    for number in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    sys.argv[:] = ["npu-async", "run", *map(str, words)]
    main()


def miss(seed, is_faulty):
    """What explain said, if it is wrong. It sees no fault's event and no link to a cause."""
    program, ranks, fault = draw(seed, is_faulty)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        options = ["--skip-after", 0.3, "--timeout", 60, "--log", log, "--fault", fault]
        words = ["--nproc", ranks, *options, *program]
        run = CONTEXT.Process(target=be_the_run, args=(words, Path(folder, "output")))
        run.start()
        run.join()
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


CONTEXT = multiprocessing.get_context("forkserver")

if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    CONTEXT.set_forkserver_preload(PRELOADED)
    faulty, correct = map(int, sys.argv[1:] or (300, 100))
    with ThreadPoolExecutor(2) as pool:
        wrong = sum(each is not None for each in pool.map(miss, range(faulty), [True] * faulty))
        seeds = range(faulty, faulty + correct)
        flagged = sum(each is not None for each in pool.map(miss, seeds, [False] * correct))
    print(
        f"right in {faulty - wrong} of {faulty} faulty runs; flagged {flagged} of {correct} correct"
    )
