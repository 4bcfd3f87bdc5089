"""The check of restores, on two ranks whose observations may arrive in any order."""

import pytest

from npu_async.checks.state.observations import Observation, Progress, Reading
from npu_async.checks.state.restores import StateCheck

LAST_STEP = 4
SHAPES = 7
NEVER_SEEN = 999


class Job:
    """Trains at a constant rate, which therefore fits every step."""

    def __init__(self, weights_at, keeps_first_rank=False):
        self.check, self.attempts = StateCheck(()), [0, 0]
        for step in range(LAST_STEP):
            for rank in (0, 1):
                self.take_step(rank, weights_at(rank, step), weights_at(rank, step + 1))
        self.check.note_fault()
        self.attempts = [0 if keeps_first_rank else 1, 1]

    def take_step(self, rank, before, after):
        for moment, value in (("step", before), ("stepped", after), ("saved", after)):
            self.observe(rank, moment, value)

    def observe(self, rank, moment, weights):
        readings = [
            Reading("weights", SHAPES, 1, weights, "the weights", is_needed=True),
            Reading("lr", SHAPES, 2, 1, "the rate", is_needed=True),
        ]
        stepping = SHAPES if moment == "step" else None
        seen = Observation(moment, 0, readings, Progress({}, False, 0), stepping)
        self.check.see(rank, self.attempts[rank], seen)

    def resume_of(self, rank):
        resumes = self.check.conclude(has_ended_well=True).resumes
        [resume] = [resume for resume in resumes if resume.rank == rank]
        return resume


def experts(rank, step):
    return 100 * rank + step


def replicas(rank, step):
    return step


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("saved_step", [2, LAST_STEP])
def test_a_rank_with_the_weights_of_another_is_placed_at_their_step(order, saved_step):
    job = Job(experts)
    for rank in order:
        job.take_step(rank, experts(0, saved_step), 500 + rank)
    resume = job.resume_of(1)
    assert resume.step == saved_step
    assert [loss.is_from_rank for loss in resume.lost] == [0]
    assert not resume.apart_from


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_both_ranks_are_named_when_each_has_the_weights_of_the_other(order):
    job = Job(experts)
    for rank in order:
        job.take_step(rank, experts(1 - rank, LAST_STEP), 500 + rank)
    for rank in order:
        assert [loss.is_from_rank for loss in job.resume_of(rank).lost] == [1 - rank]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("keeps_first_rank", [False, True])
def test_a_rank_is_not_placed_at_a_step_that_a_peer_has_taken_since(order, keeps_first_rank):
    job = Job(replicas, keeps_first_rank)
    for rank in order:
        job.take_step(rank, NEVER_SEEN if rank else LAST_STEP, 500 + rank)
    resume = job.resume_of(1)
    assert resume.step == LAST_STEP
    assert [loss.kind for loss in resume.lost] == ["weights"]


def test_a_rank_that_joins_late_may_take_the_state_that_a_peer_has_made_since():
    job = Job(replicas)
    for step in range(LAST_STEP, LAST_STEP + 2):
        job.take_step(0, step, step + 1)
    job.take_step(1, LAST_STEP + 2, LAST_STEP + 3)
    resume = job.resume_of(1)
    assert resume.step == LAST_STEP + 2
    assert not resume.lost


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("keeps_first_rank", [False, True])
def test_a_rank_that_joins_late_may_be_heard_before_its_donor(order, keeps_first_rank):
    job = Job(replicas, keeps_first_rank)
    job.observe(0, "step", LAST_STEP)
    job.observe(0, "stepped", 500)
    clamped = 501
    for rank in order:
        job.take_step(rank, clamped, 502)
    resume = job.resume_of(1)
    assert resume.step == LAST_STEP + 1
    assert not resume.lost
