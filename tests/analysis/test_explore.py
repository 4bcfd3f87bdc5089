"""Recovery bugs planted in the examples, which explore has to find."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import time

import pytest
import torch
from example_edits import edited
from jobs import NPU_ASYNC, run_forked
from nodes import can_make_namespaces, two_nodes
from support import ROOT, TESTS

from npu_async.cli.sweep.on_ray import _Worker
from npu_async.faults.digest import digest_of

pytestmark = pytest.mark.slow
RECOVER, TRAIN = ROOT / "docs/examples/recover.py", ROOT / "docs/examples/train.py"
# What is replaced, by what, and something that the finding must say.
BUGS = {
    "no repair": (
        "await trainers[rank.index].repair(donor)",
        "trainers[rank.index].steps_done, rank.device.unsafe_check = donor.steps_done, False",
        "no data was received or loaded",
    ),
    "restart without stop": (
        "while await self.rank.stop_device() != 0:",
        "while not self.rank.uce_addresses() and await self.rank.stop_device() != 0:",
        "came before stop_device",
    ),
    "no communicator resume": (
        "await self.rank.reinit_process_group(rebuild_link=False)",
        "pass",
        "with no reinit_process_group",
    ),
    "optimizer state not restored": (
        "zip(self.state, copies, strict=True)",
        "zip(self.weights, copies)",
        "wrong-result",
    ),
    "a step applied twice": (
        "donor = await recover(trainers)",
        "donor = await recover(trainers); donor.steps_done = max(donor.steps_done - 1, 0)",
        "wrong-result",
    ),
    "no handling of a second fault": ("return False", "raise", "call="),
}


def with_bug(name, folder):
    """Write the async example with one of the bugs in it, and return its path."""
    old, new, _ = BUGS[name]
    return edited(RECOVER, folder / RECOVER.name, {old: new})


def explore(folder, *words):
    """Run `npu-async explore`, and return its report."""
    words = ("explore", "--json", "--out", folder / "out", *words)
    status, out, err = run_forked(words)
    assert status in (0, 1), err
    report = json.loads(out)
    assert bool(report["failures"]) == bool(status)
    return report


def status_of(failure, folder, script=None):
    """Run the command that repeats a failure, on `script` if given, and return its status."""
    *words, own = shlex.split(failure["command"])[1:]
    return run_forked((*words, script or own))[0]


@pytest.mark.parametrize("bug", BUGS)
def test_it_finds_a_bug_in_the_async_example(bug, tmp_path):
    _, _, sign = BUGS[bug]
    sweep = ("--budget", 12) if "second" in bug else ("--kinds", "uce", "--budget", 6)
    report = explore(tmp_path, *sweep, with_bug(bug, tmp_path))
    [failure, *_] = (found for found in report["failures"] if sign in json.dumps(found))
    assert len(failure["faults"]) == (2 if "second" in bug else 1)
    if bug == "no communicator resume":  # any fault shows it, so the first point of its kind stays
        assert re.search(r"\b(step=1|collective=3|op=3)\b", failure["faults"][0])
    assert status_of(failure, tmp_path) not in (0, 2, 3)
    assert status_of(failure, tmp_path, RECOVER) == 0


def test_it_finds_nothing_in_the_async_example_itself(tmp_path):
    report = explore(tmp_path, "--budget", 21, RECOVER)
    assert report["runs"] == 21
    assert report["with_two_faults"] == 7
    assert [len(run["faults"]) for run in report["tried"]] == [1] * 14 + [2] * 7
    assert {run["outcome"] for run in report["tried"]} == {"survived"}
    assert report["failures"] == []
    assert not (tmp_path / "out").exists()


def test_it_finds_a_bug_in_the_script(tmp_path):
    forgets = {"self.optimizer.load_state_dict(state)": "self.optimizer.state.clear()"}
    script = edited(TRAIN, tmp_path / TRAIN.name, forgets)
    [failure] = explore(tmp_path, "--nproc", 2, "--kinds", "ecc", "--budget", 2, script)["failures"]
    assert failure["how"] == "wrong-result"
    assert status_of(failure, tmp_path) == 5
    assert status_of(failure, tmp_path, TRAIN) == 0


def test_with_no_value_returned_the_tracked_parameters_count(tmp_path):
    script = with_bug("optimizer state not restored", tmp_path)
    returns_no_tensors = {
        "return [torch.cat(": "return trainers or [torch.cat(",
        "{sum(flat):.6f}": "{flat}",
    }
    edited(script, script, returns_no_tensors)
    [failure] = explore(tmp_path, "--budget", 4, script)["failures"]
    assert failure["how"] == "wrong-result"


def test_a_script_may_build_its_model_anew(tmp_path):
    anew = "self.model = __import__('copy').deepcopy(self.model)"
    anew += "; self.optimizer = torch.optim.Adam(self.model.parameters())"
    line = "self.optimizer.load_state_dict(state)"
    script = edited(TRAIN, tmp_path / TRAIN.name, {line: f"{anew}; {line}"})
    assert explore(tmp_path, "--nproc", 3, "--budget", 3, script)["failures"] == []


def test_jobs_side_by_side_find_the_same_and_cover_each_phase(tmp_path):
    script = with_bug("no handling of a second fault", tmp_path)
    one, two = (explore(tmp_path, "--budget", 15, "--jobs", jobs, script) for jobs in (1, 3))
    assert one["coverage"] == two["coverage"]
    assert one["tried"] == two["tried"]
    failed = [run for run in one["tried"] if run["outcome"] not in ("survived", "void")]
    assert len(failed) == sum(failure["count"] for failure in one["failures"])
    found_alone = [failure["faults"] for failure in one["failures"]]
    assert [failure["faults"] for failure in two["failures"]] == found_alone
    assert sum(row["runs"] for row in one["coverage"]) == 15 - one["void_runs"]
    assert {row["phase"] for row in one["coverage"] if row["failed"]} == {"recovery"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_leaves_nothing_behind_and_goes_on(tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    words = ["--nproc", "3", "--jobs", "2", "--budget", "6", "--kinds", "ecc", TRAIN]
    command = [NPU_ASYNC, "explore", "--out", tmp_path / "out", *words]
    env = os.environ | {"TMPDIR": str(temporary)}
    env.pop("TORCHINDUCTOR_CACHE_DIR", None)  # torch sets it if an earlier test loaded its compiler
    with subprocess.Popen(command, env=env) as sweep:
        while not list(tmp_path.glob("out/*")) and sweep.poll() is None:
            time.sleep(0.05)
        sweep.send_signal(number)
    assert sweep.returncode == (130 if number == signal.SIGINT else -number)
    assert number == signal.SIGKILL or list(temporary.iterdir()) == []
    status, out, err = run_forked((*command[1:4], "--resume", *words))
    assert status == 0
    assert re.search(r"npu-async: [1-6] runs? should take about \d+ (s|min) ", err)
    assert len(re.findall(r"^  (survived|void) +ecc:rank=", out, re.MULTILINE)) == 6
    assert "6 runs (2 with two faults" in out
    assert re.search(r"forward +backward +optimizer +recovery\necc( +\d){4}\n", out)
    assert not (tmp_path / "out").exists()


def test_a_command_is_explored_and_its_scenario_repeats(tmp_path):
    script = tmp_path / "alone.py"
    script.write_text("import torch\nassert (torch.ones(2).npu() * 2).sum().item() == 4\n")
    [failure] = explore(tmp_path, "--kinds", "kill", "--budget", 1, "--", "python", script)[
        "failures"
    ]
    assert failure["how"] == "crash"
    assert failure["repeats"] is True
    assert failure["faults"] == ["kill:rank=0,op=1,landing=0/late"]
    assert status_of(failure, tmp_path) == 137


@pytest.mark.skipif(not can_make_namespaces(), reason="it needs two machines")
@pytest.mark.timeout(400)
def test_trials_run_on_both_nodes_of_a_ray_cluster(tmp_path, offline):
    pytest.importorskip("ray")
    note = f"open('{tmp_path}/node ' + __import__('os').environ['NODE'], 'w').close()"
    line = "import npu_async as npu"
    # Each node gets another result, as two processors may, and that is no failure.
    own_seed = "manual_seed(int(__import__('os').environ['NODE'][-1]))"
    changes = {line: f"{line}; {note}", "manual_seed(0)": own_seed}
    script = edited(RECOVER, tmp_path / RECOVER.name, changes)
    with two_nodes() as (first, second), contextlib.ExitStack() as cluster:
        address = f"{first.address}:6379"
        env = os.environ | offline | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        head = "--head", "--port=6379", "--include-dashboard=false"
        for node, role in ((first, head), (second, [f"--address={address}"])):
            small = "--num-cpus=1", f"--object-store-memory={100 << 20}", "--disable-usage-stats"
            own = (
                NPU_ASYNC.with_name("ray"),
                "start",
                "--block",
                f"--node-ip-address={node.address}",
            )
            ray = subprocess.Popen(
                [
                    *node.enter,
                    "unshare",
                    "--pid",
                    "--kill-child",
                    "--mount-proc",
                    *own,
                    *small,
                    *role,
                ],
                env=env | {"NODE": node.address, "PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                text=True,
            )
            cluster.callback(cluster.enter_context(ray).kill)
            assert any("Ray runtime started" in line for line in ray.stdout)
        command = [NPU_ASYNC, "explore", "--json", "--ray", address, "--budget", "6", script]
        out = subprocess.check_output([*first.enter, *command], cwd=tmp_path, env=env)
    assert json.loads(out)["runs"] == 6
    assert len(list(tmp_path.glob("node *"))) == 2


def test_a_ray_worker_says_that_its_process_cannot_start():
    worker = _Worker({"PYTHONHASHSEED": "no number"})
    with worker._server:
        why = worker.why_not_ready()
    assert why == f"its process on {socket.gethostname()} exited with 1"


def test_a_restart_that_relies_on_the_order_of_a_set_is_found(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    program = TESTS / "programs/with_variables.py", "resumes_by_position", "{tmp}"
    options = "--nproc", 1, "--max-restarts", 1, "--kinds", "kill", "--budget", 1
    [failure] = explore(tmp_path, *options, *program)["failures"]
    assert failure["how"] == "crash"


def test_the_digest_that_scenario_files_hold_never_changes():
    value = {"weights": torch.arange(3.0), "steps": (5, None, {"a"})}
    assert digest_of(value) == "v1-a341cf0406086334"
    assert [digest_of(unknown) for unknown in ([None, None], object(), [1, object()])] == [None] * 3


@pytest.mark.parametrize(
    ("program", "words", "message"),
    [
        ("raise KeyError('at once')", (), "KeyError: 'at once'"),
        ("print('no device')", (), "ran no op or collective"),
        ("", ("--kinds", "uce,rust"), "unknown kind 'rust'"),
    ],
)
def test_what_cannot_be_explored_is_refused(program, words, message, tmp_path):
    (script := tmp_path / "script.py").write_text(program)
    status, out, err = run_forked(("explore", *words, script))
    assert status == 2
    assert out == ""
    assert message in err


SMALL_JOB = """
import asyncio
from npu_async import Cluster as Job, run

