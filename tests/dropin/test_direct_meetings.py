"""Collectives that meet in shared memory have the outcomes that they have at the coordinator."""

import re
import signal

import pytest
from jobs import QUICK_SKIP, case, faults

import npu_async as npu

pytestmark = pytest.mark.slow


def states_of_works(log, rank):
    return [work.state for work in log.find("work.ended", rank=rank)]


def test_all_but_the_first_of_each_kind_meet_there_with_the_same_bits(job):
    log = job("--nproc", 3, *case("direct_meetings", "healthy")).log
    kinds = 5
    for rank in range(3):
        assert len(log.find("fabric.met", rank=rank)) == len(states_of_works(log, rank)) - kinds


def test_none_meets_there_in_a_job_with_a_fault(job):
    slow = faults("slow:rank=0,collective=1,factor=2")
    log = job("--nproc", 2, *slow, *case("direct_meetings", "other_shapes")).log
    assert log.find("fabric.met") == []


@pytest.mark.faults_between_processes
def test_the_ranks_agree_on_each_meeting_that_one_gives_up_on(job):
    log = job("--nproc", 3, *case("direct_meetings", "impatient")).log
    counts = {len(log.find("fabric.met", rank=rank)) for rank in range(3)}
    assert len(counts) == 1
    assert counts.pop() < 299


def test_calls_that_agree_only_in_what_hccl_sees_still_complete(job):
    log = job("--nproc", 2, *case("direct_meetings", "other_shapes")).log
    assert states_of_works(log, 0) == ["completed"] * 3


def test_a_mismatch_in_a_later_call_of_its_kind_hangs_undetected(job):
    done = job("--nproc", 2, *QUICK_SKIP, *case("direct_meetings", "other_sizes"))
    assert [event.detected for event in done.log.find("comm.mismatch")] == [False, False]
    [finding, *_] = npu.explain(done.path).findings
    assert finding.verdict == "mismatch"
    assert re.search(r"at \S*rank_kit.py:\d+, from \S*direct_meetings.py:\d+$", finding.details[0])


def test_a_rank_that_skips_a_call_is_blamed(job):
    done = job("--nproc", 2, *QUICK_SKIP, *case("direct_meetings", "one_skips"))
    assert npu.explain(done.path).culprits == (1,)


def test_the_call_of_a_rank_that_has_been_killed_is_not_met(job):
    program = case("direct_meetings", "killed_after_its_call")
    log = job(
        "--nproc", 2, "--keep-survivors", *QUICK_SKIP, *program, status=128 + signal.SIGKILL
    ).log
    assert states_of_works(log, 0) == ["completed", "completed", "failed"]


def test_the_ranks_are_in_step_again_after_a_stop(job):
    log = job("--nproc", 2, *case("direct_meetings", "stopped_while_it_waits")).log
    assert states_of_works(log, 0) == [
        "completed",
        "completed",
        "aborted",
        "completed",
        "completed",
    ]
