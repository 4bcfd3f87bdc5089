"""`npu-async run` and `install()`: ways to start a program, and what is left when it ends."""

import json
import os
import random
import resource
import shlex
import signal
import sys
import time
from pathlib import Path

import forked
import psutil
import pytest
from jobs import NPU_ASYNC, case, faults, start, start_forked
from nodes import free_port
from support import command, python

import npu_async as npu
from npu_async.dropin.native.build import build

pytestmark = pytest.mark.slow
ALL_REDUCE = case("launched", "all_reduce")


def torchrun(*options):
    return "torchrun", "--master-addr=127.0.0.1", f"--master-port={free_port()}", *options


def test_torchrun(job):
    done = job("--json", "--", *torchrun("--nproc-per-node=2"), *ALL_REDUCE)
    *sums, summary = done.out.splitlines()
    assert sums == ["sum 2.0"] * 2
    assert json.loads(summary)["completed_works"] == len(done.log.find("work.ended")) == 2


def test_a_rank_that_fails_before_it_uses_a_device_is_the_culprit(job, tmp_path):
    done = job("--nproc", 2, "--max-restarts", 1, *case("launched", "fail_early", tmp_path))
    found = npu.explain(done.log)
    assert found.verdict == "error"
    assert found.culprits == (1,)
    assert found.recovered is True
    # The first attempt as another launcher leaves it, with nothing of rank 1.
    found = npu.explain(event for event in done.log if event.rank != 1 and not event.attempt)
    assert found.verdict == "late"
    assert found.culprits == (1,)


def test_a_program_that_spawns_its_ranks_and_names_them_late(job, tmp_path):
    done = job(*faults("uce:rank=1,collective=2"), *case("launched", "spawn", tmp_path / "store"))
    assert [(event.rank, event.device) for event in done.log.find("device.error")] == [(1, 0)]


def test_a_script_runs_as_under_python(job, tmp_path):
    done = job("--nproc", 2, *case("launched", "like_python", tmp_path, "--log", "--", "a b"))
    first, second = ((tmp_path / rank).read_text() for rank in "01")
    assert first.startswith("('--log', '--', 'a b') ")
    assert first != second
    assert "no process used an NPU" in done.err


def test_the_lines_of_ranks_do_not_mix(tmp_path):
    (script := tmp_path / "talk.py").write_text("for _ in range(5000): print('a', 'b')")
    with start("--nproc", 2, script, PYTHONUNBUFFERED="1") as run:
        assert set(run.communicate()[0].splitlines()) == {"a b"}


def test_a_script_for_gpus_is_transferred(job, tmp_path):
    assert job("--nproc", 2, *case("launched", "written_for_cuda", tmp_path)).out == "hccl\n" * 2


def test_exit_statuses(job):
    assert (
        "never fired: uce:rank=0,op=9"
        in job(*faults("uce:rank=0,op=9"), "--", "true", status=3).err
    )
    job(*faults("uce:rank=0,op=9"), "--nproc", 2, "--", "sh", "-c", "exit 7", status=7)
    assert job("--timeout", 0.2, "--", "sleep", 60, status=124).log.find("run.abort")


def test_a_fault_with_nothing_to_damage_ends_the_job(job):
    done = job("--nproc", 2, *faults("uce:rank=1,op=1,target=optimizer"), *ALL_REDUCE, status=2)
    assert "rank 1 has no optimizer tensor" in done.err
    assert "Traceback" not in done.err


def test_the_summary_names_an_error_that_the_program_never_saw(job):
    program = ("python", "-c", "import torch; torch.ones(1, device='npu')")
    done = job(*faults("uce:rank=0,op=1"), "--", *program)
    assert "rank 0 never saw its device's error: UCE ERROR" in done.err


def test_two_runs_at_once_do_not_collide():
    runs = {count: start_forked("--nproc", count, *ALL_REDUCE) for count in (2, 3)}
    for count, run in runs.items():
        with run:
            out, err = run.communicate()
        assert out.splitlines() == [f"sum {count}.0"] * count, err


