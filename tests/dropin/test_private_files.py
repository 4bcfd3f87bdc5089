"""A run by shapes sees its own changes to files, and the disk gets none of them."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from file_changes import HUGE, contents, lay_out
from jobs import NPU_ASYNC, PROGRAMS, run_forked, start_forked

from npu_async.dropin.clock.threads import is_asleep

pytestmark = pytest.mark.slow
CHANGES = (sys.executable, "-B", PROGRAMS / "file_changes.py")


def by_shapes(*command, **env):
    """Run a command by shapes, and return its status, stdout and stderr."""
    return run_forked(("run", "--shapes-only", "--timeout", 100, "--", *command), **env)


@pytest.fixture
def shell(tmp_path):
    """Give a function that does the same with a shell's script, in the test's folder."""
    return lambda script, **env: by_shapes("sh", "-ec", f"cd '{tmp_path}'; {script}", **env)


def test_the_job_sees_what_it_would_on_the_disk_and_the_disk_stays_as_it_was(tmp_path):
    real, here = tmp_path / "real", tmp_path / "here"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as in_memory:
        tops = (here, Path(in_memory))
        for top in (real, *tops):
            lay_out(top)
        before = [contents(top, with_times=True) for top in tops]
        expected = subprocess.check_output((*CHANGES, real), text=True)
        status, out, err = by_shapes(*CHANGES, *tops)
        assert [contents(top, with_times=True) for top in tops] == before
    assert status == 0, err
    assert "\nrun/tracker\n0\n" in expected, "the shell's commands have failed"
    assert out == 2 * expected
    [line] = [line for line in err.splitlines() if "discarded" in line]
    assert str(here) in line
    assert in_memory in line


def test_the_closing_line_counts_the_files_written_and_the_real_ones_changed(shell, tmp_path):
    lay_out(tmp_path)
    _, _, err = shell("cd run; rm log; echo 3 > tracker; mkdir a; touch a/b a/c")
    counts = "the 3 files that the job wrote and its changes to 2 files of yours"
    assert f"discarded {counts}, in {tmp_path}/run\n" in err


def test_an_inherited_output_can_be_opened_by_name(shell):
    _, out, _ = shell("echo by name >> /dev/stdout")
    assert out == "by name\n"


def test_a_huge_file_is_moved_with_no_copy_and_zeros_take_no_space(shell, tmp_path):
    (tmp_path / "old").mkdir()
    with (tmp_path / "old/weights").open("wb") as file:
        file.write(os.urandom(4 << 20))
        file.truncate(HUGE)
    script = """
        mv old new; ln new/weights best; mv best new/best; stat -c %s new/best
        dd if=/dev/zero of=zeros bs=8M count=16; fallocate -l 1T more; stat -c %s zeros more
        echo text >> new/weights
    """
    status, out, err = shell(script, NPU_ASYNC_SCRATCH_GIB="0.002")
    assert status != 0
    assert out.split() == [str(HUGE), str(128 << 20), str(HUGE)]
    assert f"{tmp_path}/old/weights was too large to write to" in err
    assert list(contents(tmp_path)) == ["old", "old/weights"]


@pytest.mark.parametrize("script", ["yes > big", "exec > big; rm big; yes"])
def test_a_job_that_writes_past_the_limit_is_ended(shell, tmp_path, script):
    status, _, err = shell(f"ulimit -f 2000000; {script}", NPU_ASYNC_SCRATCH_GIB="0.01")
    assert status == 2
    assert "it has written too much" in err
    assert "NPU_ASYNC_SCRATCH_GIB" in err
    assert contents(tmp_path) == {}


def test_a_limit_that_is_no_number_is_refused(shell):
    status, _, err = shell("true", NPU_ASYNC_SCRATCH_GIB="lots")
    assert status == 2
    assert "NPU_ASYNC_SCRATCH_GIB must be a number above 0, not 'lots'" in err


def test_a_further_node_has_a_private_view_too(tmp_path):
    (tmp_path / "tracker").write_text("2")
    secret = {"NPU_ASYNC_SECRET": secrets.token_hex(16)}
    with start_forked(
        "--shapes-only", "--listen", "127.0.0.1:0", "--", "sleep", 100, **secret
    ) as host:
        address = host.stderr.readline().split()[-1]
        script = f"cd {tmp_path}; echo 3 > tracker; cat tracker"
        status, out, _ = run_forked(("run", "--join", address, "--", "sh", "-c", script), **secret)
        host.terminate()
        host.communicate()
    assert (status, out) == (0, "3\n")
    assert (tmp_path / "tracker").read_text() == "2"


def test_a_stopped_process_stays_stopped_and_is_not_taken_for_running(tmp_path):
    script = f"echo $$; kill -STOP $$; touch {tmp_path}/late; echo woken"
    with start_forked("--shapes-only", "--", "sh", "-c", script) as process:
        pid = int(process.stdout.readline())
        deadline = time.monotonic() + 30
        while not is_asleep(pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert is_asleep(pid)
        assert psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP
        psutil.Process(pid).resume()
        assert process.communicate()[0] == "woken\n"
    assert contents(tmp_path) == {}


def test_a_killed_run_leaves_nothing(tmp_path):
    own, temporary = tmp_path / "own", tmp_path / "temporary"
    lay_out(own)
    temporary.mkdir()
    before = contents(own, with_times=True)
    script = f"cd {own}; rm -r run; echo new > open; echo ready; exec sleep 100"
    with start_forked("--shapes-only", "--", "sh", "-ec", script, TMPDIR=str(temporary)) as process:
        assert process.stdout.readline() == "ready\n"
        host = psutil.Process(process.pid)
        for victim in (host, *host.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if not victim.name().startswith("tracer"):
                    victim.kill()
        process.communicate()  # The tracer has the pipe until it has cleaned up.
    assert contents(own, with_times=True) == before
    assert contents(temporary) == {}


def test_the_program_is_not_started_if_it_cannot_be_traced():
    status, out, err = by_shapes(NPU_ASYNC, "run", "--shapes-only", "--", "echo", "started")
    assert status == 2
    assert out == ""
    assert "cannot keep your files safe" in err
