"""Helpers for tests that start real processes with `npu-async run`."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import pytest
from nodes import Node

import npu_async as npu

PROGRAMS = Path(__file__).with_name("programs")
NPU_ASYNC = Path(sys.executable).with_name("npu-async")
QUICK_SKIP = ("--skip-after", "0.5")
_PATHS = (PROGRAMS.parent, PROGRAMS, PROGRAMS.parents[1] / "docs/examples")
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


def start(*words, node=_THIS_MACHINE, stderr=subprocess.PIPE, **env):
    """Start `npu-async run` on a node, and return its process without waiting."""
    return subprocess.Popen(
        [*node.enter, NPU_ASYNC, "run", *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        env=_environment(node, env),
    )


def _be_the_command(words, env, path):
    """Become `npu-async` in a forked process, with its output in two files beside `path`."""
    from npu_async.cli.main import main

    for number in (1, 2):
        os.dup2(os.open(f"{path}.{number}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = map(str, _PATHS)
    sys.argv[:] = map(str, (NPU_ASYNC, *words))
    main()


def run_forked(words, path, **variables):
    """Run `npu-async`, and return its status, stdout and stderr.

    It runs in a process that has imported torch already, which saves 4 s a job.
    """
    env = _environment(_THIS_MACHINE, variables)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", env["PYTHONPATH"])  # the server ignores this one's sys.path
        forkserver.ensure_running()
    process = context.Process(target=_be_the_command, args=(words, env, path))
    process.start()
    process.join()
    return process.exitcode, *(Path(f"{path}.{number}").read_text() for number in (1, 2))


def replayed(path):
    """Check that a log replays, and return its events."""
    difference = npu.replay(path).difference
    assert difference is None, difference
    return npu.read_log(path)


def finished_job(path, words, status, env):
    """Run a job to its end, check its exit status, and replay its log."""
    words = ("--timeout", 200, "--log", path, *words)
    if "node" in env:
        with start(*words, **env) as process:
            out, err = process.communicate()
        code = process.returncode
    else:
        code, out, err = run_forked(("run", *words), path, **env)
    assert code == status, f"{out}\n{err}"
    return FinishedJob(out, err, replayed(path), path)
