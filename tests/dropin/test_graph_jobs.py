"""Graphs in whole jobs: their collectives, their faults, and what `explain` says of them."""

import pytest
from culprits import explained
from jobs import PROGRAMS, QUICK_SKIP, case, faults

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2, *QUICK_SKIP)
ONE = ("--nproc", 1, *QUICK_SKIP)


def line_at(source):
    return (PROGRAMS / "graphs.py").read_text().splitlines()[int(source.rpartition(":")[2]) - 1]


@pytest.mark.parametrize("options", [(), ("--shapes-only",)])
def test_collectives_run_in_each_replay_and_not_in_the_capture(job, options):
    log = job(*TWO, *options, *case("graphs", "collectives")).log
    replayed = [call.name for call in log.find("call.collective", rank=0) if call.replay_of]
    assert replayed == ["all_gather_into_tensor", "all_reduce"] * 2


def test_a_replay_hangs_until_hccl_gives_up_since_no_watchdog_knows_of_it(job):
    hang = faults("hang:rank=1,collective=1")
    done = job(*TWO, *hang, *case("graphs", "replays_a_sum"), status=1)
    assert "EI0002" in done.log.find("host.raised", rank=0)[0].error
    assert not done.log.find("watchdog.timeout")
    (finding,) = explained(done.path).findings
    assert finding.culprits == [1]
    assert finding.timer.setting == "HCCL_EXEC_TIMEOUT"


def test_a_fault_strikes_within_a_replay_and_the_graph_outlives_the_recovery(job):
    fault = faults("suspect-remote:rank=1,collective=2")
    log = job(*TWO, *fault, *case("graphs", "recovers_from_a_fault_in_a_replay")).log
    assert log.find("host.raised", rank=1)[0].call == "synchronize"


def test_a_replay_from_reused_memory_fails_the_run_and_names_both_lines(job):
    done = job(*ONE, *case("graphs", "moves_a_weight", "reused"), status=4)
    assert done.out == "[nan, nan]\n"
    (race,) = explained(done.path).findings
    captured, freed = map(line_at, race.sources)
    assert "layer(x)" in captured
    assert "layer.weight.data = fresh" in freed


def test_races_are_found_within_and_between_replays(job):
    log = job(*ONE, *case("graphs", "races"), status=4).log
    pairs = [(race.first.name, race.second.name) for race in log.find("call.race")]
    assert pairs == [
        ("mul", "sum"),
        ("all_reduce", "add"),
        ("fill_", "fill_"),
        ("sin", ""),
        ("exp", "zero_"),
    ]


def test_a_replay_from_memory_that_is_only_freed_is_right_and_gets_a_note(job):
    done = job(*ONE, *case("graphs", "moves_a_weight", "cached"))
    assert done.out == "[4.0, 4.0]\n"
    assert "right only until freed memory is reused" in done.err


def test_a_replay_waits_for_an_external_event_that_is_never_recorded(job):
    done = job(*ONE, *case("graphs", "forgets_to_record"), status=1)
    assert "error code is 107020" in done.err
    assert "an ExternalEvent that nothing has recorded" in done.err


def test_a_program_may_end_within_a_capture(job):
    assert "107027" in job(*ONE, *case("graphs", "exits_within_a_capture")).err


def test_the_second_level_of_the_task_queue_forbids_a_capture(job):
    job(*ONE, *case("graphs", "captures_with_the_second_queue_level"), TASK_QUEUE_ENABLE="2")


@pytest.mark.parametrize(("does", "trigger"), [("trains", "step"), ("infers", "forward")])
def test_each_replay_is_a_step(job, does, trigger):
    fault = faults(f"aicore:rank=0,{trigger}=3")
    done = job(*ONE, *fault, *case("graphs", f"{does}_in_a_graph"), status=1)
    assert done.out.splitlines() == ["step 1", "step 2"]


def test_a_sleeping_pool_keeps_its_addresses_and_nothing_else(job):
    job(*ONE, *case("graphs", "sleeps"))
