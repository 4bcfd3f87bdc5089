"""The predicted step, on jobs whose events are written by hand."""

import signal

import msgspec
import pytest
from made_up_jobs import MS, Job, pipeline

from npu_async.analysis.plan.step_wording import fields_of_step, lines_of_step, one_line_of_step
from npu_async.cli.step import predicted_step
from npu_async.events import derived, inputs
from npu_async.settings.fold import Axis, Fold
from npu_async.timing.host import RecordedHost
from npu_async.timing.host_costs import HOST_COSTS

LARGE = 1 << 28  # elements, whose all-reduce takes tens of milliseconds


def about(seconds):
    """Allow for what a few calls and small transfers take."""
    return pytest.approx(seconds, abs=0.002)


def data_parallel(rank, slow_rank=None):
    rank.ops(300 if rank.index == slow_rank else 100)
    rank.call("all_reduce")


def overlapped(rank):
    work = rank.start("all_reduce", LARGE)
    rank.ops(500)
    rank.wait(work)


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 1), (4, 4), (4, 13)])
def test_a_pipelines_bubble_comes_out_of_its_messages(stages, micro_batches):
    step = Job(stages).train(pipeline(stages, micro_batches)).predict().step
    assert step.seconds == about((micro_batches + stages - 1) * 0.3)
    bubble = (stages - 1) / (micro_batches + stages - 1)
    assert step.shares.idle == pytest.approx(bubble, abs=0.001)
    assert step.shares.communication < 0.001, "a receive that waits for its sender is idle"


def test_a_folded_pipeline_has_the_step_of_the_whole_and_leaves_out_the_rank_that_runs_ahead():
    def one_step(rank):
        first = rank.index // 4 * 4
        if not rank.has_joined(str(first + 1)):
            rank.join(range(first, first + 4), str(first + 1))
        pipeline(4, 4, group=str(first + 1))(rank)
        rank.call("all_reduce", LARGE)

    folded = Job(16, Fold(2, 8, axes=(Axis(1, 4),))).train(one_step).predict().step
    whole = Job(16, Fold(2, 8, chains=tuple(range(16)))).train(one_step).predict().step
    assert [rank.rank for rank in folded.ranks] == [0, 1, 2, 3]
    assert len(whole.ranks) == 16
    assert folded.seconds == whole.seconds
    assert folded.shares == pytest.approx(whole.shares)


def test_compute_hides_a_transfer_only_if_the_wait_comes_after_it():
    def in_turn(rank):
        rank.call("all_reduce", LARGE)
        rank.ops(500)

    hidden, exposed = (Job(2).train(one_step).predict().step for one_step in (overlapped, in_turn))
    transfer = exposed.slowest.communication_ns
    assert transfer > 10 * MS
    assert exposed.seconds == about(0.5 + transfer / 1e9)
    assert hidden.seconds == about(0.5)
    assert hidden.slowest.hidden_ns == transfer
    assert hidden.shares.communication == 0


def test_a_straggler_delays_every_rank_and_the_others_wait():
    step = Job(4).train(lambda rank: data_parallel(rank, slow_rank=2)).predict().step
    assert [rank.duration_ns / 1e9 for rank in step.ranks] == [about(0.3)] * 4
    waits = [rank.waiting_ns / 1e9 for rank in step.ranks]
    assert waits == [about(0.2), about(0.2), 0, about(0.2)]


def test_a_slow_rank_is_played_for_as_long_as_it_lasts_and_beside_the_healthy_step():
    faults = ["slow:rank=1,factor=3,step=50,seconds=1", "kill:rank=0,step=1"]
    prediction = Job(3, faults=faults).train(data_parallel).predict()
    fields = fields_of_step(prediction)
    assert fields["step_seconds"] == about(0.3)
    assert fields["healthy_step_seconds"] == about(0.1)
    lines = lines_of_step(prediction)
    assert "That is with slow:rank=1,factor=3, and 3.00 times the healthy step of 100 ms." in lines
    assert "  Ranks 0,2: 200 ms more waiting for other ranks." in lines
    assert "  Rank 1: 200 ms more compute." in lines
    assert "and 100 ms without" in one_line_of_step(prediction)


