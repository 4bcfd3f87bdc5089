"""What the commands print, and how they take Ctrl-C and a damaged cache."""

import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import pytest
from jobs import NPU_ASYNC
from support import ROOT, python

from npu_async.dropin.native.build import build
from npu_async.errors import say

pytestmark = pytest.mark.slow
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture
def odd_log(tmp_path):
    """Give a log whose error has a terminal escape and letters outside ASCII."""
    text = (ROOT / "tests/released/uce_recovery.jsonl").read_text()
    odd = text.replace("UCE ERROR", "UCE ERROR \\u001b[2J\\u5c42")
    assert odd != text
    (path := tmp_path / "log").write_text(odd)
    return path


@pytest.mark.parametrize("name", ["explain", "replay"])
def test_odd_text_prints_as_text_under_an_ascii_locale(odd_log, name):
    done = python(NPU_ASYNC, name, odd_log, **ASCII)
    assert done.stderr == ""
    assert "\\u5c42" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("name", ["report", "trace"])
def test_a_view_is_written_under_an_ascii_locale(odd_log, tmp_path, name):
    done = python(NPU_ASYNC, name, odd_log, "-o", tmp_path / "\x1b[2J层", **ASCII)
    assert done.returncode == 0, done.stderr
    assert "\x1b" not in done.stdout


def test_a_message_cannot_drive_the_terminal(capsys):
    say("in \x1b]0;title\x07.weight")
    assert capsys.readouterr().err == "npu-async: in ?]0;title?.weight\n"


def compiler_that_runs(script):
    """Return a value for CXX that runs this shell script in place of a compiler."""
    return shlex.join(["sh", "-c", script, "c++"])


@pytest.mark.parametrize("library", ["msgspec", "libtorch_python"])
def test_ctrl_c_during_an_import_gives_no_traceback(library):
    words = [NPU_ASYNC, "run", "--", "sleep", "30"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        while library not in Path(f"/proc/{process.pid}/maps").read_text():
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""
    assert process.returncode == -signal.SIGINT


def test_ctrl_c_during_the_build_gives_no_traceback(tmp_path):
    env = os.environ | {"NPU_ASYNC_CACHE": str(tmp_path), "CXX": compiler_that_runs("exec sleep 9")}
    words = [NPU_ASYNC, "build"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=env) as process:
        assert "building" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == ""
    assert process.returncode == 128 + signal.SIGINT


@pytest.mark.parametrize("damage", ["cut short", "changed"])
def test_a_damaged_backend_is_rebuilt(tmp_path, monkeypatch, capsys, damage):
    good = build()
    monkeypatch.setenv("NPU_ASYNC_CACHE", str(tmp_path))
    # A copy is quicker than a build. Two compilers run at once, and `cp` could lose the race.
    monkeypatch.setenv("CXX", compiler_that_runs(f"cat {shlex.quote(str(good))} > {good.name}"))
    cached, data = build(), good.read_bytes()
    cached.write_bytes(data[:5000] if damage == "cut short" else data[::-1])
    assert build().read_bytes() == data
    assert "is damaged" in capsys.readouterr().err
    build()
    assert capsys.readouterr().err == ""
