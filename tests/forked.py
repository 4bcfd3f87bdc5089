"""Starts real processes as forks of one that has imported torch, which saves 5 s each.

A test of how Python or torch starts needs a new interpreter: see `support.python` and `jobs.start`.
"""

import atexit
import contextlib
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

NPU_ASYNC = Path(sys.executable).with_name("npu-async")
_SERVER = Path(__file__).with_name("fork_server.py")


@functools.cache
def _server():
    """Start the server, and return its process and the socket that takes its requests."""
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # as `--nproc` sets it before it imports torch
    env.pop("PYTHONPATH", None)
    # Python notes at its start what kind of file its output is, and a fork's is a pipe.
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        server = subprocess.Popen([sys.executable, _SERVER], stdin=theirs, env=env, **output)
    atexit.register(server.wait)
    atexit.register(server.stdout.close)
    atexit.register(ours.close)  # this runs first, and ends the server
    return server, ours


class Process:
    """Runs `python WORDS`, with the parts of `subprocess.Popen` that tests use."""

    def __init__(self, words, env, network=None):
        request = {
            "words": list(map(str, words)),
            "env": {name: str(value) for name, value in env.items()},
            "folder": os.getcwd(),
            "network": network,
        }
        server, requests = _server()
        ours, theirs = zip(*(os.pipe() for _ in range(3)), strict=True)
        socket.send_fds(requests, [json.dumps(request).encode()], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdout, self.stderr = map(os.fdopen, ours[:2])
        self._reports = os.fdopen(ours[2], "rb", buffering=0)
        pid = self._reports.readline()
        assert pid, f"the fork server has failed:\n{server.stdout.read().decode()}"
        self.pid = int(pid)
        self.returncode = None

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type is not None:
            self.kill()
        self.stdout.close()
        self.stderr.close()
        self.wait()

    def wait(self):
        if self.returncode is None:
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def communicate(self):
        """Return the rest of stdout and stderr, once every process has closed them."""
        with self.stdout, self.stderr, ThreadPoolExecutor(1) as reader:
            err = reader.submit(self.stderr.read)
            try:
                outputs = self.stdout.read(), err.result()
            except BaseException:  # such as the test's time limit
                self.kill()
                raise
        self.wait()
        return outputs

    def send_signal(self, number):
        # Once its status is reported, another process may have its id.
        if self.returncode is None and not select.select([self._reports], [], [], 0)[0]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def python(*words, **env):
    """Run a script, or `-m` and a module, to its end. Return what `subprocess.run` would."""
    process = Process(words, os.environ | env)
    out, err = process.communicate()
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def command(*words, **env):
    """Run `npu-async` to its end, and capture its output."""
    return python(NPU_ASYNC, *words, **env)