@pytest.mark.parametrize("ranks", [1, 2])
def test_install(tmp_path, ranks):
    _, *options = torchrun("--nproc-per-node=2")
    launcher = ("-m", "torch.distributed.run", *options) if ranks == 2 else ()
    program = case("launched", "installed", tmp_path / "log")
    done = python(*launcher, *program, GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.splitlines() == (["sum 4.0"] if ranks == 1 else ["sum 2.0"] * 2), done.stderr
    assert done.returncode == 0
    assert "never fired: oom:rank=0,op=999" in done.stderr
    assert npu.replay(tmp_path / "log").matches


def test_nothing_is_shadowed_unasked():
    check = (
        "import importlib.util, npu_async, torch; npu_async.install;"
        "print(hasattr(torch, 'npu'), importlib.util.find_spec('torch_npu'))"
    )
    assert python("-c", check).stdout == "False None\n"


# A rank that ignores SIGTERM would be given 30 s.
SHORT_GRACE = (
    "import msgspec, _npu_async_command; from npu_async.settings.real_time import LIMITS;"
    "msgspec.structs.force_setattr(LIMITS, 'rank_exit', 2.0); _npu_async_command.main()"
)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("victim", "number", "status"),
    [
        ("run", signal.SIGINT, 130),
        ("run", signal.SIGKILL, -9),
        ("supervisor", signal.SIGKILL, 137),
        ("rank", signal.SIGSEGV, 139),
    ],
)
def test_nothing_is_left_behind(tmp_path, victim, number, status):
    (temporary := tmp_path / "tmp").mkdir()
    words = ("--nproc", 2, "--log", tmp_path / "log", *case("launched", "stubborn"))
    tool = (sys.executable, "-c", SHORT_GRACE) if victim == "rank" else (NPU_ASYNC,)
    with start(*words, tool=tool, TMPDIR=str(temporary)) as run:
        shared = [Path("/dev/shm", run.stdout.readline().strip()) for _ in range(2)]
        assert all(path.is_file() for path in shared)
        family = psutil.Process(run.pid).children(recursive=True)
        [supervisor] = psutil.Process(run.pid).children()
        pids = {"run": run.pid, "supervisor": supervisor.pid, "rank": supervisor.children()[0].pid}
        os.kill(pids[victim], number)
        run.communicate()  # returns once every process has closed the pipes
    assert run.returncode == status
    deadline = time.monotonic() + 10
    while not all(map(is_gone, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(family) >= 7
    assert [process for process in family if not is_gone(process)] == []
    assert [path for path in (*shared, *temporary.iterdir()) if path.exists()] == []
    assert npu.replay(tmp_path / "log").matches


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "missing.py: no such script"),
        (["pytest"], "put -- before it"),
        (["--", "no-such-thing"], "no such command"),
        (["--nproc", 2, "--fault", "uce:rank=2,op=1", __file__], "no rank 2 among ranks 0 to 1"),
        (["--fault", "uec:rank=0,op=1", __file__], "did you mean 'uce'"),
        (["--devices", 65, __file__], "from 1 to 64"),
        (["--chip", "H100", __file__], "unknown chip"),
        (["--max-restarts", 1, __file__], "need --nproc"),
        (["--log", __file__, __file__], "would overwrite"),
        (["--join", "127.0.0.1:1", "--seed", 1, __file__], "--seed belongs to the run that hosts"),
        (["--listen", "0.0.0.0:0", __file__], "an address at which the other nodes"),
        (["--join", "nowhere", __file__], "an address is HOST:PORT"),
    ],
)
def test_bad_usage(words, message):
    done = forked.command("run", *words)
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert message in done.stderr


def test_the_number_of_processes_has_a_limit():
    done = command("run", "--nproc", 257, __file__)
    assert done.returncode == 2
    assert "256" in done.stderr


def test_with_no_compiler_one_message_says_what_to_install(tmp_path):
    done = forked.command("build", NPU_ASYNC_CACHE=str(tmp_path), PATH=str(tmp_path), CXX="")
    assert done.returncode == 2
    assert done.stderr.count("\n") == 1
    assert "apt install g++" in done.stderr


# It compiles nothing, and takes until a file is there. Only the small clock is really built.
STAND_IN_COMPILER = """
case "$*" in
    *clock.so*) exec c++ "$@" ;;
    *-shared*) cp "$BUILT" . ;;
    *) until [ -e "$GO" ]; do sleep 0.05; done ;;
esac
"""