def test_a_slow_rank_costs_nothing_while_its_host_is_slower_still():
    job = Job(1, faults=["slow:rank=0,factor=2"])
    job.train(lambda rank: rank.ops(0.1, host_ms=1, count=100, waits=True))
    assert job.predict().step.seconds == about(0.1)


def test_a_slow_link_shows_once_its_transfer_outlasts_the_compute():
    def slowed(factor):
        faults = [f"slow-link:rank=0,peer=1,factor={factor}"]
        return Job(2, faults=faults).train(overlapped).predict()

    assert slowed(2).step.seconds == about(0.5)
    prediction = slowed(100)
    assert prediction.step.seconds > 50 * prediction.healthy_step.slowest.hidden_ns / 1e9 > 1
    assert prediction.step.shares.communication > 0.5


@pytest.mark.parametrize(
    ("waits", "env", "seconds"),
    [(False, {}, 0.15), (True, {}, 0.25), (False, {"ASCEND_LAUNCH_BLOCKING": "1"}, 0.25)],
    ids=["runs ahead", "reads a value", "launch blocking"],
)
def test_a_slow_host_is_hidden_only_while_it_may_run_ahead(waits, env, seconds):
    def one_step(rank):
        rank.ops(140, waits=waits)
        rank.log(inputs.RecordEvent(1), stream=0)
        rank.ops(0.1, host_ms=1.1, count=100, waits=waits)

    step = Job(1, env=env).train(one_step).predict().step
    assert step.seconds == about(seconds)
    assert step.slowest.starved_ns / 1e9 == about(seconds - 0.15)


def test_a_blocking_wait_holds_the_host():
    def one_step(rank):
        rank.ops(100)
        rank.call("all_reduce")
        rank.ops(0, host_ms=50)

    assert Job(2).train(one_step).predict().step.seconds == about(0.1)
    blocking = Job(2, env={"TORCH_HCCL_BLOCKING_WAIT": "1"}).train(one_step)
    assert blocking.predict().step.seconds == about(0.15)


def test_a_host_is_no_further_ahead_than_the_task_queue_allows():
    def one_step(rank):
        for _ in range(20):
            rank.ops(0.1, count=1000)
            rank.log(inputs.RecordEvent(1), stream=0)
        rank.ops(0, host_ms=1000)

    assert 2.4 < Job(1).train(one_step).predict().step.seconds < 2.7


def test_what_depends_on_chance_changes_nothing():
    def tidy(rank):
        rank.ops(3, host_ms=1, count=10)
        rank.ops(1, host_ms=7, count=10)
        rank.poll(rank.start("all_reduce", LARGE), answer=True)
        rank.ops(20 + rank.index)

    def by_chance(rank):
        for count in (4, 1, 5):
            rank.ops(3, host_ms=1, count=count)
            rank.log(inputs.Launches(count), stream=0)
            rank.ops(0.5, host_ms=9, thread="loader", waits=True)
        rank.ops(1, host_ms=7, count=9)
        rank.log(inputs.LaunchCall(99, "add", (), 0), stream=0)
        rank.log(inputs.Synchronize(within_op=True), stream=0)
        rank.call("all_reduce", thread="monitor", group="watch")
        rank.ops(1, host_ms=7)
        work = rank.start("all_reduce", LARGE)
        for answer in (False, False, True):
            rank.poll(work, answer)
        rank.log(inputs.DropWork(target=work))
        rank.ops(20 + rank.index)

    expected, other = Job(3).train(tidy), Job(3)
    for rank in other.ranks:
        rank.join(range(3), "watch")
    other.train(by_chance).ranks.reverse()
    assert fields_of_step(other.predict()) == fields_of_step(expected.predict())
    assert expected.predict().step.slowest.hidden_ns == 0, "the poll that succeeded is a wait"


def test_connecting_and_making_the_optimizers_state_are_no_part_of_the_step():
    job = Job(2)
    for rank in job.ranks:
        rank.join(range(2), "late")
        rank.ops(5000)
        rank.step(1)
        rank.call("all_reduce", group="late")
        rank.ops(1, waits=True)
        rank.step(2)
        rank.ops(7000)
    calls = HOST_COSTS[inputs.Collective] + HOST_COSTS[inputs.WaitWork]
    assert 0.001 < job.predict().step.seconds < 0.0011 + calls / 1e9


