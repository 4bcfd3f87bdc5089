"""A fault among 1,024 ranks gets its verdict, and the predicted time of each stage."""

import json

import pytest
from jobs import PROGRAMS, QUICK_SKIP, faults, run_forked

from npu_async.settings.fold import Axis, Fold

FOLDED = ("--shapes-only", "--nproc=8", "--nnodes=128", *QUICK_SKIP)
PROGRAM = PROGRAMS / "timed_recovery.py"
TRAIN = PROGRAMS.parents[1] / "docs/examples/train.py"


def fields_of(done):
    return json.loads(done.out.splitlines()[-1])


def stages_of(done):
    [recovery] = fields_of(done)["recovery"]
    return {stage["stage"]: stage for stage in recovery["stages"]}


def seconds_of(done):
    return {name: stage["seconds"] for name, stage in stages_of(done).items()}


def parts_of(stage, basis):
    return {part["what"]: part["seconds"] for part in stage["parts"] if part["basis"] == basis}


@pytest.mark.slow
def test_a_hang_takes_the_jobs_timeout_and_a_restart_however_slow_the_machine_is(job, tmp_path):
    words = *FOLDED, "--json", "--max-restarts=1", *faults("hang:rank=1022,step=2"), PROGRAM
    quick, slow = (job(*words, *more, HCCL_EXEC_TIMEOUT="60") for more in ((), ("busy",)))
    assert fields_of(quick)["recovery"] == fields_of(slow)["recovery"]
    assert fields_of(quick)["verdict"] == "device-fault"
    assert fields_of(quick)["culprits"] == [1022]
    assert fields_of(quick)["job_recovered"]

    stages, seconds = stages_of(quick), seconds_of(quick)
    assert parts_of(stages["detection"], "job") == {"HCCL_EXEC_TIMEOUT": 60}
    # The peers begin to wait within the next step.
    assert 0 < seconds["detection"] - 60 < fields_of(quick)["step_seconds"]
    assert stages["stop"]["seconds_after_detection"] == 5 + 30
    assert not stages["work-meta cleared"]["reached"]
    assert stages["restart"]["seconds_after_detection"] == 5 + 30 + 70
    assert parts_of(stages["first good collective"], "predicted")["ops and transfers"] > 0

    _, explained, _ = run_forked(("explain", "--json", quick.path))
    assert json.loads(explained)["recovery"] == fields_of(quick)["recovery"]
    run_forked(("report", quick.path, "-o", tmp_path / "report.html"))
    page = (tmp_path / "report.html").read_text()
    assert "Predicted on a cluster, from the fault hang:rank=1022,step=2" in page
    assert "From the first detection" not in page


@pytest.mark.slow
def test_a_recovery_in_place_takes_the_waits_that_the_program_asks_for(job):
    fault = faults("hang:rank=1022,step=3")
    done = job(*FOLDED, "--json", *fault, PROGRAM, "in-place", "busy")
    assert fields_of(done)["job_recovered"]
    seconds = seconds_of(done)
    assert seconds["detection"] == 45
    assert seconds["stop"] == pytest.approx(45 + 0.01, abs=1e-4)
    assert seconds["work-meta cleared"] == pytest.approx(45 + 0.01 + 0.25 + 0.002, abs=1e-4)
    assert seconds["work-meta cleared"] < seconds["restart"] < seconds["first good collective"]


@pytest.mark.slow
def test_the_closing_lines_give_no_time_of_this_machine_for_a_recovery(job):
    done = job(*FOLDED, *faults("uce:rank=517,step=3,target=param"), TRAIN)
    assert "ranks 0,517,1023 back in service\n" in done.err
    assert "predicted times on a cluster, from uce:rank=517,step=3,target=param" in done.err
    assert "train.py:103 0.02 s" in done.err  # the period of its monitor
    assert "the constants for the driver's calls were never measured" in done.err


@pytest.mark.slow
def test_a_job_that_a_kill_ends_reaches_no_stage_after_the_stop(job):
    done = job(*FOLDED, "--json", *faults("kill:rank=1022,step=2"), PROGRAM, status=137)
    assert fields_of(done)["verdict"] == "dead"
    assert fields_of(done)["culprits"] == [1022]
    assert list(seconds_of(done).values()) == [5, 35, None, None, None]
    assert [stage["reached"] for stage in stages_of(done).values()] == [True, True, *[False] * 3]


def test_the_ranks_through_which_a_fault_holds_up_the_others_are_real():
    """Two stages, each of 64 data-parallel replicas of 8 tensor-parallel ranks."""
    fold = Fold(128, 8, faulty=(301,), axes=(Axis(512, 2),))
    data_parallel, tensor_parallel = range(0, 512, 8), range(8)
    tied = fold.with_ties([data_parallel, tensor_parallel])
    # Ranks 296 and 808 hold up the first chain, and rank 815 the last rank.
    assert set(tied.real) - set(fold.real) == {296, 808, 815}
    assert tied.with_ties([data_parallel, tensor_parallel]) is tied
    assert fold.with_ties([range(1024), data_parallel, tensor_parallel]) is fold
