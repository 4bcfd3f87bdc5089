"""The plan that a program's processes read, and the result that they give back."""

import pytest

from npu_async.faults.fault import Fault
from npu_async.faults.result import FinalPart
from npu_async.faults.trial import VARIABLE, Plan, Trial

SPEC = "uce:rank=2,op=1"


@pytest.fixture
def trial(tmp_path, monkeypatch):
    plan = Plan(faults=(SPEC,), check_races=False, wants_result=True, unchecked=("lr",))
    made = Trial.create(tmp_path, plan)
    monkeypatch.setenv(VARIABLE, str(made.path))
    return made


def test_a_process_finds_the_plan_until_the_trial_is_over(trial):
    trial.record_error("KeyError: 1")
    assert Trial.current() == trial
    trial.path.unlink()
    assert Trial.current() is None


def test_only_the_first_cluster_that_is_large_enough_gets_the_faults(trial):
    assert trial.claim(ranks=2) is None
    assert trial.claim(ranks=3) == [Fault.parse(SPEC)]
    assert Trial.current().claim(ranks=3) is None


def test_a_ranks_later_state_replaces_its_earlier_and_a_torn_record_is_passed_over(trial):
    earlier, later = (FinalPart(0, digest, "weights", is_needed=True) for digest in "ab")
    trial.record_parts(0, [earlier])
    with trial.path.open("ab") as file:
        file.write(b'\n{"type":"_FinalSt')
    trial.record_parts(0, [later])
    assert trial.result().parts == (later,)


def test_the_digests_that_scenarios_of_version_1_expect_never_change(trial):
    for rank in range(11):
        trial.record_parameters(rank, [rank])
    assert trial.result().first_version == "v1-34624a01da5c72eb"
    trial.record_returned("ranks", [1])
    trial.record_returned("main", 2)
    assert trial.result().first_version == "v1-ea13493b412c9ff6"
