"""Who is blamed for a script's failure, and whether its recovery counts as one."""

import pytest
from culprits import explained
from example_edits import edited
from jobs import QUICK_SKIP, case, faults
from nodes import free_port, one_node
from support import ROOT

import npu_async as npu

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2, *QUICK_SKIP)
NO_WATCHDOG = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}


def blamed(done):
    """Return the verdict on a job, and its culprits."""
    found = explained(done.path)
    return found.verdict, found.culprits


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("sleeps", ()),
        ("polls", ("--skip-after", 1)),
        ("waits", QUICK_SKIP),
        ("runs a child", QUICK_SKIP),
    ],
)
def test_the_clock_waits_for_a_programs_own_timers(job, how, options):
    done = job("--nproc", 2, *options, *case("verdicts", "helper_receives", how))
    assert blamed(done) == ("ok", ())
    assert done.log.find("time.skipped", "host.raised") == []


def test_without_the_send_it_is_a_hang_that_names_both_threads(job):
    done = job("--nproc", 2, *case("verdicts", "helper_receives", "never sends"))
    text = str(explained(done.path))
    assert "deadlock" in text
    assert "in thread receiver" in text
    assert "thread MainThread was at" in text
    assert 5 <= done.log.find("time.skipped")[0].t_ns / 1e9 < 9


@pytest.mark.parametrize(
    ("words", "phrases"),
    [
        (("sets_an_unseen_device", 2), ["107001", "no npu:3 (ASCEND_RT_VISIBLE_DEVICES=4,5)"]),
        (("fails_early", "exits"), ["rank 1 exited with status 3 before it used a device"]),
    ],
)
def test_a_rank_that_fails_early_under_torchrun_is_an_error(job, words, phrases):
    torchrun = ("--", "torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1")
    with one_node() as node:
        program = "--master-port", free_port(), *case("verdicts", *words)
        done = job(*torchrun, *program, status=1, node=node, ASCEND_RT_VISIBLE_DEVICES="4,5")
    assert blamed(done) == ("error", (1,))
    assert [phrase for phrase in phrases if phrase not in str(explained(done.path))] == []


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ((*TWO, *case("verdicts", "fails_early", "raises")), 1, "raised KeyError: 'config' before"),
        (case("verdicts", "spawned_rank_fails_early", free_port()), 1, "raised KeyError"),
        ((*TWO, *case("verdicts", "forgets_set_device")), 1, "torch.npu.set_device"),
        ((*TWO, *case("verdicts", "exits_with_an_error")), 3, "rank 1 exited with status 3"),
    ],
    ids=["early", "spawned", "same device", "exit"],
)
def test_the_rank_that_failed_is_to_blame(job, words, status, phrase):
    done = job(*words, status=status)
    assert blamed(done) == ("error", (1,))
    assert phrase in str(explained(done.path))


@pytest.mark.parametrize("is_status_known", [True, False], ids=["nproc", "another launcher"])
def test_a_rank_that_came_is_not_missed_when_a_signal_takes_its_peers_events(job, is_status_known):
    done = job(*TWO, *case("verdicts", "exits_with_an_error"), status=3)
    events = [
        event
        for event in done.log
        if (event.event, event.rank) != ("work.ended", 0)
        and (is_status_known or event.event != "rank.failed")
    ]
    text = str(npu.explain(events))
    assert ("rank 1 exited with status 3" if is_status_known else "rank 1 had exited") in text
    assert "did not come" not in text


@pytest.mark.parametrize(("how", "deaths"), [("returns", []), ("raises", ["exception"])])
def test_a_process_that_has_ended_is_not_lost_as_well(job, how, deaths):
    done = job("--nproc", 1, *case("verdicts", "is_killed_in_the_exit_hook", how), status=137)
    assert [event.reason for event in done.log.find("rank.died")] == deaths


@pytest.mark.faults_between_processes
@pytest.mark.parametrize("pause", [0.01, 1.5])
def test_a_signal_from_outside_is_blamed_on_the_rank_that_got_it(job, pause):
    done = job("--nproc", 2, *case("verdicts", "is_killed_from_outside", pause), status=137)
    assert blamed(done) == ("dead", (1,))


