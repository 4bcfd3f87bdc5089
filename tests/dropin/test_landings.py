"""A fault's error and the stop after it land at the same place on every run."""

import re
from typing import NamedTuple

import pytest
from example_edits import edited
from jobs import case, faults
from support import ROOT

import npu_async as npu

TRAIN = ROOT / "docs/examples/train.py"
SYNCHRONIZE = "torch.npu.synchronize()"


class Report(NamedTuple):
    """What the example prints when one of its ranks meets an error."""

    rank: int
    step: int
    error: str


@pytest.fixture
def running_ahead(tmp_path):
    """Give the example without its syncs and its lock, so that a stop can land anywhere."""
    no_lock = {"with self.trainer.updating": "if True"}
    return edited(TRAIN, tmp_path / "ahead.py", no_lock, without_lines=SYNCHRONIZE)


def landed(done):
    """Return, by rank, how many ops its host had issued past the fault's point."""
    return {event.rank: event.ops for event in done.log.find("fault.landed")}


def reports(done):
    """Return the example's reports of errors, by rank."""
    found = re.findall(r"^rank (\d+), step (\d+): (.*)", done.err, re.MULTILINE)
    return sorted(Report(int(rank), int(step), error) for rank, step, error in found)


@pytest.mark.slow
@pytest.mark.faults_between_processes
@pytest.mark.parametrize(
    ("spec", "status", "ops", "steps"),
    [
        ("uce:rank=1,step=3,target=temp", 0, {1: 0}, [5, 3, 5]),
        ("ecc:rank=1,step=3,target=param,landing=2/7/4", 1, {0: 7, 1: 2, 2: 4}, [3, 3, 3]),
        ("link:rank=2,collective=7,seconds=0.005,landing=0/0", 0, {0: 0, 1: 0, 2: 0}, [4, 4, 4]),
    ],
)
def test_a_script_that_runs_ahead_repeats(job, running_ahead, spec, status, ops, steps):
    words = "--nproc", 3, *faults(spec), running_ahead
    first, again = job(*words, status=status), job(*words, status=status)
    assert reports(first) == reports(again)
    assert landed(first) == landed(again)
    assert ops.items() <= landed(first).items()
    assert [report.step for report in reports(first)] == steps


@pytest.mark.slow
@pytest.mark.faults_between_processes
def test_word_of_an_error_does_not_overtake_a_slow_peer(job, tmp_path):
    """The peer's monitor would otherwise take the lock first, and stop it a step sooner."""
    update = "            with self.updating:  # no stop"
    delay = (
        "            if RANK == 0 and self.step == 1:\n"
        "                [n for n in range(5_000_000) if n < 0]\n"
    )
    script = edited(
        TRAIN, tmp_path / "slow_peer.py", {update: delay + update}, without_lines=SYNCHRONIZE
    )
    done = job("--nproc", 3, *faults("ecc:rank=1,collective=5,target=temp"), script)
    assert [report.step for report in reports(done)] == [3, 2, 3]


@pytest.mark.slow
def test_a_blocked_helper_thread_does_not_hasten_the_stop(job):
    words = "--nproc", 2, *faults("ecc:rank=0,op=30,landing=0/200")
    assert landed(job(*words, *case("verdicts", "goes_on_beside_a_helper"))) == {0: 0, 1: 200}


@pytest.mark.slow
def test_the_seed_chooses_the_landing(job):
    words = "--nproc", 2, *faults("uce:rank=1,collective=5,target=temp"), TRAIN
    assert landed(job("--seed", 0, *words)) != landed(job("--seed", 2, *words))


@pytest.mark.slow
def test_a_host_that_holds_a_lock_which_the_stop_needs_is_let_go_with_a_note(job):
    done = job("--nproc", 2, *faults("uce:rank=1,step=3,target=temp,landing=0/2"), TRAIN)
    [reached] = done.log.find("limit.reached", limit="landing_hold")
    assert reached.rank == 0
    assert reached.decided.startswith("its host was not held")
    assert landed(done) == {1: 0}


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("step=1,landing=3", "for the faulty rank and then for the others"),
        ("step=1,landing=0/soon", "landing must be"),
        ("at=1,landing=0/late", "counts from an op, collective or step, not at"),
    ],
)
def test_a_landing_that_cannot_be_held_is_refused(rest, message):
    with pytest.raises(npu.InputError, match=message):
        npu.Fault.parse(f"uce:rank=0,{rest}")
