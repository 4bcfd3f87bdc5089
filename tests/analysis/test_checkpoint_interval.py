"""The best interval between checkpoints, against a simulation of failures and at its edges."""

import math
import random
from dataclasses import replace

import pytest

from npu_async.analysis.plan.checkpoint_wording import checkpoint_fields, checkpoint_lines
from npu_async.analysis.plan.checkpoints import Ranged, advise
from npu_async.analysis.plan.interval import FailureModel
from npu_async.analysis.plan.whole_job import CheckpointSize
from npu_async.events.training import longest_hang_timeout
from npu_async.settings.failures import ClusterFigures

RESTARTING = FailureModel(step=10, save=120, between_failures=3000, detect=200, restart=300)
REPAIRING = replace(RESTARTING, repair=40, repaired_share=0.5)
SIZE = CheckpointSize(27 * 10**9, 54 * 10**9, least=81 * 10**9, has_replica=False)
STEP = Ranged(2.0, 1.5, 3.0)


def simulated_share(model, steps, intervals=20_000):
    """Run a job through random failures, and return the share of its time that was useful."""
    chance, clock = random.Random(0), 0.0

    def survives(seconds):
        """Spend so long, with pauses for repairs, unless a failure needs a restart first."""
        nonlocal clock
        while (until_failure := chance.expovariate(1 / model.between_failures)) < seconds:
            clock += until_failure + model.detect
            if chance.random() >= model.repaired_share:
                return False
            clock += model.repair
            seconds -= until_failure
        clock += seconds
        return True

    for _ in range(intervals):
        while not survives(steps * model.step + model.save):
            while not survives(model.restart):
                pass
    return intervals * steps * model.step / clock


@pytest.mark.parametrize("model", [RESTARTING, REPAIRING, replace(RESTARTING, save=4000)])
def test_the_share_is_a_simulated_jobs_and_no_other_interval_does_better(model):
    best = model.best_interval()
    simulated = simulated_share(model, best.steps)
    assert best.useful_share == pytest.approx(simulated, rel=0.015)
    assert simulated_share(model, best.steps // 2) < simulated
    assert simulated_share(model, best.steps * 2) < simulated
    assert best.steps == max(range(1, 1000), key=model.useful_share)


def test_with_rare_failures_the_interval_is_youngs():
    model = replace(RESTARTING, step=0.01, between_failures=1e9)
    assert model.best_interval().seconds == pytest.approx(math.sqrt(2 * 120 * 1e9), rel=1e-3)


def test_a_save_that_is_nearly_free_comes_after_every_step():
    assert replace(RESTARTING, save=1e-6).best_interval().steps == 1


def test_each_range_holds_its_figure_and_repairs_in_place_lengthen_the_interval():
    advice = advise(STEP, 1024, SIZE, 1836, ClusterFigures())
    for figure in (*advice.restarting, *advice.in_place):
        assert figure.low < figure.value < figure.high
    assert advice.in_place.seconds.value > advice.restarting.seconds.value
    assert advice.in_place.useful_share.value > advice.restarting.useful_share.value
    fields = checkpoint_fields(advice)
    assert fields["save_seconds"] == pytest.approx(81 / 2.7)
    assert fields["load_seconds"] == pytest.approx(81 / 4.8)
    assert fields["detect_seconds"] == pytest.approx(0.9 * 5 + 0.1 * 1836)
    text = "\n".join(checkpoint_lines(advice))
    assert "from Llama 3's GPU cluster" in text
    assert "a replica of all its state, which this job lacks" in text


def test_the_default_bandwidth_has_a_range_and_a_given_one_has_none():
    default = advise(STEP, 1024, SIZE, None, ClusterFigures())
    given = advise(STEP, 1024, SIZE, None, ClusterFigures(storage_bandwidth=2.7))
    assert default.write_bytes_per_second == pytest.approx((2.7e9, 1.35e9, 128 * 2.7e9))
    assert given.write_bytes_per_second == pytest.approx((2.7e9,) * 3)
    wide, narrow = default.restarting.seconds, given.restarting.seconds
    assert wide.low < narrow.low < narrow.high < wide.high
    assert "assume 1.35 to 345.6 GB/s" in "\n".join(checkpoint_lines(default))
    assert "ranges assume" not in "\n".join(checkpoint_lines(given))


def test_the_longest_hang_timeout_counts_and_an_endless_one_is_the_longest():
    assert longest_hang_timeout([3, 5]) == 5
    assert longest_hang_timeout([3, None]) is None
    assert longest_hang_timeout([]) is None


@pytest.mark.parametrize("bandwidth", [0.001, 1e-6])
def test_a_save_that_outlasts_the_time_between_failures_is_called_hopeless(bandwidth):
    advice = advise(STEP, 16_384, SIZE, None, ClusterFigures(storage_bandwidth=bandwidth))
    assert advice.restarting.useful_share.high < 0.01
    assert advice.restarting.seconds.value <= advice.likeliest.between_failures + STEP.value
    assert "would hardly advance" in "\n".join(checkpoint_lines(advice))


def test_a_size_can_be_given_where_none_was_found():
    assert advise(STEP, 1, None, None, ClusterFigures()) is None
    advice = advise(STEP, 1, None, None, ClusterFigures(checkpoint_size=1e-6, restart_seconds=0))
    assert checkpoint_fields(advice)["bytes"] == 1000
    assert checkpoint_fields(advice)["restart_seconds"] == 0
    assert "over 99.99% of the time is useful" in checkpoint_lines(advice)[0]
