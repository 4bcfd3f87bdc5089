"""Which files a log, a report or a trace may replace, and what is kept with no file."""

import gzip
import os
import subprocess
import tempfile
import tracemalloc

import pytest
from support import ROOT, command, one_all_reduce

import npu_async as npu
from npu_async.cli.views import report, trace
from npu_async.events import scratch
from npu_async.testing import golden

LOG = ROOT / "tests/released/connect_timeout.jsonl"


async def run_logged(path):
    async with npu.Cluster(2, log=path) as cluster:
        await cluster.run(one_all_reduce)


@pytest.mark.parametrize(
    "data", [b"print(1)\n", b'{"loss": 1}\n', b"\x80\x02\xff" * 9, gzip.compress(b"text", mtime=0)]
)
async def test_a_log_replaces_no_other_kind_of_file(tmp_path, data):
    (tmp_path / "mine").write_bytes(data)
    (tmp_path / "link").symlink_to("mine")
    for name in ("mine", "link"):
        with pytest.raises(npu.InputError, match="is not an event log"):
            await run_logged(tmp_path / name)
    with pytest.raises(npu.InputError, match="is not an event log"):
        golden.write(npu.read_log(LOG), tmp_path / "mine")
    assert (tmp_path / "mine").read_bytes() == data


@pytest.mark.parametrize(
    "data",
    [b"", LOG.read_bytes() * 9, LOG.read_bytes()[:-9], b'{"event":"run.start","format":3}\n'],
    ids=["empty", "longer", "cut short", "newer"],
)
async def test_a_log_replaces_a_log_or_an_empty_file(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    await run_logged(tmp_path / "log")
    assert npu.replay(tmp_path / "log").matches


async def test_a_log_can_go_to_a_device_or_a_pipe(tmp_path):
    async with npu.Cluster(1, log=os.devnull):
        await run_logged(os.devnull)
    os.mkfifo(tmp_path / "pipe")
    with subprocess.Popen(["cp", tmp_path / "pipe", tmp_path / "copy"]):
        await run_logged(tmp_path / "pipe")
    assert npu.replay(tmp_path / "copy").matches


async def test_a_second_writer_is_refused_and_harms_nothing(tmp_path):
    async with npu.Cluster(2, log=tmp_path / "log") as first:
        await first.run(one_all_reduce)
        with pytest.raises(npu.InputError, match="another job is writing it"):
            await run_logged(tmp_path / "log")
    assert npu.replay(tmp_path / "log").matches
    await run_logged(tmp_path / "log")


@pytest.mark.slow
def test_run_leaves_a_commands_script_alone(tmp_path):
    (script := tmp_path / "x.py").write_text("print(1)")
    done = command("run", "--log", script, "--", "python", script)
    assert done.returncode == 2
    assert script.read_text() == "print(1)"


@pytest.mark.parametrize(("view", "other_view"), [(report, trace), (trace, report)])
def test_a_view_replaces_only_its_own_kind(tmp_path, view, other_view):
    (tmp_path / "own").touch()
    view(LOG, tmp_path / "own")
    view(LOG, tmp_path / "own")
    other_view(LOG, tmp_path / "other view")
    (tmp_path / "page").write_text("<!doctype html><title>Mine</title>")
    (tmp_path / "profile").write_text('{"traceEvents":[]}')
    for name in ("other view", "page", "profile"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(npu.InputError, match="would overwrite it"):
            view(LOG, tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


async def all_reduces(rank, count):
    for _ in range(count):
        await one_all_reduce(rank)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(scratch, "_EVENTS_IN_MEMORY", 50)


@pytest.mark.usefixtures("little_memory")
async def test_with_no_file_the_log_is_still_whole(tmp_path):
    logs = []
    for path in (None, tmp_path / "log"):
        async with npu.Cluster(2, log=path) as cluster:
            for _ in range(2):
                await cluster.run(all_reduces, 20)
                assert len(cluster.log) > 100
        logs.append([event.to_dict(wall=False) for event in cluster.log])
    assert logs[0] == logs[1]


@pytest.mark.usefixtures("little_memory")
async def test_with_no_file_memory_stops_growing():
    async with npu.Cluster(2) as cluster:
        tracemalloc.start()
        try:
            await cluster.run(all_reduces, 300)  # more than the watchdog keeps
            before, _ = tracemalloc.get_traced_memory()
            await cluster.run(all_reduces, 300)
            after, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert after - before < 100_000


@pytest.mark.usefixtures("little_memory")
@pytest.mark.parametrize("limit", ["size", "disk"])
async def test_a_log_that_has_lost_events_gives_no_answer(monkeypatch, tmp_path, limit):
    if limit == "size":
        monkeypatch.setattr(scratch, "_MAX_FILE_BYTES", 2000)
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    async with npu.Cluster(2) as cluster:
        await cluster.run(all_reduces, 50)
    with pytest.raises(npu.InputError, match="has not kept its events"):
        cluster.log.find("run.end")
