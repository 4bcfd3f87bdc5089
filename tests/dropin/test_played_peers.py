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


def test_a_launcher_reaches_no_other_machine():
    _, err = run_offline("--shapes-only", "--", "sh", "-c", "ssh node1.invalid true", status=2)
    assert "the program runs ssh, but a job by shapes stays on this machine" in err


def test_real_ranks_of_a_job_with_one_node_are_said_to_have_no_effect(job):
    assert "--real-ranks had no effect" in job("--shapes-only", "--real-ranks", 3, "--", "true").err


def test_played_ranks_take_part_in_gloo_groups_and_in_stores(tmp_path):
    _, err = run_offline(*THOUSAND, *case("played_peers", "meetings", tmp_path))
    assert "starts again" not in err


def test_a_folded_job_resumes_from_a_distributed_checkpoint_after_a_kill(job, tmp_path):
    restart = ("--max-restarts", 1, *faults("kill:rank=13,step=4"))
    program = case("played_peers", "checkpoints", tmp_path)
    done = job("--shapes-only", "--nproc", 8, "--nnodes", 2, *restart, *program)
    resumed = {f"rank {rank} resumes after step 2" for rank in (0, 13, 15)}
    assert {line for line in done.out.splitlines() if "resumes" in line} == resumed


def test_the_rank_that_saves_a_file_for_a_real_one_becomes_real(job, tmp_path):
    done = job(*THOUSAND, *case("played_peers", "shared_files", tmp_path))
    assert "rank 1 may have had to save, so the job starts again with ranks 0-1,1023" in done.err


def test_a_wait_for_a_played_ranks_file_ends_with_a_message_but_a_sleep_does_not(job, tmp_path):
    program = case("played_peers", "files_of_all", tmp_path, 12)
    done = job(*THOUSAND, *QUICK_SKIP, *program, status=2)
    assert done.out.splitlines() == ["has slept"] * 2
    assert "they have no process" in done.err
    assert "Name the awaited ranks in --real-ranks" in done.err
    assert "in files_of_all" in done.err
