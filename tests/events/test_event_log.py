import json
import signal

import anyio
import pytest
import structlog
from support import TESTS, names, one_all_reduce, python, two_all_reduces

import npu_async as npu

CLEAN = (TESTS / "golden" / "uce_recovery.jsonl").read_text()


def read(tmp_path, data):
    path = tmp_path / "log.jsonl"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return list(npu.read_log(path))


def test_lines_follow_the_contract():
    lines = [json.loads(line) for line in CLEAN.splitlines()]
    assert lines[0]["event"] == "run.start"
    assert lines[0]["format"] == 2
    assert lines[0]["seed"] == 1
    assert lines[-1]["event"] == "run.end"
    assert [line["seq"] for line in lines] == list(range(len(lines)))
    caused = [line for line in lines if "cause" in line]
    assert len(caused) > 50
    for line in caused:
        cause = lines[line["cause"]]
        assert cause["seq"] < line["seq"]
        assert line["latency_ns"] == line["t_ns"] - cause["t_ns"]
        assert line["wall_latency_ns"] == line["wall_ns"] - cause["wall_ns"]
    assert "ERR00100" in CLEAN
    assert "PID" not in CLEAN


async def test_a_subscriber_can_react_while_the_run_goes_on(cluster):
    async def stop_blocked_ranks(events):
        with events:
            async for event in events:
                await job.ranks[event.rank].stop_device()

    async with (
        anyio.create_task_group() as tasks,
        cluster(3, faults=["uce:rank=1,collective=2"]) as job,
    ):
        tasks.start_soon(stop_blocked_ranks, job.subscribe("work.blocked"))
        job.subscribe().close()
        results = await job.run(two_all_reduces, return_exceptions=True)
        assert job.now < 1
    assert [rank for rank, result in enumerate(results) if "FORCE STOP" in str(result)] == [0, 2]


async def test_queries_work_without_a_file_and_refuse_misspelt_names():
    async with npu.Cluster(2) as job:
        await job.run(one_all_reduce)
        assert len(job.log.find("work.ended", state="completed")) == 2
    assert names(job.log.chain(job.log.find("work.ended", rank=1)[0])) == [
        "call.collective",
        "work.ended",
    ]
    with pytest.raises(npu.InputError, match=r"no event is named 'work\.end'"):
        job.log.find("work.end")
    with pytest.raises(npu.InputError, match="has a field 'status'"):
        job.log.find("work.ended", status="completed")


async def test_processors_see_every_event_and_can_add_to_the_file_but_not_spoil_it(
    cluster, tmp_path
):
    def add_job(_logger, _method, entry):
        return {**entry, "job": "nightly", "t_ns": "never"}

    def only_work(_logger, _method, entry):
        if entry["event"] != "work.ended":
            raise structlog.DropEvent
        return entry

    capture = structlog.testing.LogCapture()
    async with cluster(
        2, processors=[add_job, structlog.processors.add_log_level, only_work, capture]
    ) as job:
        await job.run(one_all_reduce)
    assert [(entry["state"], entry["level"]) for entry in capture.entries] == [
        ("completed", "info")
    ] * 2
    lines = [json.loads(line) for line in (tmp_path / "run0.jsonl").read_text().splitlines()]
    assert [line["job"] for line in lines] == ["nightly"] * len(job.log)


async def test_a_broken_processor_ends_the_run_with_its_own_error():
    def broken(_logger, _method, entry):
        return entry if entry["event"] != "work.started" else 1 / 0

    with pytest.raises(ZeroDivisionError):
        async with npu.Cluster(2, processors=[broken]) as job:
            await job.run(one_all_reduce)
    assert [event.seq for event in job.log] == list(range(len(job.log)))


@pytest.mark.slow
def test_a_killed_run_leaves_a_log_that_reads_and_replays(tmp_path):
    script = """
import os, sys, npu_async as npu
async def program(rank):
    try:
        while True:
            await rank.world.barrier()
    except RuntimeError:
        os.kill(os.getpid(), 9)
async def main():
    async with npu.Cluster(4, log=sys.argv[1], faults=["uce:rank=2,collective=300"]) as job:
        await job.run(program)
npu.run(main)
"""
    assert python("-c", script, tmp_path / "log.jsonl").returncode == -signal.SIGKILL
    log = npu.read_log(tmp_path / "log.jsonl")
    assert "UCE ERROR" in log.find("host.raised")[0].error
    assert npu.replay(tmp_path / "log.jsonl").events == len(log)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
    ],
    ids=["bom", "utf-16", "crlf", "blank lines", "no final newline"],
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == read(tmp_path, CLEAN)


@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n"])
def test_a_cut_last_line_is_left_out_with_a_warning(tmp_path, ending):
    whole = read(tmp_path, CLEAN)
    with pytest.warns(UserWarning, match=f"log.jsonl:{len(whole)}: the last line is cut short"):
        assert read(tmp_path, CLEAN[:-20] + ending) == whole[:-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the log is empty"),
        ("step,loss\n1,0.5\n", ":1: not an npu_async log"),
        (
            CLEAN.replace('"format":2', '"format":3'),
            ":1: the log has format 3; this version reads 1 to 2",
        ),
        (CLEAN.replace("\n", "\n{oops\n", 1), ":2: JSON is malformed"),
        (CLEAN.replace("fault.armed", "fault.harmed"), ":2: Invalid value 'fault.harmed'"),
        (CLEAN.replace('"seq":1,', '"seq":"1",'), r":2: Expected `int`, got `str` - at `\$.seq`"),
        (CLEAN.replace('"seq":1,', ""), ":2: every event needs `seq`"),
        (CLEAN + CLEAN, "a second run.start"),
        (CLEAN.replace('"seq":1,', '"x":' + "[" * 100_000), ":2: the line is nested too deeply"),
        ("x" * (17 << 20), ":1: the line is longer than the limit of 16 MiB"),
    ],
    ids=range(10),
)
def test_a_bad_log_is_explained_with_its_place(tmp_path, text, message):
    with pytest.raises(npu.InputError, match=message):
        read(tmp_path, text)
