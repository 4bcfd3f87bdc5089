"""A script's broken recovery fails and a correct one passes. The verdict benchmark has more."""

import json

import pytest
from jobs import run_forked
from recovery_cases import BROKEN, CORRECT, KILL, PROGRAMS

import npu_async as npu

pytestmark = pytest.mark.slow
CASES = {case.name: case for case in (*BROKEN, *CORRECT)}
# One for each way in which a check reaches its answer.
SAMPLE = """
ForgetsSchedule ForgetsBuffers ForgetsAverage SavesOnlyFirstExperts RestoresOnlyTrainable
StepsWithOldGradients RestoresFromDamagedCopy RepairsFromDamagedReplica SavesSafetensors SavesPickle
RollsBackAllButPlainAverage UnevenInputs LocalSteps ShiftedSchedule FullySharded Rebuilding
ThroughNumpy FlatGradients SkipsWithinTheKernel Unseeded SavesInAChild LoadsOneLayer StrictSchedule
""".split()


def broken(name, folder):
    """Return the words that run a broken recovery under a kill."""
    return "--nproc=2", *KILL, PROGRAMS / "broken_recoveries.py", name, folder


@pytest.mark.parametrize("name", SAMPLE)
def test_the_verdict_with_default_options(job, tmp_path, name):
    case = CASES[name]
    found = npu.explain(job(*case.words(tmp_path), status=case.status).path)
    assert (case.phrase or "not checked: whether the result") in str(found)
    assert found.outcome != "recovered"


def test_a_job_can_say_that_it_drops_its_optimizer_state(job, tmp_path):
    done = job("--unchecked", "optimizer", *broken("ForgetsOptimizer", tmp_path))
    assert "not checked: optimizer, as the job has asked" in done.err


def test_a_lost_random_state_is_reported_and_fails_only_a_comparison(job, tmp_path):
    done = job(*broken("ForgetsRandomState", tmp_path))
    assert "not restored: the random state of the NPU on ranks 0-1" in done.err
    assert "recovered" not in done.err
    compared = job("--compare", *broken("ForgetsRandomState", "{tmp}"), status=5)
    found = npu.explain(compared.path)
    assert found.same_as_fault_free is False
    assert not found.recovered
    assert "the weights (0.weight and 3 more) on ranks 0-1" in found.findings[-1].details


def test_only_a_comparison_calls_a_run_recovered(job, tmp_path):
    done = job("--json", *CASES["WithDropout"].words(tmp_path))
    assert json.loads(done.out.splitlines()[-1])["same_as_fault_free"] is True
    assert str(npu.explain(done.path)).startswith("verdict: dead, caused by rank 1; recovered\n")


def test_an_unseeded_program_cannot_be_compared(tmp_path):
    words = "run", "--compare", *CASES["Unseeded"].words(tmp_path)
    status, _, err = run_forked(words, tmp_path / "output")
    assert status == 2
    assert "seed the program" in err
