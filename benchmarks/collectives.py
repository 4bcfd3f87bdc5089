"""All-reduces and timeouts in the async API, with the log written to a file."""

import cProfile
import pstats
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import peers
from measure import Row, check, in_new_process, in_turn, peak_kib, seconds_of

import npu_async as npu

LARGE = 4 << 20  # elements
DEFAULT_TIMEOUT = 1836


class Measured(NamedTuple):
    seconds: float
    events: int
    grown_kib: int


async def _all_reduces(ranks, rounds, log, elements):
    tensors, before = {}, peak_kib()

    async def connect(rank):
        tensors[rank.index] = rank.device.tensor(peers.contribution(rank.index, elements))
        await rank.world.barrier()

    async def program(rank):
        index, world = rank.index, rank.world
        tensor, view = tensors[index], tensors[index].numpy()
        for _ in range(rounds):
            peers.mark(view, index)
            await world.all_reduce(tensor, "avg")
            peers.check_mark(view, ranks)

    async with npu.Cluster(ranks, log=log) as cluster:
        await cluster.run(connect)
        began = time.perf_counter()
        await cluster.run(program)
        seconds, grown = time.perf_counter() - began, peak_kib() - before
    peers.check_averages(list(tensors.values()), ranks)
    with log.open("rb") as lines:
        return Measured(seconds, sum(1 for _ in lines), grown)


def all_reduces(ranks, rounds, folder, elements=peers.ELEMENTS):
    """Run that many all-reduces on each rank, and return what they took."""
    return npu.run(_all_reduces, ranks, rounds, folder / "run.jsonl", elements)


def _microseconds_a_rank(seconds, ranks, rounds):
    return 1e6 * seconds / (ranks * rounds)


def _ours(ranks, rounds, folder):
    """Return a function that measures the emulator's all-reduce, in microseconds a rank."""
    return lambda: _microseconds_a_rank(all_reduces(ranks, rounds, folder).seconds, ranks, rounds)


def small(folder):
    """1 KiB all-reduces on 8 and 512 ranks."""
    work, unit = "1 KiB all-reduce, {} ranks", "µs a rank"
    for ranks, rounds, repeats, target in ((8, 500, 5, 1), (512, 20, 3, 1 / 2)):
        both = in_turn(
            repeats,
            _ours(ranks, rounds, folder),
            lambda size=(ranks, rounds): _microseconds_a_rank(peers.threaded(*size), *size),
        )
        yield Row(work.format(ranks), "threaded group", unit, *both, target)


def _after_a_warm_up(ranks, rounds, folder):
    """Measure after one small run, or torch's first use would count as time and memory."""
    all_reduces(8, 1, folder)
    return all_reduces(ranks, rounds, folder)


def wide(folder):
    """1 KiB all-reduces on 16,384 ranks."""
    sizes = ((16_384, 4), (512, 4))
    runs = in_turn(
        2, *(lambda size=size: in_new_process(_after_a_warm_up, *size, folder) for size in sizes)
    )
    costs = (
        [_microseconds_a_rank(run.seconds, *size) for run in of_size]
        for size, of_size in zip(sizes, runs, strict=True)
    )
    work = "1 KiB all-reduce, 16,384 ranks"
    yield Row(work, "itself at 512", "µs a rank", *costs, target=1.5)


def _peak_mib(calls, folder):
    all_reduces(8, calls // 8, folder)
    return peak_kib() / 1024


def long(folder):
    """Memory over 200 all-reduces on 4,096 ranks, and over a million calls."""
    other, third = (Path(tempfile.mkdtemp(dir=folder)) for _ in range(2))
    with ThreadPoolExecutor() as pool:  # side by side, since none of them is timed
        many_ranks = pool.submit(in_new_process, _after_a_warm_up, 4096, 200, other)
        few_calls = pool.submit(in_new_process, _peak_mib, 100_000, third)
        late = in_new_process(_peak_mib, 1_000_000, folder)
    grown, early = many_ranks.result().grown_kib / 4096, few_calls.result()
    yield Row("200 all-reduces, 4,096 ranks", "a limit", "KiB a rank", [grown], [64], target=1)
    work = "A million collective calls, 8 ranks"
    yield Row(work, "itself at 100,000", "peak MiB", [late], [early], target=1.05)


def large(folder):
    """16 MiB all-reduces."""

    def bare():
        tensors = [peers.contribution(rank, LARGE) for rank in range(8)]
        seconds = sum(seconds_of(peers.bare_average, tensors) for _ in range(10))
        peers.check_averages(tensors, 8)
        return 1e3 * seconds / 10

    both = in_turn(5, lambda: 1e3 * all_reduces(8, 10, folder, LARGE).seconds / 10, bare)
    yield Row("16 MiB all-reduce, 8 ranks", "bare adds and copies", "ms", *both, target=1.3)


def calls(folder):
    """The function calls of one rank's collective, as cProfile counts them."""

    def count(rounds):
        with cProfile.Profile() as profiler:
            all_reduces(8, rounds, folder)
        return pstats.Stats(profiler).total_calls

    all_reduces(8, 1, folder)
    calls_a_rank = (count(1100) - count(100)) / (8 * 1000)
    yield Row(
        "1 KiB all-reduce, 8 ranks", "a count", "calls a rank", [calls_a_rank], [180], target=1
    )


async def _hang(ranks, log):
    async def program(rank):
        for _ in range(1 if rank.index == 1 else 2):
            await rank.world.all_reduce(rank.device.zeros(peers.ELEMENTS))

    async with npu.Cluster(ranks, log=log) as cluster:
        results = await cluster.run(program, return_exceptions=True)
    timed_out = sum("EI0002" in str(result) for result in results)
    check(timed_out == ranks - 1 and cluster.now >= DEFAULT_TIMEOUT, "the hang's end")


def time_out(ranks, folder):
    """Return the seconds from making a cluster to closing it, if a rank skips a collective."""
    return seconds_of(npu.run, _hang, ranks, folder / "log")


def hang(folder):
    """A hang to its timeout."""
    for ranks, repeats, target in ((8, 9, 1 / 50_000), (4096, 2, 1 / 1000)):
        [ours] = in_turn(repeats, lambda n=ranks: time_out(n, folder))
        work, theirs = f"A hang to its timeout, {ranks:,} ranks", [DEFAULT_TIMEOUT] * repeats
        yield Row(work, "the time it emulates", "s", ours, theirs, target)