async def program(rank):
    try:
        for _ in range(2):
            await rank.stream.launch(lambda: None)
    except RuntimeError:
        {on_fault}

async def main():
    async with Job(1) as job:
        await job.run(program)

try:
    run(main)
finally:
    print("DecoyError: this is only output", flush=True)
"""


def explore_small_job(folder, on_fault, kind):
    (script := folder / "small.py").write_text(SMALL_JOB.format(on_fault=on_fault))
    return explore(folder, "--kinds", kind, "--budget", 1, script)


def test_a_crash_is_named_by_its_exception_and_not_by_the_output(tmp_path):
    [failure] = explore_small_job(tmp_path, "raise", "aicore")["failures"]
    assert failure["how"] == "crash"
    assert failure["error"].startswith("RunError: 1 of 1 ranks failed")


def test_a_run_in_which_every_task_waits_is_a_hang(tmp_path):
    [failure] = explore_small_job(tmp_path, "await asyncio.Event().wait()", "aicore")["failures"]
    assert failure["how"] == "hang"


def test_a_fault_with_nothing_to_damage_makes_a_void_run(tmp_path):
    report = explore_small_job(tmp_path, "raise", "bitflip")
    assert (report["void_runs"], report["failures"]) == (1, [])
    assert [run["outcome"] for run in report["tried"]] == ["void"]


def test_a_script_that_opens_no_cluster_gets_a_job_and_its_error_from_the_log(tmp_path):
    script = tmp_path / "alone.py"
    script.write_text("import torch, torch_npu  # Cluster(\n(torch.ones(2).npu() * 2).cpu()\n")
    [failure] = explore(tmp_path, "--kinds", "ecc", "--budget", 1, script)["failures"]
    assert failure["how"] == "crash"
    assert "HBM MULTI BIT ECC ERROR" in failure["error"]
