"""What `report` puts on the page, and what it and `trace` refuse."""

import asyncio
import json
import os
import tracemalloc

import anyio
import forked
import pytest
import torch
from jobs import QUICK_SKIP
from report_logs import (
    GOLDEN,
    LINK,
    UCE,
    Said,
    event,
    fault,
    flapping_link,
    launch,
    recovered_late,
    reported,
    run_program,
    stage_rows,
    training,
    write_log,
)
from support import ROOT, SECOND, command, error_of, nothing, python

import npu_async as npu
from npu_async.analysis.latency import recovery_latencies
from npu_async.analysis.report import timeline
from npu_async.analysis.report.latencies import Histogram, Latencies
from npu_async.analysis.report.tracks import Tracks
from npu_async.analysis.trace import write_trace
from npu_async.cli import views
from npu_async.events import derived, inputs

both_commands = pytest.mark.parametrize("view", [views.report, views.trace])


def test_percentiles_are_by_nearest_rank():
    values = Histogram()
    for value in range(1, 201):
        values.add(value * 1_000_001)
    found = [values.least, *map(values.percentile, (50, 90, 99)), values.greatest]
    assert found == [1_000_001, 100_000_000, 180_000_000, 198_000_000, 200_000_200]


def test_the_recovery_stages_agree_with_the_demos_table():
    log, latencies = npu.read_log(UCE), Latencies()
    for logged in log:
        latencies.observe(logged)
    [stages] = latencies.rounds.values()
    rows = recovery_latencies(log)
    assert len(rows) == len(stages) == 5
    detection, *later = rows
    assert stages["detection"].emulated.least == detection.emulated_ns
    assert stages["detection"].measured.least == detection.wall_ns
    for row in later:
        assert stages[row.stage].emulated.greatest == row.emulated_ns - detection.emulated_ns
        assert stages[row.stage].measured.greatest == row.wall_ns - detection.wall_ns


def test_the_stages_after_a_hang_are_timed_from_its_detection(tmp_path):
    rows = stage_rows(reported(recovered_late(tmp_path / "log"))[0])
    assert rows["detection"].least == "1,836 s"
    assert rows["stop"].greatest == "10.01 ms"
    assert rows["restart"].greatest == "12.02 ms"


def test_stages_that_wait_for_a_peers_timeout_keep_their_milliseconds(tmp_path):
    rows = stage_rows(reported(recovered_late(tmp_path / "log", "uce:rank=1,collective=2"))[0])
    assert rows["stop"].greatest == "1,836.01 s"
    assert rows["restart"].greatest == "1,836.021 s"


def test_a_monitors_stop_is_the_detection_if_no_error_came_before_it(tmp_path):
    events = [fault(0), event("call.stop_device", 9000, cause=1)]
    events += [event("device.stopped", 9500, cause=2, result=0)]
    page, _, _ = reported(write_log(tmp_path / "log", events))
    assert stage_rows(page)["stop"].least == "500 ns"


@pytest.mark.slow
def test_a_restart_of_all_ranks_has_its_survivors_its_stages_and_the_hung_collective(job, tmp_path):
    options = ("--nproc", 2, "--max-restarts", 1, "--fault", "hang:rank=1,collective=9")
    done = job(*options, *QUICK_SKIP, ROOT / "docs/examples/checkpoint.py", tmp_path / "saved")
    page, items, _ = reported(done.path)
    rows = stage_rows(page)
    assert rows["detection"].ranks == "0"
    assert rows["stop"].ranks == "1"
    assert rows["restart"].ranks == "0-1"
    assert rows["first good collective"].ranks == "0-1"
    assert max(collective_seconds(items["rank 1"])) > 1800
    assert "checkpoint.py:" in error_fields(items["rank 0"])["source"]


def test_a_death_after_the_job_has_got_over_a_fault_is_not_part_of_its_round(tmp_path):
    events = [
        fault(0),
        event("work.blocked", 10, 1, cause=1, op=1, on_rank=0),
        event("work.ended", 20, 1, op=1, state="completed"),
        event("rank.died", 30, 1, reason="lost", text=""),
    ]
    assert recovery_latencies(npu.read_log(write_log(tmp_path / "log", events))) == []


def collective_seconds(items):
    return [(end - start) / SECOND for start, end, kind, _, _ in items if kind == "work"]


@pytest.mark.parametrize("trigger", ["collective=1", "collective=2", "at=0.01002"])
def test_the_collective_that_hung_has_a_bar_on_the_culprits_lane(trigger, tmp_path):
    _, items, _ = reported(recovered_late(tmp_path / "log", f"hang:rank=1,{trigger}"))
    assert max(collective_seconds(items["rank 1"])) == pytest.approx(1836, abs=0.001)


def test_a_collective_that_never_connects_has_a_bar():
    _, items, _ = reported(GOLDEN / "connect_timeout.jsonl")
    assert collective_seconds(items["rank 0"]) == [pytest.approx(140)]


