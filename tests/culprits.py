"""Seeded single-fault runs, and whether `explain` names the rank from a log without its faults.

`python tests/culprits.py 1000` prints the rate and the misses by kind.
"""

import collections
import json
import random
import sys
import tempfile
import warnings
from pathlib import Path
from typing import get_args

import npu_async as npu
from npu_async.cli.demo_job import GaveUpError, Training
from npu_async.faults.fault import SLOWDOWNS, Kind

# A flipped bit leaves no trace, and a slow rank or link is no failure.
KINDS = [kind for kind in get_args(Kind) if kind not in ("bitflip", *SLOWDOWNS)]
ROUNDS = 4


def stripped(path):
    """Write a copy of a log without its faults and its links to causes, and return its path."""
    kept = []
    for event in map(json.loads, path.read_text().splitlines()):
        if not event["event"].startswith("fault.") and event["event"] != "work.blocked":
            links = ("cause", "latency_ns", "wall_latency_ns")
            kept.append({key: value for key, value in event.items() if key not in links})
    bare = path.with_suffix(".stripped")
    bare.write_text("".join(f"{json.dumps(event)}\n" for event in kept))
    return bare


def explained(path):
    """Explain a log, and check that the verdict does not lean on the log's record of faults."""
    whole, blind = npu.explain(path), npu.explain(stripped(path))
    assert blind.verdict == whole.verdict
    assert blind.culprits == whole.culprits
    return whole


async def data_parallel(rank):
    tensor = rank.device.tensor([1.0, 2.0])
    for _ in range(ROUNDS):
        rank.stream.launch(tensor.mul_, 0.5)
        rank.world.all_reduce(tensor).wait()
    await rank.device.synchronize()


async def pipeline(rank):
    tensor, world = rank.device.tensor([1.0, 2.0]), rank.world
    for _ in range(ROUNDS):
        if rank.index:
            world.recv(tensor, rank.index - 1).wait()
        rank.stream.launch(tensor.mul_, 0.5)
        if rank.index < world.size - 1:
            world.send(tensor, rank.index + 1).wait()
    await world.barrier()


async def grid(rank):
    """Reduce in pairs and halves, so that most ranks wait for one that is only waiting too."""
    index, size = rank.index, rank.world.size
    row = rank.new_group([index & ~1, index | 1], name=f"row {index // 2}")
    column = rank.new_group(range(index % 2, size, 2), name=f"column {index % 2}")
    tensor = rank.device.tensor([1.0, 2.0])
    for _ in range(ROUNDS):
        rank.stream.launch(tensor.mul_, 0.5)
        row.all_reduce(tensor).wait()
        await column.all_reduce(tensor)
    await rank.world.barrier()


PROGRAMS = (data_parallel, pipeline, grid, Training)


async def run_one(seed, path):
    """Run the program and the fault that a seed picks, and return both."""
    rng = random.Random(seed)
    kind, program, ranks = KINDS[seed % len(KINDS)], rng.choice(PROGRAMS), rng.choice([4, 6, 8])
    trigger = "collective" if kind in ("link", "async-error") else rng.choice(["op", "collective"])
    fields = {"rank": rng.randrange(ranks), trigger: rng.randint(1, ROUNDS)}
    if kind == "delay":
        fields["seconds"] = rng.uniform(2000, 5000)
    if kind == "link" and program is Training:
        fields["seconds"] = 0.05
    fault = npu.Fault(kind, **fields)
    env = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": rng.choice([0, 1, 1, 3])}
    try:
        async with npu.Cluster(ranks, seed=seed, faults=[fault], log=path, env=env) as cluster:
            if program is Training:
                await Training(cluster, seed).run()
            else:
                await cluster.run(program, return_exceptions=True)
    except (GaveUpError, npu.RunError, npu.StuckError):
        pass
    return fault, program.__name__


def misses(seeds, folder):
    """Return, for each kind of fault, a line for each seed whose culprit `explain` missed."""
    found = {kind: [] for kind in KINDS}
    path = Path(folder, "run.jsonl")
    for seed in seeds:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of errors that a program never saw
            fault, program = npu.run(run_one, seed, path)
        named = npu.explain(stripped(path))
        if named.culprits != (fault.rank,):
            said = f"{named.verdict} {list(named.culprits)}"
            found[fault.kind].append(f"seed {seed}: {fault} in {program} gave {said}")
    return found


if __name__ == "__main__":
    count = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        by_kind = misses(range(count), scratch)
    runs = collections.Counter(KINDS[seed % len(KINDS)] for seed in range(count))
    for name, lines in by_kind.items():
        print(f"{name}: {len(lines)} missed of {runs[name]}", *lines, sep="\n  ")
    print(f"right in {count - sum(map(len, by_kind.values()))} of {count}")
