"""The job's socket: who can open it, and what a stray connection can do."""

import contextlib
import os
import random
import socket
import stat

import pytest
from jobs import replayed, start_forked

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import GREETING, Address, ask_job, framed

pytestmark = pytest.mark.slow
WAITS_FOR_A_FILE = """
import os, sys, time, torch
print(torch.ones(1).npu().item(), os.environ["NPU_ASYNC_JOB"], flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.02)
print(torch.ones(2).npu().sum().item())
"""
NONSENSE = [
    b"",
    b"GET / HTTP/1.1\r\n\r\n",
    random.Random(0).randbytes(5000),
    GREETING + b"\xff" * 5,
    GREETING + framed({"not": "a message"}),
    GREETING + framed(["Hello", "a rank"]),
    GREETING + framed(wire.Report(10**15, [], [wire.Usage([])])),
    GREETING + framed(wire.EndJob("a stranger says so")),
    GREETING + framed(wire.Note(-5, "no such rank")),
    GREETING + framed(wire.Get("ab")).replace(b"ab", b"\xff\xfe"),
    GREETING + (100_000 << 8).to_bytes(5, "big") + b"\x91" * 100_000,
]


@pytest.fixture
def running(tmp_path):
    """Give a context that runs a job and yields its address.

    The job must then end well, with nothing but its own events in the log.
    """

    @contextlib.contextmanager
    def run(*options):
        program = "python", "-c", WAITS_FOR_A_FILE, tmp_path / "go"
        with start_forked(*options, "--log", tmp_path / "log", "--", *program) as job:
            try:
                yield job.stdout.readline().split()[1]
            finally:
                (tmp_path / "go").touch()
            out, err = job.communicate()
        assert job.returncode == 0, err
        assert out == "2.0\n", err
        log = replayed(tmp_path / "log")
        assert len(log.find("process.start")) == 1
        assert log[-1].t_ns < 10**12
        assert not log.find("notice", "rank.died", "run.abort")

    return run


def test_on_one_machine_only_the_user_can_reach_the_job(running):
    with running() as path:
        assert stat.S_ISSOCK(os.stat(path).st_mode)
        assert stat.S_IMODE(os.stat(os.path.dirname(path)).st_mode) == 0o700
        large = os.urandom(9 << 20)
        ask_job(wire.Put("key", large), None, Address(path))
        assert ask_job(wire.Get("key"), bytes, Address(path)) == large


def test_stray_and_malformed_connections_change_nothing(running):
    with contextlib.ExitStack() as left_open, running("--listen", "127.0.0.1:0") as text:
        for data in NONSENSE * 2 + [b""] * 600:
            stray = left_open.enter_context(socket.create_connection(Address.parse(text)))
            with contextlib.suppress(ConnectionError):
                stray.sendall(data)
        assert ask_job(wire.Claim(99), bool, Address.parse(text))