def test_a_collective_that_was_refused_has_no_bar(tmp_path):
    async def program(rank):
        with pytest.raises(RuntimeError):
            await rank.world.all_reduce(torch.ones(1))
        await anyio.sleep(5)

    log = run_program(tmp_path / "log", program)
    assert npu.read_log(log).find("call.collective", rank=0)
    assert collective_seconds(reported(log)[1]["rank 0"]) == []


def error_fields(items, name="host.raised"):
    return next(fields for _, _, _, found, fields in items if found == name)


def line_in(program, offset):
    """Return the place of the line that lies `offset` lines below a function's `def`."""
    return f"test_report.py:{program.__code__.co_firstlineno + offset}"


def test_an_uncaught_error_has_the_line_of_its_traceback(tmp_path):
    async def program(rank):
        rank.stream.launch(nothing)
        await rank.device.synchronize()

    _, items, _ = reported(run_program(tmp_path / "log", program, 1, ["uce:rank=0,op=1"]))
    assert error_fields(items["rank 0"])["source"].endswith(line_in(program, 2))


def test_an_error_has_the_line_of_its_own_call_and_not_of_one_that_waited_behind_it(tmp_path):
    async def program(rank):
        if rank.index == 0:
            rank.world.all_reduce(rank.device.tensor([1.0]))
            rank.world.all_reduce(rank.device.tensor([2.0]))
            await error_of(rank.device.synchronize())

    _, items, _ = reported(run_program(tmp_path / "log", program))
    assert error_fields(items["rank 0"])["source"].endswith(line_in(program, 2))


def test_an_error_of_a_launched_function_has_the_line_of_its_launch(tmp_path):
    async def program(rank):
        rank.stream.launch(divmod, 1, 0)
        rank.stream.launch(nothing)
        await anyio.sleep(1)

    _, items, _ = reported(run_program(tmp_path / "log", program, 1))
    assert error_fields(items["rank 0"], "kernel.error")["source"].endswith(line_in(program, 1))


def test_a_wait_that_was_logged_with_no_line_gives_that_of_the_op_before_it(tmp_path):
    events = [launch(0, 1, source="train.py:7"), event("call.synchronize", 1)]
    events += [event("host.raised", 9, call="synchronize", error="")]
    fields = error_fields(reported(write_log(tmp_path / "log", events))[1]["rank 0"])
    assert fields["after_source"] == "train.py:7"
    assert "source" not in fields


def test_many_ranks_are_folded_but_for_the_faulty_and_the_culprits(tmp_path):
    stops = [event("device.stopped", 9000, rank, result=0) for rank in range(100)]
    log = write_log(tmp_path / "log", [*training(100, 4, faulty=77), *stops])
    page, items, summary = reported(log, Said(culprits=(50,)))
    assert set(items) == {"job", "rank 0", "rank 1", "rank 50", "rank 77", "96 more"}
    assert summary.folded_ranks == 96
    assert "ranks 2-49,51-76,78-99" in page
    assert "<td>device.stopped</td><td>96</td>" in page
    assert f"npu-async trace {log}" in page
    assert "npu-async trace" not in reported(UCE)[0]


@pytest.mark.slow
def test_a_longer_log_needs_no_more_memory_and_keeps_detail_at_the_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "_DETAILED_OPS", 200)
    monkeypatch.setattr(timeline, "_MERGED_BARS", 200)
    peaks = []
    for steps in (600, 3000):
        log = write_log(tmp_path / "log", training(1, steps))
        tracemalloc.start()
        with open(os.devnull, "w") as nowhere:
            write_trace(log, nowhere)
        _, items, summary = reported(log)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
    names = [name for _, _, kind, name, _ in items["rank 0"] if kind == "kernel"]
    assert {"k0", "k1499", "k1500", "k2999"} <= set(names)
    assert len(names) + summary.merged_ops == 3000
    assert summary.items_left_out == 0
    assert len(items["rank 0"]) < 500


def test_a_flood_of_errors_neither_swells_the_page_nor_hides_a_fault(tmp_path):
    errors = [event("host.raised", t, call="x", error="<" * 2000) for t in range(2000)]
    page, items, summary = reported(write_log(tmp_path / "log", [*errors, fault(5000)]))
    assert len(page) < 2_100_000
    assert items["rank 0"][-1][3] == "fault.injected"
    assert f"{summary.items_left_out:,} items did not fit" in page