def test_a_killed_build_and_builds_at_once_end_in_one_library(tmp_path):
    cache, go = tmp_path / "cache", tmp_path / "go"
    compiler = shlex.join(["sh", "-c", STAND_IN_COMPILER, "c++"])
    env = {"NPU_ASYNC_CACHE": cache, "CXX": compiler, "BUILT": build(), "GO": go}
    with start_forked("--", "true", **env) as first:
        assert "building the native backend" in first.stderr.readline()
        while len(compilers := psutil.Process(first.pid).children()) < 2:
            time.sleep(0.05)
        for process in (first, *compilers):
            process.kill()
    assert list(cache.glob("*/work-*"))
    program = "--", "python", "-c", "import torch; torch.ones(1).npu()"
    with start_forked(*program, **env) as builder:
        assert "building the native backend" in builder.stderr.readline()
        with start_forked(*program, **env) as other:
            assert "waiting for another process" in other.stderr.readline()
            go.touch()
            errors = [run.communicate()[1] for run in (builder, other)]
    assert [builder.returncode, other.returncode] == [0, 0], errors
    assert "".join(errors).count("built it in") == 1
    [folder] = cache.iterdir()
    left = {path.name.partition("-")[0] for path in folder.iterdir()} - {"lock"}
    assert left == {"npu_async_native.so", "crc32", "clock", "machine"}


def test_an_unsupported_torch_and_a_failed_build_each_get_one_line(tmp_path):
    older = "import torch.torch_version as v; v.__version__ = v.TorchVersion('2.6.0')"
    done = python("-c", f"{older}; from npu_async.cli.main import main; main()", "build")
    assert done.stderr == "npu-async: npu_async needs torch 2.7.1 or newer, and this is 2.6.0\n"
    done = forked.command("build", NPU_ASYNC_CACHE=str(tmp_path), CXX="g++ --no-such-flag")
    _, line = done.stderr.splitlines()
    assert "--no-such-flag" in Path(line.rpartition("see ")[2]).read_text()


def test_a_rank_has_time_to_save_after_sigterm(tmp_path):
    with start_forked("--nproc", 1, *case("launched", "saves_slowly", tmp_path / "saved")) as run:
        run.stdout.readline()
        run.terminate()
        run.communicate()
    assert run.returncode == 143
    assert (tmp_path / "saved").exists()


@pytest.mark.faults_between_processes
@pytest.mark.parametrize("seed", range(int(os.environ.get("KILLS", 2))))
def test_a_kill_amid_large_collectives_leaves_no_process_and_no_memory(seed, tmp_path):
    rng, before = random.Random(seed), set(os.listdir("/dev/shm"))
    with start_forked(
        "--nproc", 3, *case("hosts", "reduces_for_ever"), TMPDIR=str(tmp_path)
    ) as run:
        assert run.stdout.readline() == "running\n"
        family = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        time.sleep(rng.random() / 2)
        rng.choice(family).kill()
        run.communicate()
    # The memory is in files with no name, which last only as long as a process has them.
    _, alive = psutil.wait_procs(family, timeout=40)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not any("npu" in name for name in set(os.listdir("/dev/shm")) - before)


AT_EXIT = """
import atexit, ctypes, gc, sys, threading, time, torch

class Last:
    def __del__(self, write=sys.stdout.write):
        write("finalizer\\n")

class InACycle:
    def __del__(self):
        print("cycle", __import__("torch") is torch)

kept, garbage = Last(), InACycle()
gc.disable()
garbage.itself = garbage
del garbage
atexit.register(lambda: (gc.set_threshold(0), gc.enable()))
atexit.register(lambda: print("hook", __import__("torch") is torch))
threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
libc = ctypes.CDLL(None)
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"C hook")), None)
sys.exit(7)
"""


def test_a_forked_rank_exits_as_python_does(tmp_path):
    (script := tmp_path / "leave.py").write_text(AT_EXIT)
    with start("--nproc", 1, script) as run:
        lines = run.communicate()[0].splitlines()
    assert lines == ["thread", "hook True", "cycle True", "finalizer", "C hook"]
    assert run.returncode == 7


@pytest.mark.parametrize("hash_seed", ["0", "random"])
def test_a_rank_loses_nothing_of_a_file_that_only_torch_refers_to(tmp_path, hash_seed):
    (script := tmp_path / "leave.py").write_text(
        "import sys, torch\n"
        "torch.kept_open = open(sys.argv[1], 'w')\n"
        "torch.kept_open.write('loss 0.5')\n"
    )
    with start("--nproc", 1, script, tmp_path / "written", PYTHONHASHSEED=hash_seed) as run:
        _, err = run.communicate()
    assert run.returncode == 0, err
    assert (tmp_path / "written").read_text() == "loss 0.5"


def test_a_forked_rank_copies_little_of_torch_as_it_exits(tmp_path):
    (script := tmp_path / "empty.py").write_text("")

    def pages_touched(ranks):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        with start("--nproc", ranks, script) as run:
            run.communicate()
        return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt - before

    few, many = pages_touched(1), pages_touched(5)
    assert 0 < (many - few) / 4 * resource.getpagesize() < 100 << 20
