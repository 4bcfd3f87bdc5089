"""Helpers for tests that start real processes with `npu-async run`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import npu_async as npu

PROGRAMS = Path(__file__).with_name("programs")
NPU_ASYNC = Path(sys.executable).with_name("npu-async")
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
QUICK_SKIP = ("--skip-after", "0.5")


@dataclass
class FinishedJob:
    out: str
    err: str
    log: npu.EventLog
    path: Path


def case(module, name, *args):
    """A function of one of the programs."""
    return PROGRAMS / f"{module}.py", name, *args


def faults(*specs):
    return [word for spec in specs for word in ("--fault", spec)]


def start(*words, **env):
    paths = os.pathsep.join(map(str, (PROGRAMS.parent, PROGRAMS)))
    return subprocess.Popen(
        [NPU_ASYNC, "run", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": paths, **ON_LOOPBACK, **env},
    )


def finished_job(path, words, status, env):
    with start("--timeout", 200, "--log", path, *words, **env) as process:
        out, err = process.communicate()
    assert process.returncode == status, f"{out}\n{err}"
    assert npu.replay(path).difference is None
    return FinishedJob(out, err, npu.read_log(path), path)
