"""Variables as a script meets them, the ranks' hash seeds, and hosts that lack parts of Linux."""

import ctypes
import subprocess

import pytest
from jobs import NPU_ASYNC, case, faults, start
from nodes import Node, can_make_namespaces

from npu_async.dropin.launcher import hash_seeds
from npu_async.dropin.launcher.preload import cut_off_exit_handlers


@pytest.mark.slow
def test_bad_values_grouped_calls_and_a_groups_own_settings(job):
    link = faults("link:rank=1,collective=6")
    program = case("with_variables", "hccl_settings")
    log = job("--nproc", 2, "--chip", "A3", *link, *program, HCCL_CONNECT_TIMEOUT="60").log
    notes = [notice.text for notice in log.find("notice")]
    assert "HCCL_RDMA_RETRY_CNT has an effect on hardware, and none here" in notes
    assert "op retry cannot rescue all_reduce: it is off in the expansion mode AIV" in notes


def hash_under(seed):
    python = NPU_ASYNC.with_name("python")
    words = python, "-S", "-c", "print(hash('a'))"
    return subprocess.check_output(words, env={"PYTHONHASHSEED": str(seed)}, text=True).strip()


@pytest.mark.slow
def test_each_rank_has_a_hash_seed_that_follows_from_the_runs(job, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    done = job("--nproc", 2, "--seed", 5, *case("with_variables", "hash_seed"))
    _, of_ranks, of_children = zip(*sorted(map(str.split, done.out.splitlines())), strict=True)
    assert of_ranks == tuple(hash_under(hash_seeds.of_rank(5, rank, 0)) for rank in range(2))
    assert len({*of_ranks, *of_children}) == 4


def test_no_two_ranks_attempts_or_runs_have_one_hash_seed(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED")
    seeds = {
        hash_seeds.of_rank(seed, rank, attempt)
        for seed in (-1, 0, 1)
        for rank in range(256)
        for attempt in range(3)
    }
    assert len(seeds) == 3 * 256 * 3


@pytest.mark.parametrize(
    ("chosen", "in_a_run", "in_a_sweep"), [("", 8, 0), ("0", 0, 0), ("random", 16, 16)]
)
def test_how_many_of_16_ranks_have_their_own_hash_seeds(monkeypatch, chosen, in_a_run, in_a_sweep):
    monkeypatch.setenv("PYTHONHASHSEED", chosen)
    assert hash_seeds.count_with_own(16, may_share=False) == in_a_run
    assert hash_seeds.count_with_own(16, may_share=True) == in_a_sweep


@pytest.mark.slow
@pytest.mark.skipif(not can_make_namespaces(), reason="it mounts a /proc of its own")
def test_a_job_runs_where_proc_shows_only_processes():
    mount = 'mount -t proc -o subset=pid proc /proc && ! test -e /proc/uptime && exec "$@"'
    node = Node(("unshare", "--mount", "--pid", "--kill-child", "sh", "-c", mount, "sh"))
    with start("--nproc", 2, *case("launched", "all_reduce"), node=node) as run:
        out, err = run.communicate()
    assert run.returncode == 0, err
    assert out.count("sum 2.0") == 2


def test_a_c_library_with_no_on_exit_keeps_its_exit_handlers():
    try:
        without_on_exit = ctypes.CDLL("linux-vdso.so.1")
    except OSError:
        pytest.skip("the kernel's own library has another name here")
    assert not cut_off_exit_handlers(without_on_exit)
