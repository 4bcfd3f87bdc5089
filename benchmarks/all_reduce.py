"""A 1 KiB all-reduce with the log on, beside torch's threaded process group; and a long timeout.

Both sides are measured in turn within each repeat, after a warm-up collective, and every result
is checked. Times are real microseconds per rank and collective.
"""

import argparse
import contextlib
import gc
import statistics
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table
from torch.testing._internal.distributed import multi_threaded_pg

import npu_async as npu

ELEMENTS = 256
RANK_COLLECTIVES = 8192  # per measurement, where the rank count allows


def contribution(rank):
    tensor = torch.zeros(ELEMENTS)
    tensor[rank % ELEMENTS] = 1
    return tensor


def check(tensors, ranks):
    # A maximum keeps the values the same from round to round; a sum would overflow.
    expected = (torch.arange(ELEMENTS) < ranks).float()
    if len(tensors) != ranks or not all(torch.equal(tensor, expected) for tensor in tensors):
        raise SystemExit("an all-reduce gave a wrong result")


async def emulated(ranks, rounds, log):
    async def program(rank, rounds):
        tensor = rank.device.tensor(contribution(rank.index))
        for _ in range(rounds):
            await rank.world.all_reduce(tensor, "max")
        return tensor

    async with npu.Cluster(ranks, log=log) as cluster:
        await cluster.run(program, 1)
        start = time.perf_counter()
        tensors = await cluster.run(program, rounds)
        seconds = time.perf_counter() - start
    check(tensors, ranks)
    return seconds


@contextlib.contextmanager
def threaded_world():
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    multi_threaded_pg._install_threaded_pg()
    try:
        yield dist.HashStore()
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        multi_threaded_pg.ProcessLocalGroup.reset()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def threaded(ranks, rounds):
    tensors, marks = [], []
    line = threading.Barrier(ranks, lambda: marks.append(time.perf_counter()), timeout=600)

    def program(rank, store):
        dist.init_process_group("threaded", rank=rank, world_size=ranks, store=store)
        dist.all_reduce(contribution(rank))
        tensor = contribution(rank)
        line.wait()
        for _ in range(rounds):
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        line.wait()
        tensors.append(tensor)
        dist.destroy_process_group()

    with threaded_world() as store:
        threads = [threading.Thread(target=program, args=(rank, store)) for rank in range(ranks)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    check(tensors, ranks)
    return marks[1] - marks[0]


async def hang(log):
    """From creating the cluster to closing it, with one rank skipping a collective."""

    async def program(rank):
        for _ in range(1 if rank.index == 1 else 2):
            await rank.world.all_reduce(rank.device.zeros(ELEMENTS))

    start = time.perf_counter()
    async with npu.Cluster(8, log=log) as cluster:
        results = await cluster.run(program, return_exceptions=True)
    seconds = time.perf_counter() - start
    if sum("EI0002" in str(result) for result in results) != 7 or cluster.now < 1836:
        raise SystemExit("the hang did not end in the default timeout")
    return seconds


def spread(values):
    return f"{statistics.median(values):,.1f} ({min(values):,.1f} to {max(values):,.1f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 4096])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--max-threads", type=int, default=512, help="skip the peer above this")
    options = parser.parse_args()
    table = Table("ranks", "npu_async, us", "threaded group, us", "threaded / npu_async", box=None)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "run.jsonl")
        for ranks in options.ranks:
            rounds = max(8, RANK_COLLECTIVES // ranks)
            scale = 1e6 / (ranks * rounds)
            ours, theirs = [], []
            for _ in range(options.repeats):
                ours.append(npu.run(emulated, ranks, rounds, log) * scale)
                gc.collect()  # or the next measurement pays for this cluster's garbage
                if ranks <= options.max_threads:
                    theirs.append(threaded(ranks, rounds) * scale)
            ratio = theirs and f"{statistics.median(theirs) / statistics.median(ours):.2f}"
            table.add_row(str(ranks), spread(ours), spread(theirs) if theirs else "-", ratio or "-")
        hangs = [npu.run(hang, log) * 1e3 for _ in range(options.repeats)]
    Console(width=100).print(table)
    print(f"A default timeout (1,836 s) on 8 ranks: {spread(hangs)} ms")


if __name__ == "__main__":
    main()
