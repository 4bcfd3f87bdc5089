"""A skip takes the program's own clocks and timers along, and says when a limit has decided."""

import pytest
from jobs import QUICK_SKIP, case, faults

from npu_async.settings.limits import SECOND

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2, *QUICK_SKIP)
NO_WATCHDOG = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}
LONG = 900


def limits_reached(done):
    return {event.limit for event in done.log.find("limit.reached")}


def test_every_kind_of_wait_ends_on_time_and_before_the_emulators_timer(job):
    done = job(*TWO, *case("timers", "waits_in_every_way"))
    assert done.log.find("host.raised") == []
    seconds = dict(line.split(": ") for line in done.out.splitlines())
    assert len(seconds) == 13
    assert {name: took for name, took in seconds.items() if not LONG <= float(took) < 1100} == {}


def test_a_wait_that_ends_just_before_the_emulators_timer_comes_first(job):
    done = job(*TWO, *case("timers", "waits_for", 1820), **NO_WATCHDOG)
    assert done.log.find("device.error") == []
    assert limits_reached(done) == set()


def test_a_wait_that_ends_after_the_emulators_timer_comes_too_late(job):
    done = job(*TWO, *case("timers", "waits_for", 1900), status=1, **NO_WATCHDOG)
    assert done.log.find("device.error")[0].code == 507048


@pytest.mark.parametrize("name", ["children_compute", "children_take_turns"])
def test_the_clock_does_not_skip_while_children_compute_one_after_another(job, name):
    done = job(*TWO, *case("timers", name))
    assert done.log.find("time.skipped") == []


def test_an_alarm_and_the_times_of_files_follow_the_clock(job, tmp_path):
    done = job(*TWO, *case("timers", "alarm_and_heartbeat", tmp_path))
    stale, fresh = map(float, done.out.split())
    assert stale == pytest.approx(LONG, abs=60)
    assert fresh == pytest.approx(0, abs=60)


def test_a_hang_beside_idle_helpers_ends_soon_and_says_that_polls_were_left_out(job):
    words = (*faults("hang:rank=1,collective=2"), *case("timers", "hangs_beside_idle_helpers"))
    done = job(*TWO, *words, status=1, **NO_WATCHDOG)
    assert done.log.find("device.error")[0].wall_ns < 60 * SECOND
    assert "every_poll" in limits_reached(done)
    assert done.log.find("run.start")[0].limits.skip_after == 0.5


@pytest.mark.faults_between_processes
def test_a_fault_waits_for_a_peer_that_sleeps_between_its_steps(job):
    fault = faults("ecc:rank=1,op=6,landing=0/2")
    done = job("--nproc", 2, *fault, *case("timers", "pauses_each_step", "sleeps", 0.5))
    assert done.log.find("fault.landed", rank=0)[0].ops == 2
    assert limits_reached(done) == set()


def test_a_peer_that_is_met_where_it_is_idle_is_logged(job):
    fault = faults("ecc:rank=1,op=6,landing=0/200")
    done = job("--nproc", 2, *fault, *case("timers", "pauses_each_step", "waits", 1.5))
    assert [event.rank for event in done.log.find("limit.reached", limit="landing_idle")] == [0]
