"""`trace`, under the rules of the importer of Perfetto."""

import io
import json
import re
from collections import Counter, defaultdict

import pytest
import torch
from report_logs import (
    GOLDEN,
    LINK,
    absent_rank,
    ended,
    event,
    fault,
    launch,
    reported,
    training,
    write_log,
)
from support import ROOT

import npu_async as npu
from npu_async.analysis.trace import write_trace
from npu_async.cli import views


def imported(log):
    """Return a trace's slices and arrows, read under the rules of Perfetto's JSON importer."""
    write_trace(log, file := io.StringIO())
    records = json.loads(file.getvalue())["traceEvents"]
    names = {(r["pid"], r.get("tid")): r["args"]["name"] for r in records if r["ph"] == "M"}
    tids = [tid for _, tid in names if tid is not None]
    assert len(set(tids)) == len(tids)
    assert not set(tids) & {0, *(pid for pid, _ in names)}
    timed = [record for record in records if record["ph"] != "M"]
    for record in timed:
        record["ts"], record["dur"] = int(record["ts"] * 1000), int(record.get("dur", 0) * 1000)
    stacks, starts, slices, arrows = defaultdict(list), {}, [], []
    for record in sorted(timed, key=lambda record: (record["ts"], -record["dur"])):
        stack = stacks[record["tid"]]
        if record["ph"] == "s":
            assert starts.setdefault(record["id"], stack[-1]) is stack[-1]
        elif record["ph"] == "f":
            assert record["bp"] == "e"
            arrows.append((starts.pop(record["id"])["args"]["seq"], stack[-1]["args"]["seq"]))
        else:
            record["end"] = record["ts"] + record["dur"]
            record["track"] = names[record["pid"], None], names[record["pid"], record["tid"]]
            while stack and stack[-1]["end"] <= record["ts"] and stack[-1]["ts"] != record["end"]:
                stack.pop()
            assert not stack or record["end"] <= stack[-1]["end"], "slices must nest"
            stack.append(record)
            assert len(stack) < 255
            slices.append(record)
    assert not starts
    return slices, arrows


def check_trace(log):
    """Check that a log's trace has its causes as arrows and its times. Return the slices."""
    slices, arrows = imported(log)
    events = npu.read_log(log)
    caused = [(e.cause, e.seq) for e in events if not e._routine and e.cause is not None]
    assert sorted(arrows) == sorted(caused)
    ends = {item["args"].get("seq"): item["end"] for item in slices}
    assert all(ends[e.seq] == e.t_ns for e in events.find("kernel.ended", "work.ended"))
    return slices


@pytest.mark.parametrize("log", sorted(GOLDEN.glob("*.jsonl")), ids=lambda path: path.stem)
def test_a_trace_nests_its_slices_and_binds_each_arrow_to_its_two_events(log):
    check_trace(log)


def test_a_hang_is_one_long_slice_on_the_waiting_stream():
    [hang] = [item for item in check_trace(LINK) if item["cat"] == "work" and item["dur"] > 1e9]
    assert hang["name"] == "all_reduce (failed)"
    assert hang["dur"] == 1836 * 10**9
    assert hang["track"] == ("rank 2", "npu:2 stream 1")


def test_adjacent_slices_and_a_pile_of_failures_survive_the_import(tmp_path):
    calls = [launch(10**7, op) for op in range(2000, 2600)]
    failures = [ended(10**7, op, state="failed") for op in range(2000, 2600)]
    log = write_log(tmp_path / "log", [*training(1, 2000), *calls, *failures])
    assert Counter(item["dur"] for item in check_trace(log)) == {1001: 2000, 0: 602}


def test_what_a_killed_run_left_running_is_drawn_to_the_end(tmp_path):
    events = [launch(0, 1), launch(0, 2), launch(0, 3), launch(0, 4), ended(1001, 2), fault(9000)]
    slices, _ = imported(write_log(tmp_path / "log", events))
    spans = [(item["name"], item["ts"], item["end"]) for item in slices if item["dur"]]
    assert spans == [("k2", 0, 1001), ("k3 (unfinished)", 1001, 9000)]


@pytest.mark.slow
def test_both_show_a_job_of_real_processes(job, tmp_path):
    spec = "uce:rank=1,step=3,target=param"
    job("--nproc", 2, "--fault", spec, ROOT / "docs/examples/train.py")
    [log] = tmp_path.glob("*.jsonl")
    assert any(re.fullmatch(r"\d+ ops", item["name"]) for item in check_trace(log))
    views.report(log, tmp_path / "page.html")
    assert "<h1>device-fault, rank 1: back in service</h1>" in (tmp_path / "page.html").read_text()
    fields = [item[-1] for item in reported(log)[1]["rank 1"]]
    assert any("train.py:" in of_item.get("source", "") for of_item in fields)


@pytest.mark.parametrize(("leaves", "act"), [(True, "program.end"), (False, "call.collective")])
def test_arrows_lead_from_the_rank_that_never_came(leaves, act, tmp_path):
    log = absent_rank(tmp_path / "log", leaves)
    events, (slices, arrows) = npu.read_log(log), imported(log)
    origins = {to: events[origin] for origin, to in arrows}
    errors = events.find("device.error")
    assert [error.rank for error in errors] == [0, 2, 3]
    for link in errors:
        waiter = link.rank
        while link.rank == waiter:
            link = origins[link.seq]
        assert link.rank == 1
        assert link.event == act
    assert ("rank 1", "events") in [s["track"] for s in slices if s["name"] == "program.end"]


def arrows_between_ranks(log):
    events = npu.read_log(log)
    pairs = {(events[origin].rank, events[to].rank) for origin, to in imported(log)[1]}
    return {(origin, to) for origin, to in pairs if origin != to}


@pytest.mark.parametrize(("last", "expected"), [(None, {(2, 0), (2, 1)}), ([0, 2], set())])
def test_a_chain_of_waits_is_followed_and_a_deadlock_blames_no_one(last, expected, tmp_path):
    def waits(rank, members):
        group = str(members)
        yield event("call.new_group", 0, rank, group=group, ranks=members, timeout_ns=1)
        yield event("call.collective", 0, rank, group=group, op=1, name="barrier", stream=0)
        yield event("work.started", 1, rank, group=group, op=1, work_seq=1, stream=1)

    events = [*waits(0, [0, 1]), *waits(1, [1, 2]), launch(1, 9, 2)]
    events += waits(2, last) if last else []
    events += [event("device.error", 9 + rank, rank, code=507048, text="") for rank in (0, 1)]
    assert arrows_between_ranks(write_log(tmp_path / "log", events)) == expected


def test_a_receiver_waits_for_its_peer_and_not_for_the_whole_group(tmp_path):
    async def program(rank):
        if rank.index == 0:
            await rank.world.recv(rank.device.tensor(torch.ones(1)), 2)
            await rank.world.recv(rank.device.tensor(torch.ones(1)), 2)
        elif rank.index == 2:
            await rank.world.send(rank.device.tensor(torch.ones(1)), 0)

    async def main():
        async with npu.Cluster(3, log=tmp_path / "log") as job:
            await job.run(program, return_exceptions=True)

    npu.run(main)
    assert arrows_between_ranks(tmp_path / "log") == {(2, 0)}
