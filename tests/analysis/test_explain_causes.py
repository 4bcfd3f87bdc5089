"""Which cause comes first, and what is said of a script's processes, in logs built from events."""

import asyncio
import contextlib
import pickle

import msgspec
import pytest
from support import SECOND, TESTS, one_all_reduce

import npu_async as npu
from npu_async.analysis.explain import Explainer, why_it_may_not_repeat
from npu_async.analysis.explain.history import HistoryReader
from npu_async.analysis.explain.waits import wait_graph
from npu_async.events import derived, inputs
from npu_async.events.base import FORMAT, RunSettings, RunStart

TIMED_OUT = inputs.RunAbort("the run passed --timeout")
WORKER_RAISED = derived.ProcessRaised("Process-1", "KeyError: 'label'", "data.py:7", rank=1)
LIMIT = derived.LimitReached("rest", 0.3, "rank 1 was stopped while it computed")


def script_log(*events, status, ranks=2):
    """Return a script's log in which the ranks start, and then an event comes each second."""
    starts = [
        of_rank(rank, event)
        for rank in range(ranks)
        for event in (
            inputs.ProcessStart("node", {}, 0),
            inputs.NewGroup(tuple(range(ranks)), 1800 * SECOND, group="0"),
        )
    ]
    header = RunStart(FORMAT, 0, RunSettings(ranks, "", 0, "paced", {}))
    return [
        msgspec.structs.replace(event, seq=seq, t_ns=seq * SECOND)
        for seq, event in enumerate([header, *starts, *events, inputs.RunClose(status)])
    ]


def of_rank(rank, event):
    """Return a copy of an event that belongs to this rank's first process."""
    return msgspec.structs.replace(event, rank=rank, attempt=0)


def raises(rank, error):
    """Return the event of a rank's uncaught exception."""
    return of_rank(rank, inputs.ProgramEnd(error, source="train.py:9"))


def waits_in_all_reduce(rank, group="0"):
    """Yield the events of an all-reduce that starts and never ends."""
    yield of_rank(rank, inputs.Collective(1, "all_reduce", group=group))
    yield of_rank(rank, derived.WorkStarted(1, 1, group=group))


def stood_at(rank, frame, idle_seconds=98.0):
    """Return the event that says where a rank's main thread stood at a timeout."""
    return derived.Stacks({"MainThread": (frame, "train.py:50 in main")}, idle_seconds, rank=rank)


def short_form(log):
    return npu.explain(log).lines(short=True)


def test_a_workers_exception_comes_before_the_error_that_it_gives_its_rank():
    log = script_log(WORKER_RAISED, raises(1, "RuntimeError: a worker has exited"), status=1)
    first, second = npu.explain(log).findings
    assert first.summary == "process Process-1 of rank 1 raised KeyError: 'label'"
    assert first.sources == ["data.py:7"]
    assert "a worker has exited" in second.summary


def test_a_workers_exception_comes_before_a_wait_that_began_earlier():
    log = script_log(*waits_in_all_reduce(0), WORKER_RAISED, TIMED_OUT, status=124)
    assert [finding.verdict for finding in npu.explain(log).findings] == ["error", "late"]


def test_a_workers_exception_is_only_a_note_if_the_job_ends_well():
    found = npu.explain(script_log(WORKER_RAISED, status=0))
    assert found.verdict == "ok"
    assert found.notes == ("process Process-1 of rank 1 raised KeyError: 'label' at data.py:7",)


@pytest.mark.parametrize(
    "failure", [raises(0, "ValueError: shape"), derived.FailedEarly(1, "ValueError: shape", rank=0)]
)
def test_a_launchers_exception_that_reports_a_failure_is_no_second_cause(failure):
    reported = derived.ProcessRaised("torchrun", "ChildFailedError")
    [finding] = npu.explain(script_log(failure, reported, status=1)).findings
    assert "ValueError: shape" in finding.summary


def test_workers_that_raise_alike_share_a_finding():
    other = msgspec.structs.replace(WORKER_RAISED, rank=0)
    [finding] = npu.explain(script_log(WORKER_RAISED, other, status=1)).findings
    assert finding.culprits == [0, 1]


def test_an_exception_before_any_device_op_has_its_line_and_the_setting_behind_it():
    setting = derived.Notice("ASCEND_RT_VISIBLE_DEVICES= leaves no device", rank=0)
    raised = derived.ProcessRaised("MainProcess", "RuntimeError: no device", "train.py:3")
    [finding] = npu.explain(script_log(setting, raised, status=1, ranks=0)).findings
    assert finding.details == ["raised at train.py:3", setting.text]


def test_a_notice_that_comes_after_an_exception_is_not_behind_it():
    log = script_log(raises(0, "KeyError"), derived.Notice("later", rank=0), status=1)
    assert npu.explain(log).findings[0].details == ["raised at train.py:9"]


def test_the_short_form_says_where_the_ranks_stood_although_none_is_to_blame():
    stacks = [stood_at(rank, "tft.py:4 in shut_down", 98.0 + rank) for rank in (0, 1)]
    log = script_log(*stacks, stood_at(2, "io.py:8 in save", 99.0), TIMED_OUT, status=124, ranks=3)
    assert npu.explain(log).culprits == ()
    assert short_form(log)[-3:] == [
        "when the run was ended, no rank had made a device call for 98.0 s",
        "  ranks 0-1: thread MainThread was at tft.py:4 in shut_down, from train.py:50 in main",
        "  rank 2: thread MainThread was at io.py:8 in save, from train.py:50 in main",
    ]


