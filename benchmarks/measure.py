"""What all benchmarks share: a row of the table, and measuring two things in turn."""

import contextlib
import gc
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
PROGRAMS = Path(__file__).with_name("programs")


@dataclass
class Row:
    """One piece of work, measured on the emulator and on its peer. Lower values are better.

    A ratio is the emulator's figure over the peer's, and should be at most the `target`.
    """

    work: str
    peer: str
    unit: str
    ours: list[float]
    theirs: list[float] = field(default_factory=list)
    target: float | None = None

    @property
    def ratios(self):
        """The ratio of each measurement to the peer's that was taken beside it."""
        pairs = zip(self.ours, self.theirs, strict=bool(self.theirs))
        return [ours / theirs for ours, theirs in pairs]

    @property
    def holds(self):
        """Whether the median ratio meets the target, or None if there is no peer."""
        if not self.theirs:
            return None
        return statistics.median(self.ratios) <= self.target


def in_turn(repeats, *measurements):
    """Take the measurements by turns, so that noise hits all alike. Return each one's values."""
    results = [[] for _ in measurements]
    for _ in range(repeats):
        for values, measure in zip(results, measurements, strict=True):
            gc.collect()  # or one would pay for the other's garbage
            values.append(measure())
    return results


def check(holds, what):
    """Raise if a benchmark's result is wrong, since its time would then mean nothing."""
    if not holds:
        raise RuntimeError(f"a wrong result: {what}")


def torchrun(ranks):
    """Return the words that start a script's ranks on loopback."""
    return BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"


def forks():
    """Return a context whose processes start with torch already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.distributed", "npu_async.api.cluster"])
    return context


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, forks()) as pool:
        return pool.submit(function, *args).result()


def peak_kib():
    """Return this process's peak memory. Unlike `ru_maxrss`, the figure is not inherited."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0])


def summed_pss(root):
    """Return the bytes that a process and its descendants hold, with shared pages counted once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def cpu_seconds_of_children():
    """Return the CPU time of the children that have ended, with that of their own."""
    times = os.times()
    return times.children_user + times.children_system


def seconds_of(function, *args):
    began = time.perf_counter()
    function(*args)
    return time.perf_counter() - began


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    check(done.returncode == 0, f"{words} exited with {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout
