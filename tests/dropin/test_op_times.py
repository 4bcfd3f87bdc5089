"""A job that runs by shapes logs what its ops would take on hardware."""

import functools
from collections import defaultdict

import pytest
from jobs import case, run_forked
from operator_cases import CASES

from npu_async.timing.track import merged

pytestmark = pytest.mark.slow
PROFILE = '''\
Type,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types
MatMulV3,1500,"""4096,4096;4096,4096""",DT_BF16;DT_BF16,"""4096,4096""",DT_BF16
'''


def times_by_mark(job, rank=0):
    """Return for each mark the one run of all the ops that came between it and the next."""
    runs, name = defaultdict(list), None
    for event in job.log.find("call.mstx", "call.op_times", rank=rank):
        if event.event == "call.mstx":
            name = event.message
        else:
            runs[name].append(event)
    return {name: functools.reduce(merged, events) for name, events in runs.items()}


def sums(run):
    return run.count, run.host_ns, run.device_ns, run.span_ns


def test_each_kind_of_op_is_timed(job):
    times = times_by_mark(job("--shapes-only", *case("timed_ops", "each_kind_of_op")))
    del times[None], times["between"]
    assert "view" not in times
    assert times["matmul"].count == 1
    assert 200e12 < 2 * 4096**3 / times["matmul"].device_ns * 1e9 < 295e12

    waiting = {name for name, run in times.items() if run.waits and "fused" not in name}
    assert waiting == {"item", "nonzero", "blocking download", "pageable upload", "fallback"}
    assert times["pinned upload"].device_ns == times["pinned download"].device_ns
    assert times["pinned upload"].device_ns > 10 * times["relu"].device_ns
    assert times["fallback"].device_ns > 2 * times["blocking download"].device_ns

    assert (times["foreach"].count, times["loop"].count) == (1, 30)
    assert times["foreach"].host_ns < times["loop"].host_ns / 5
    assert times["loop"].span_ns > times["loop"].host_ns > times["loop"].device_ns
    assert times["step on the host"].host_ns > 10e6
    assert times["step on the host"].device_ns == 0

    matmul, relu = times["matmul"], times["relu"]
    assert times["chain"].device_ns == 20 * (matmul.device_ns + relu.device_ns)
    assert times["chain"].span_ns == matmul.host_ns + times["chain"].device_ns
    assert all(times[f"fused {name}"].device_ns > 0 for name in CASES)


def test_a_queued_op_takes_as_long_as_one_that_ran_at_once_and_a_profile_sets_that(job, tmp_path):
    (tmp_path / "kernels.csv").write_text(PROFILE)
    options = "--shapes-only", "--nproc", 2, "--profile", tmp_path / "kernels.csv"
    done = job(*options, *case("timed_ops", "behind_a_collective"))
    queued, at_once = times_by_mark(done, rank=0), times_by_mark(done, rank=1)
    assert len(done.log.find("call.launch", rank=0)) >= 40
    assert queued["chain"].count == 40
    assert sums(queued["chain"]) == sums(at_once["chain"])

    assert queued["matmul"].device_ns == pytest.approx(1_500_000, rel=0.001)
    [calibrated] = done.log[0].settings.calibration
    assert f"matmul times by {calibrated.factor:.2f} (1 kernel)" in done.err
    assert queued["matmul with a collective"].device_ns < 0.9 * queued["matmul"].device_ns


@pytest.mark.parametrize(
    ("options", "complaint"),
    [((), "--profile needs --shapes-only"), (("--shapes-only",), "does not exist")],
)
def test_a_bad_profile_is_refused_before_the_job_starts(options, complaint, tmp_path):
    program = "--", "echo", "started"
    status, out, err = run_forked(("run", *options, "--profile", tmp_path / "none.csv", *program))
    assert status == 2
    assert complaint in err
    assert not out
