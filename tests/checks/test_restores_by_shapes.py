"""The check of restores, on readings that a run by shapes would give."""

import pytest

from npu_async.checks.state.observations import Observation, Progress, Reading
from npu_async.checks.state.restores import StateCheck

MODEL, AVERAGE = 1, 2


def weights(holder, value, is_needed=True, **fields):
    return Reading("weights", 7, holder, value, f"weights {holder}", is_needed, **fields)


@pytest.mark.parametrize(
    ("write", "lost", "unchecked"),
    [
        ({"is_stamped": True}, [], ()),
        ({"is_updated": True}, ["weights 2"], ()),
        ({}, [], ("weights 2",)),
    ],
)
def test_only_a_stamped_copy_makes_up_for_weights_that_were_not_restored(write, lost, unchecked):
    check = StateCheck(())

    def see(attempt, moment, *readings):
        check.see(0, attempt, Observation(moment, 0, list(readings), Progress({}, False, 0)))

    see(0, "step", weights(MODEL, 10), weights(AVERAGE, 10))
    for moment in ("stepped", "saved", "step"):
        see(0, moment, weights(MODEL, 11), weights(AVERAGE, 11))
    check.note_fault()
    forgotten = weights(AVERAGE, 99, is_needed=False)
    see(1, "step", weights(MODEL, 11), forgotten)
    see(1, "stepped", weights(MODEL, 12), forgotten)
    see(1, "step", weights(MODEL, 12), weights(AVERAGE, 50, unknown=1, **write))
    [resume] = check.conclude(has_ended_well=True).resumes
    assert [loss.label for loss in resume.lost] == lost
    assert resume.untraced == unchecked