@pytest.mark.parametrize(("ranks", "which"), [(4, "used"), (4, "new"), (2, "new")])
def test_the_rank_on_another_group_is_the_odd_one_out(job, ranks, which):
    program = case("verdicts", "calls_on_another_group", which)
    done = job("--nproc", ranks, *QUICK_SKIP, *program, status=1, **NO_WATCHDOG)
    assert explained(done.path).culprits == (ranks - 1,)


def test_every_round_is_shown_after_why_the_job_ended(job, tmp_path):
    three_recoveries = {"MAX_RECOVERIES = 8, 16, 8": "MAX_RECOVERIES = 8, 16, 3"}
    script = edited(ROOT / "docs/examples/train.py", tmp_path / "train.py", three_recoveries)
    words = "--nproc", 2, *faults("link:rank=1,collective=6"), script
    found = explained(job(*words, status=1).path)
    assert [finding.verdict for finding in found.findings] == ["link-fault"] * 4
    for finding in found.findings[:3]:
        assert "restarted" in [step.what for step in finding.chain]
    _verdict, ending, *_findings = found.lines()
    assert ending.startswith("ended: rank 1 raised HCCS LINK ERROR")
    assert ending.endswith("after 3 device restarts; each time the same fault came back")


@pytest.mark.parametrize(
    ("repair", "target", "phrases"),
    [
        ("nothing", "param", ["on rank 1 reached the final state", "was not overwritten"]),
        ("nothing", "temp", ["different steps: rank 1 from step 2, rank 0 from step 3"]),
        ("weights", "temp", ["(momentum_buffer) came from step 2", "state was not restored"]),
        ("from the damaged", "param", ["on rank 1 reached the final state", "broadcast"]),
        ("no shards", "optimizer", ["momentum_buffer on rank 1 reached the final state"]),
    ],
)
def test_a_recovery_with_wrong_weights_is_none(job, repair, target, phrases):
    fault = faults(f"uce:rank=1,step=3,target={target}")
    done = job(*TWO, *fault, *case("verdicts", "repairs", repair), status=5, **NO_WATCHDOG)
    found = explained(done.path)
    assert found.verdict == "device-fault"
    assert found.culprits == (1,)
    assert found.recovered is False
    assert [phrase for phrase in phrases if phrase not in str(found)] == []
    assert "ended: with no error, after 1 device restart, but" in done.err


def test_damage_in_a_checkpoint_is_found(job, tmp_path):
    words = *TWO, *faults("uce:rank=1,step=3,target=param")
    done = job(*words, *case("verdicts", "repairs", "nothing", tmp_path), status=5, **NO_WATCHDOG)
    assert "reached a checkpoint at " in str(explained(done.path))


@pytest.mark.parametrize("repair", ["all", "shards"])
def test_a_whole_repair_raises_no_alarm(job, repair):
    words = *TWO, *faults("uce:rank=1,step=3,target=param"), *case("verdicts", "repairs", repair)
    assert explained(job(*words, **NO_WATCHDOG).path).recovered


@pytest.mark.parametrize(("step", "status"), [(2, 0), (5, 5)])
def test_a_bitflip_counts_unless_the_program_rolls_back(job, step, status):
    fault = faults(f"bitflip:rank=0,step={step},target=param")
    done = job(*fault, *case("verdicts", "rolls_back"), status=status)
    assert npu.explain(done.path).verdict == ("corrupted" if status else "ok")


@pytest.mark.parametrize("how", ["surrogate", "huge", "unprintable"])
def test_any_exception_is_logged_as_the_programs(job, how):
    done = job(*case("verdicts", "raises_oddly", how), status=1)
    assert blamed(done) == ("error", (0,))
    assert done.path.stat().st_size < 100_000


def test_a_traceback_has_only_the_programs_frames(job):
    done = job(*faults("uce:rank=0,op=2"), *case("verdicts", "meets_a_device_error"), status=1)
    assert "in meets_a_device_error" in done.err
    assert "/npu_async/" not in done.err