@both_commands
@pytest.mark.parametrize(
    ("log", "output", "problem"),
    [
        ("good", "good", "the log itself"),
        ("good", "link", "the log itself"),
        ("good", "missing/out", "cannot be written: No such file"),
        ("good", "good/out", "cannot be written: Not a directory"),
        ("good", "pipe", "cannot be written: not a regular file"),
        ("pipe", "old", "has to be read more than once"),
        ("missing", "old", "missing: No such file"),
        ("damaged", "old", "damaged:3: "),
        ("endless", "old", "endless:2: `t_ns` or `rank` is out of range"),
    ],
)
def test_bad_input_is_refused_and_no_file_changes(view, log, output, problem, tmp_path):
    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}

    (tmp_path / "link").symlink_to(write_log(tmp_path / "good", [fault(1)]))
    write_log(tmp_path / "damaged", [fault(1), {"event": "unheard of"}])
    write_log(tmp_path / "endless", [event("notice", 10**19, text="")])
    (tmp_path / "old").write_text("precious")
    os.mkfifo(tmp_path / "pipe")
    before = files()
    with pytest.raises(npu.InputError, match=problem):
        view(tmp_path / log, tmp_path / output)
    assert files() == before


@both_commands
def test_a_cut_log_is_drawn_with_one_warning(view, tmp_path, capsys):
    (tmp_path / "log").write_bytes(LINK.read_bytes()[:-20])
    view(tmp_path / "log", tmp_path / "out", as_json=True)
    out, err = capsys.readouterr()
    assert json.loads(out)["events"] == len(npu.read_log(LINK)) - 1
    assert err.count("the last line is cut short") == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["report", "trace"])
def test_the_command_needs_no_torch_and_exits_with_2_on_bad_input(name, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from npu_async.cli.main import main; main()"
    done = python("-c", code, name, LINK, "-o", tmp_path / "out", "--json")
    assert done.returncode == 0, done.stderr
    assert done.stderr == ""
    assert json.loads(done.stdout)["ranks"] == 3
    done = command(name, tmp_path / "out", "-o", tmp_path / "other")
    assert done.returncode == 2
    assert done.stdout == ""
    assert "not an npu_async log" in done.stderr


def test_a_death_that_is_noticed_late_does_not_mark_the_successor_dead():
    events = [
        inputs.LaunchCall(1, "step", (), 10, rank=0, attempt=0, stream=0, seq=0, t_ns=0),
        inputs.ProcessStart("node", {}, 1, rank=0, attempt=1, seq=1, t_ns=20),
        derived.RankDied("lost", "", rank=0, attempt=0, seq=2, t_ns=30),
    ]
    spans = [item for item in Tracks((), {}, {}).all_of(events, 1000) if item.kind != "mark"]
    assert [(item.name, item.end_ns) for item in spans] == [("step", 30)]


def test_each_round_is_measured_from_its_own_error(tmp_path):
    log = npu.read_log(flapping_link(tmp_path / "log"))
    rows = recovery_latencies(log)
    stops = [(row.round, row.ranks, row.emulated_ns) for row in rows if row.stage == "stop"]
    assert stops == [(n, 3, pytest.approx(1.01e9, rel=0.02)) for n in (1, 2, 3)]
    assert [row.round for row in rows if row.stage == "detection"] == [1, 2, 3]


def test_a_late_restart_stays_in_its_round_and_an_unaware_rank_joins_the_next(tmp_path):
    events = [
        fault(0),
        event("call.stop_device", 10, 0, cause=1),
        event("call.stop_device", 10, 1, cause=1),
        event("device.restarted", 20, 0, cause=2, repaired_ranges=0),
        event("device.error", 100, 0, cause=1, code=507056, text=""),
        event("device.restarted", 110, 1, cause=3, repaired_ranges=0),
        event("call.stop_device", 120, 1, cause=6),
        event("device.stopped", 130, 1, cause=7, result=0),
    ]
    rows = recovery_latencies(npu.read_log(write_log(tmp_path / "log", events)))
    found = [(row.round, row.stage, row.ranks, row.emulated_ns) for row in rows]
    assert found == [(1, "restart", 2, 110), (2, "stop", 1, 30)]


def test_a_call_that_is_a_task_of_its_own_is_not_given_the_line_that_started_the_loop(tmp_path):
    async def main():
        async with npu.Cluster(1, log=tmp_path / "log") as job:
            await asyncio.gather(job.ranks[0].stop_device())
            await job.ranks[0].restart_device()

    npu.run(main)
    stop, restart = npu.read_log(tmp_path / "log").find("call.stop_device", "call.restart_device")
    assert stop.source is None
    assert restart.source.endswith(f"test_report.py:{main.__code__.co_firstlineno + 3}")


@pytest.mark.slow
def test_each_recovery_call_of_the_demo_has_its_own_line(tmp_path):
    assert forked.command("demo", "--ranks", 2, "--log", tmp_path / "log").returncode == 0
    lines = (ROOT / "src/npu_async/cli/demo_job.py").read_text().splitlines()
    calls = [e for e in npu.read_log(tmp_path / "log") if isinstance(e, inputs.ControlCall)]
    assert len(calls) == 8
    for call in calls:
        name, _, number = call.source.partition(":")
        assert name == "demo_job.py"
        assert call.event.removeprefix("call.") in lines[int(number) - 1]
