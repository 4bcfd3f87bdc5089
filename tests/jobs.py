"""Helpers for tests that start real processes with `npu-async run`."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import forked
from forked import NPU_ASYNC
from nodes import Node

import npu_async as npu

PROGRAMS = Path(__file__).with_name("programs")
QUICK_SKIP = ("--skip-after", "0.5")
QUICK_START = PROGRAMS.with_name("quick_start")
_PATHS = (QUICK_START, PROGRAMS.parent, PROGRAMS, PROGRAMS.parents[1] / "docs/examples")
_THIS_MACHINE = Node()


@dataclass
class FinishedJob:
    out: str
    err: str
    log: npu.EventLog
    path: Path


def case(module, name, *args):
    """Return the words that run the function `name` of a file in programs/."""
    return PROGRAMS / f"{module}.py", name, *args


def faults(*specs):
    """Return a `--fault` option for each spec."""
    return [word for spec in specs for word in ("--fault", spec)]


def _environment(node, env):
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), node.interface)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, _PATHS)), **interfaces, **env}


def start(*words, node=_THIS_MACHINE, stderr=subprocess.PIPE, tool=(NPU_ASYNC,), **env):
    """Start `npu-async run` on a node, in a new interpreter, and return its process."""
    return subprocess.Popen(
        [*node.enter, *tool, "run", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        env=_environment(node, env),
    )


def start_forked(*words, node=_THIS_MACHINE, **env):
    """Do as `start` does, but in a process that has imported torch already."""
    if node.is_apart:  # a fork cannot be given process ids of its own
        return start(*words, node=node, **env)
    return forked.Process((NPU_ASYNC, "run", *words), _environment(node, env), node.network)


def run_forked(words, path=None, **variables):
    """Run `npu-async` in such a process, and return its status, stdout and stderr."""
    done = forked.command(*words, **_environment(_THIS_MACHINE, variables))
    return done.returncode, done.stdout, done.stderr


def replayed(path):
    """Check that a log replays, and return its events."""
    difference = npu.replay(path).difference
    assert difference is None, difference
    return npu.read_log(path)


def finished_job(path, words, status, env):
    """Run a job to its end, check its exit status, and replay its log."""
    with start_forked("--timeout", 200, "--log", path, *words, **env) as process:
        out, err = process.communicate()
    assert process.returncode == status, f"{out}\n{err}"
    return FinishedJob(out, err, replayed(path), path)
