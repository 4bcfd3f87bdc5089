"""A recovery gets the same verdict by shapes as with values, and is judged at full size."""

import pytest
from jobs import PROGRAMS, faults
from recovery_cases import BROKEN, CORRECT, KILL, WEIGHT

import npu_async as npu
from npu_async.analysis.explain.result import outcome_of

pytestmark = pytest.mark.slow
CASES = {case.name: case for case in (*BROKEN, *CORRECT)}
FULL_DEVICE = PROGRAMS / "full_device.py"


def widened(name, folder):
    """Return the words that run a recovery in which no weight is small enough to have values."""
    folder.mkdir()
    words = [word for word in CASES[name].words(folder) if word != "--compare"]
    return *words, "wide", "no-biases"


@pytest.mark.parametrize(
    "name", ["FromReplica", "ForgetsOptimizer", "RestoresFromDamagedCopy", "SavesPickle"]
)
def test_the_verdict_is_the_same_by_shapes_as_with_values(job, tmp_path, name):
    case, found = CASES[name], []
    for number, mode in enumerate([(), ("--shapes-only",)]):
        done = job(*mode, *widened(name, tmp_path / str(number)), status=case.status)
        found.append(npu.explain(done.path))
    with_values, by_shapes = found
    assert outcome_of(by_shapes) == outcome_of(with_values)
    assert [(finding.verdict, finding.culprits) for finding in by_shapes.findings] == [
        (finding.verdict, finding.culprits) for finding in with_values.findings
    ]
    assert (case.phrase or "not checked: the values of the weights") in str(by_shapes)


def test_a_comparison_by_shapes_does_not_call_a_run_recovered(job, tmp_path):
    done = job("--shapes-only", *CASES["Restarted"].words(tmp_path), "wide")
    found = npu.explain(done.path)
    assert outcome_of(found) == "back in service"
    assert found.same_as_fault_free is None
    assert "bit for bit" not in done.err
    assert "checked: the weights (0.weight and 3 more) and the state of the optimizer" in done.err


@pytest.mark.parametrize(("name", "status"), [("InTurn", 0), ("AllAtOnce", 1)])
def test_a_repair_that_needs_more_memory_than_is_left_fails(job, tmp_path, name, status):
    fault = faults("uce:rank=0,step=3,target=optimizer")
    done = job("--shapes-only", "--nproc=1", *fault, FULL_DEVICE, name, tmp_path, status=status)
    found = npu.explain(done.path)
    assert found.recovered is (status == 0)
    assert ("out of memory" in str(found)) is (status == 1)


def test_weights_that_were_loaded_are_told_from_a_fresh_start(job, tmp_path):
    program = PROGRAMS / "resumes_by_shapes.py", "OnlyWeights", tmp_path, "wide"
    done = job("--shapes-only", "--nproc=2", *KILL, *program, status=5)
    found = npu.explain(done.path).findings[-1]
    assert found.culprits == [0, 1]
    assert found.summary.endswith("without the state of the optimizer Adam")


def test_weights_that_were_never_loaded_fail_the_run(job, tmp_path):
    program = PROGRAMS / "resumes_by_shapes.py", "WrongPrefix", tmp_path, "wide", "no-biases"
    done = job("--shapes-only", "--nproc=2", *KILL, *program, status=5)
    found = npu.explain(done.path).findings[-1]
    assert found.culprits == [0, 1]
    assert found.summary.endswith("without the weights (module.0.weight and 1 more)")
    assert "not checked: whether" not in done.err


def test_weights_that_were_loaded_by_any_way_are_not_taken_for_fresh_ones(job, tmp_path):
    program = PROGRAMS / "resumes_by_shapes.py", "EachWay", tmp_path, "wide", "no-biases"
    done = job("--shapes-only", "--nproc=2", *KILL, *program)
    resumed = "step counts, learning rates and known values resumed as they were after step"
    assert resumed in done.err
    assert "not checked: whether ranks 0-1 restored the weights" in done.err


def test_a_repair_that_no_op_shows_raises_no_alarm_and_is_listed_as_not_checked(job, tmp_path):
    program = PROGRAMS / "resumes_by_shapes.py", "OverGloo", tmp_path, "wide"
    done = job("--shapes-only", "--nproc=2", *WEIGHT, *program)
    assert "not checked: where damage went once it had left torch" in done.err
    assert "not checked: whether ranks 0-1 restored the weights" in done.err
