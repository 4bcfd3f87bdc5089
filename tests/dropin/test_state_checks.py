"""A script's broken recovery fails and a correct one passes. The verdict benchmark has more."""

import json
import os

import pytest
from jobs import run_forked
from recovery_cases import BROKEN, CORRECT, KILL, PROGRAMS

import npu_async as npu
from npu_async.analysis.explain.result import outcome_of

pytestmark = pytest.mark.slow
CASES = {case.name: case for case in (*BROKEN, *CORRECT)}
# One for each way in which a check reaches its answer.
SAMPLE = """
ForgetsSchedule ForgetsBuffers ForgetsAverage SavesOnlyFirstExperts RestoresOnlyTrainable
StepsWithOldGradients RestoresFromDamagedCopy RepairsFromDamagedReplica SavesSafetensors SavesPickle
RollsBackAllButPlainAverage UnevenInputs LocalSteps ShiftedSchedule FullySharded Rebuilding
ThroughNumpy FlatGradients SkipsWithinTheKernel Unseeded SavesInAChild LoadsOneLayer StrictSchedule
ForgetsAverageOfOneEpoch ForgetsAverageByHand ForgetsTargetNetwork ForgetsScheduleOfOneEpoch
EvaluatesACopy ForgetsScaler ForgetsOneOfTwoAdams WarmsUpAgain LoadsOntoTheDevice
""".split()


def broken(name, folder):
    """Return the words that run a broken recovery under a kill."""
    return "--nproc=2", *KILL, PROGRAMS / "broken_recoveries.py", name, folder


@pytest.mark.parametrize("name", SAMPLE)
def test_the_verdict_with_default_options(job, tmp_path, name):
    case = CASES[name]
    found = npu.explain(job(*case.words(tmp_path), status=case.status).path)
    assert (case.phrase or "not checked: whether the result") in str(found)
    assert outcome_of(found) != "recovered"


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


def test_a_comparison_has_the_tensors_that_are_carried_and_names_the_others(job, tmp_path):
    found = npu.explain(job(*CASES["CarriesTensors"].words(tmp_path)).path)
    assert "the same holds for `self.averages`" in found.checked
    [left_out] = found.unchecked
    assert all(f"`self.{name}`" in left_out for name in ("early", "total", "losses", "batches"))
    lost = npu.explain(job(*CASES["ForgetsPlainAverage"].words(tmp_path), status=5).path)
    assert lost.findings[-1].details == ["`self.averages` on ranks 0-1"]


def test_without_a_comparison_a_plain_average_is_said_to_be_unchecked(job, tmp_path):
    done = job(*broken("ForgetsPlainAverage", tmp_path))
    assert "not checked: whether tensors that no module or optimizer holds" in done.err


def test_a_scaler_that_is_left_unchecked_still_fails_a_comparison(job):
    done = job("--compare", "--unchecked=scaler", *broken("ForgetsScaler", "{tmp}"), status=5)
    _, compared = npu.explain(done.path).findings
    assert compared.details == ["the scale of GradScaler on ranks 0-1"]


def test_a_scaler_may_live_through_a_rollback(job, tmp_path):
    harmless = "--fault=delay:rank=1,step=4,seconds=0.01"
    done = job(
        "--nproc=2", harmless, PROGRAMS / "correct_recoveries.py", "KeepsItsScaler", tmp_path
    )
    assert "not restored: the scale of GradScaler on ranks 0-1, which was not rolled" in done.err


def test_a_hang_is_put_down_to_ranks_that_resumed_from_different_steps(job, tmp_path):
    done = job("--skip-after=0.5", *broken("HangsAfterOwnStep", tmp_path), status=1)
    assert "resumed from different steps: rank 1 from step 3, rank 0 from step 4" in done.err
    found = npu.explain(done.path)
    assert [finding.verdict for finding in found.findings[:2]] == ["dead", "corrupted"]
    assert found.checked == ()


def test_the_headline_has_the_culprits_of_its_verdict_and_the_outcome(job, tmp_path):
    done = job(*broken("ForgetsOptimizer", tmp_path), status=5)
    headline = "dead, caused by rank 1; corrupted, not recovered"
    assert f"verdict: {headline}\n" in done.err
    assert npu.explain(done.path).culprits == (0, 1)
    page = tmp_path / "page.html"
    _, out, _ = run_forked(("report", done.path, "-o", page))
    assert out.endswith(f"the verdict is {headline}\n")
    assert "dead, rank 1: corrupted, not recovered" in page.read_text().replace("\xa0", " ")


def test_a_folder_and_a_port_are_filled_in_without_a_comparison(job, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os, sys; print(*sys.argv[1:], len(os.listdir(sys.argv[1])))")
    folder, port, files = job(script, "{tmp}", "{port}").out.split()
    assert (port.isdigit(), files) == (True, "0")
    assert not os.path.exists(folder)


def test_an_unseeded_program_cannot_be_compared(tmp_path):
    words = "run", "--compare", *CASES["Unseeded"].words(tmp_path)
    status, _, err = run_forked(words)
    assert status == 2
    assert "seed the program" in err
