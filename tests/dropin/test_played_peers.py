"""Played ranks wherever ranks meet outside HCCL: launchers, gloo, stores and checkpoints."""

import pytest
from jobs import QUICK_SKIP, case, faults, start_forked
from nodes import can_make_namespaces, one_node

pytestmark = pytest.mark.slow
THOUSAND = ("--shapes-only", "--nproc", 8, "--nnodes", 128)
LAUNCH_SCRIPT = """
export NODE_RANK=0
exec torchrun --nnodes 2:32 --nproc_per_node 8 --node_rank $NODE_RANK \
    --master_addr node0.invalid --master_port 6000 --max-restarts 1 --tee 1 \
    --no-python echo.sh '--local-rank=${local_rank}'
"""
WORKER = """#!/bin/sh
[ $TORCHELASTIC_RESTART_COUNT = 1 ] || exit 3
echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK $NODE_RANK $MASTER_ADDR $1
"""


def run_offline(*words, status=0):
    """Run a job that names a made-up host where there is only loopback. Return what it printed."""
    if not can_make_namespaces():
        pytest.skip("no network namespace can be made here")
    with one_node() as node, start_forked("--timeout", 200, *words, node=node) as process:
        out, err = process.communicate()
    assert process.returncode == status, f"{out}\n{err}"
    return out, err


def test_the_first_nodes_launcher_starts_and_restarts_the_real_ranks_of_all_nodes(tmp_path):
    worker = tmp_path / "echo.sh"
    worker.write_text(WORKER)
    worker.chmod(0o755)
    script = LAUNCH_SCRIPT.replace("echo.sh", str(worker))
    out, err = run_offline("--shapes-only", "--real-ranks", 21, "--", "bash", "-c", script)
    assert "the launcher asks for 32 nodes of 8 ranks" in err
    assert sorted(out.splitlines()) == [
        "[default0]:0/256 0/8 0 0 127.0.0.1 --local-rank=0",
        "[default21]:21/256 5/8 2 2 127.0.0.1 --local-rank=5",
        "[default255]:255/256 7/8 31 31 127.0.0.1 --local-rank=7",
    ]


def test_a_launch_script_for_several_nodes_is_not_compared():
    words = ("--shapes-only", "--compare", *faults("kill:rank=5,step=1"))
    _, err = run_offline(*words, "--", "bash", "-c", LAUNCH_SCRIPT, status=2)
    assert "32 nodes of 8 ranks, most of which would be played" in err


def test_remote_shells_fail_with_a_message_and_real_ranks_need_several_nodes():
    script = "ssh node1.invalid true 2>/dev/null; echo $?; scp a node1.invalid: 2>&1; echo $?"
    out, err = run_offline("--shapes-only", "--real-ranks", 3, "--", "sh", "-c", script)
    after_ssh, message, after_scp = out.splitlines()
    assert after_ssh == after_scp == "255"
    assert "scp is not run in a job by shapes" in message
    assert "ssh is not run in a job by shapes" in err, "although its output was hidden"
    assert "--real-ranks had no effect" in err


def test_played_ranks_take_part_in_gloo_groups_and_in_stores(tmp_path):
    _, err = run_offline(*THOUSAND, *case("played_peers", "meetings", tmp_path))
    assert "starts again" not in err


def test_a_folded_job_resumes_from_a_distributed_checkpoint_after_a_kill(job, tmp_path):
    restart = ("--max-restarts", 1, *faults("kill:rank=13,step=4"))
    program = case("played_peers", "checkpoints", tmp_path, 13)
    done = job("--shapes-only", "--nproc", 8, "--nnodes", 2, *restart, *program)
    resumed = {f"rank {rank} resumes after step 2" for rank in (0, 13, 15)}
    assert {line for line in done.out.splitlines() if "resumes" in line} == resumed


def test_a_files_saver_becomes_real_and_a_poll_for_others_is_ended_but_no_sleep(job, tmp_path):
    done = job(*THOUSAND, *QUICK_SKIP, *case("played_peers", "files", tmp_path, 12), status=2)
    assert "rank 1 may have had to save, so the job starts again with ranks 0-1,1023" in done.err
    assert done.out.splitlines() == ["has slept"] * 3
    assert "they have no process" in done.err
    assert "Name the awaited ranks in --real-ranks" in done.err
    assert "in files_of_all" in done.err