def test_the_short_form_has_the_stacks_after_more_findings_than_it_shows():
    faults = [of_rank(0, derived.DeviceFailed(507053, "UCE ERROR"))] * 3
    log = script_log(*faults, stood_at(0, "tft.py:4 in shut_down"), TIMED_OUT, status=124)
    assert "tft.py:4 in shut_down" in short_form(log)[-2]


def test_a_rank_that_gave_no_stacks_is_not_called_idle():
    log = script_log(stood_at(0, "train.py:4 in step"), TIMED_OUT, status=124)
    assert npu.explain(log).stacks[0].endswith("rank 0 had made no device call for 98.0 s")


def test_ranks_that_never_used_a_device_have_stacks_too():
    log = script_log(stood_at(0, "data.py:4 in load", None), TIMED_OUT, status=124, ranks=0)
    assert npu.explain(log).stacks[0].endswith("no rank had made a device call yet")


def test_a_limit_that_decided_something_is_told_once():
    assert why_it_may_not_repeat(script_log(LIMIT, LIMIT, status=0)) == [
        "this run may not repeat: rank 1 was stopped while it computed "
        "(the limit `rest` is 0.3 s of real time)"
    ]


def test_such_a_limit_is_a_note_and_no_failure():
    found = npu.explain(script_log(of_rank(1, LIMIT), status=0))
    assert found.verdict == "ok"
    assert list(found.notes) == why_it_may_not_repeat([LIMIT])


def race(rank):
    """Launch two unordered writes to one tensor."""
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    side.launch(tensor.add_, 1)
    rank.stream.launch(tensor.add_, 1)


async def verdicts_of(cluster, program, **options):
    async with cluster(2, check_races=True, **options) as opened:
        with contextlib.suppress(npu.RunError):
            await opened.run(program, return_exceptions=True)
    return [finding.verdict for finding in npu.explain(opened.log).findings]


async def test_a_race_comes_before_the_error_that_it_leads_to(cluster):
    async def program(rank):
        race(rank)
        await rank.device.synchronize()
        raise ValueError("bad split sizes")

    assert await verdicts_of(cluster, program) == ["race", "error"]


async def test_a_race_comes_before_a_mismatch_that_a_peer_came_to_earlier(cluster):
    async def program(rank):
        await one_all_reduce(rank)
        if rank.index == 1:
            await asyncio.sleep(1)
            race(rank)
        await rank.world.all_reduce(rank.device.zeros(2 + rank.index))

    assert await verdicts_of(cluster, program) == ["race", "mismatch"]


async def test_a_race_comes_after_an_earlier_fault(cluster):
    async def program(rank):
        if rank.index == 1:
            await asyncio.sleep(1)
            race(rank)
        else:
            rank.stream.launch(rank.device.zeros(2).add_, 1)
        await rank.device.synchronize()

    found = await verdicts_of(cluster, program, faults=["ecc:rank=0,op=1"])
    assert found == ["device-fault", "race"]


@pytest.mark.parametrize("name", ["uce_recovery", "kill_and_respawn", "hang_then_watchdog"])
def test_asking_on_the_way_does_not_change_the_answer(name):
    log, explainer = npu.read_log(TESTS / f"golden/{name}.jsonl"), Explainer()
    for event in log:
        explainer.feed(event)
        explainer.finish()
    assert explainer.finish() == npu.explain(log)


def history_of(log):
    reader = HistoryReader()
    for event in log:
        reader.feed(event)
    return reader.history()


def test_the_history_does_not_grow_with_the_log():
    step = [*waits_in_all_reduce(0), of_rank(0, derived.WorkEnded(1, "completed", group="0"))]
    step += [derived.Notice("a fall back to the CPU", rank=0), WORKER_RAISED, LIMIT]
    short, long = (history_of(script_log(*step * n, status=0, ranks=1)) for n in (300, 3000))
    assert len(pickle.dumps(long)) < len(pickle.dumps(short)) + 100


def test_a_wait_is_followed_through_another_group_to_the_rank_that_waits_for_no_one():
    pairs = {"a": (0, 1), "b": (1, 2)}
    made = [
        of_rank(rank, inputs.NewGroup(ranks, SECOND, group=name))
        for name, ranks in pairs.items()
        for rank in ranks
    ]
    waits = *waits_in_all_reduce(0, "a"), *waits_in_all_reduce(1, "b")
    graph = wait_graph(history_of(script_log(*made, *waits, status=1, ranks=3)).end.processes, [0])
    assert {rank: wait.absent for rank, wait in graph.waits.items()} == {0: (1,), 1: (2,)}
    assert graph.ends == (2,)


def test_the_programs_own_frame_is_shown_below_any_number_of_a_librarys():
    frames = (*["library.py:1 in wait"] * 8, "train.py:50 in main")
    log = script_log(derived.Stacks({"MainThread": frames}, rank=0), TIMED_OUT, status=124)
    assert short_form(log)[-1].endswith("from train.py:50 in main")


def test_a_restart_in_a_job_that_fails_is_not_called_a_recovery():
    killed = of_rank(1, derived.RankDied("killed", "SIGKILL"))
    restart = inputs.RestartDevice(False, False), derived.DeviceRestarted(0)
    lines = short_form(script_log(killed, *(of_rank(0, event) for event in restart), status=137))
    assert lines[:2] == [
        "verdict: dead, caused by rank 1; not recovered",
        "ended: rank 1 died (killed), after 1 device restart",
    ]