def test_a_step_is_a_whole_round_of_the_optimizer_that_steps_least_often():
    job = Job(1)
    [rank] = job.ranks
    for number in range(1, 7):
        rank.ops(100)
        rank.step(number)
        if number % 3 == 0:
            rank.ops(50)
            rank.step(number // 3, optimizer=1)
    assert job.predict().step.seconds == about(0.35)


def test_a_rank_goes_on_after_its_step_if_another_needs_it():
    job = Job(2)
    for number in (1, 2):
        job.ranks[0].step(number)
        for rank in job.ranks:
            data_parallel(rank)
        job.ranks[1].step(number)
    assert job.predict().step.seconds == about(0.1)


def test_a_process_that_is_no_rank_is_left_out_and_a_renamed_one_keeps_its_calls():
    job = Job(2).train(data_parallel)
    helper, renamed = job.add_process(0, attempt=1), job.ranks[1]
    helper.ops(9000)
    start, *calls = renamed.events
    early = [msgspec.structs.replace(event, rank=0, attempt=2) for event in (start, calls[0])]
    renamed.events = [*early, msgspec.structs.replace(start, was=(0, 2)), *calls[1:]]
    step = job.predict().step
    assert [rank.rank for rank in step.ranks] == [0, 1]
    assert step.seconds == about(0.1)


def never_sent(rank):
    rank.ops(1)
    if rank.index == 0:
        rank.call("recv", peer=1)


def never_joined(rank):
    rank.call("all_reduce")
    if rank.index == 0:
        rank.call("all_reduce")


def failing(rank):
    data_parallel(rank)
    if rank.index == 1:
        rank.log(derived.DeviceFailed(507053, "UCE ERROR"))


@pytest.mark.parametrize(
    ("one_step", "options", "problem"),
    [
        (data_parallel, {"steps": 1}, "no torch optimizer made two steps"),
        (lambda rank: None, {}, "its steps launch nothing on a device"),
        (failing, {}, "rank 1 met a failure before a second step"),
        (never_sent, {}, "rank 1 did not arrive"),
        (never_joined, {}, "on rank 0, stream 1 is at all_reduce #3 on group 0"),
        (lambda rank: rank.ops(1, stream=7), {}, "a call fails with KeyError"),
        (lambda rank: rank.ops(1, thread="worker"), {}, "many of its ops on other threads"),
        (lambda rank: rank.call("all_reduce", LARGE, thread="worker"), {}, "on a second thread"),
    ],
)
def test_a_job_that_cannot_be_played_has_no_figure_and_a_reason(one_step, options, problem):
    fields = fields_of_step(Job(2).train(one_step, **options).predict())
    assert fields["step_seconds"] is None
    assert problem in fields["step_problem"]


def test_ctrl_c_gives_up_only_the_prediction(monkeypatch):
    def interrupt(*_):
        signal.raise_signal(signal.SIGINT)
        return 0

    monkeypatch.setattr(RecordedHost, "_delay_of", interrupt)
    launchers = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        prediction = predicted_step(Job(2).train(data_parallel).recording())
    finally:
        signal.signal(signal.SIGINT, launchers)
    assert prediction.problem == "it was interrupted"


def test_a_hang_with_no_timeout_ends_the_play_too():
    job = Job(2, env={"HCCL_EXEC_TIMEOUT": "0"}).train(never_joined)
    assert "its ranks wait for ever" in job.predict().problem


def test_a_prediction_has_its_error_and_says_what_was_never_measured():
    def notes(job, name):
        fields = fields_of_step(job.train(lambda rank: rank.call(name, 1 << 10)).predict())
        low, high = fields["step_seconds_range"]
        assert fields["step_seconds"] / low - 1 == pytest.approx(fields["step_error"])
        assert 1 - fields["step_seconds"] / high == pytest.approx(fields["step_error"])
        assert sum(fields["shares"].values()) == pytest.approx(1)
        assert f"{fields['step_error']:.0%}" in fields["step_notes"][0]
        return " ".join(fields["step_notes"])

    assert "has been measured" not in notes(Job(2), "all_reduce")
    assert "No all-to-all has been measured" in notes(Job(2), "all_to_all_single")
    assert "No collective between servers has" in notes(Job(16, Fold(2, 8)), "all_reduce")
