import re
from pathlib import Path

import pytest
from jobs import PROGRAMS, case

import npu_async as npu

PROGRAM = PROGRAMS / "races.py"


def lines_marked(path, name):
    """Return the places of a file's lines that end with this name as a comment."""
    lines = enumerate(Path(path).read_text().splitlines(), 1)
    return [f"{Path(path).name}:{n}" for n, line in lines if line.endswith(f"  # {name}")]


def places(finding):
    return [source.rpartition("/")[2] for source in finding.sources]


async def two_streams(rank, fixed):
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    side.launch(tensor.add_, 1)  # two_streams
    if fixed:
        rank.stream.wait_stream(side)
    rank.stream.launch(lambda: tensor.sum())  # two_streams


async def no_wait(rank, fixed):
    tensor = rank.device.zeros(4)
    work = rank.world.all_reduce(tensor)  # no_wait
    if fixed:
        work.wait()
    rank.stream.launch(tensor.neg)  # no_wait


async def early_event(rank, fixed):
    tensor, side = rank.device.zeros(4), rank.device.new_stream()
    event = side.record_event()
    side.launch(tensor.add_, 1)  # early_event
    rank.stream.wait_event(side.record_event() if fixed else event)
    rank.world.all_reduce(tensor)  # early_event


async def columns(rank, fixed):
    tensor, side = rank.device.zeros(4, 4), rank.device.new_stream()
    side.launch(tensor[:, :2].add_, 1)  # columns
    rank.stream.launch(tensor[:, 2 if fixed else 1 :].add_, 1)  # columns


@pytest.mark.parametrize("program", [columns, two_streams, no_wait, early_event])
async def test_the_async_api_names_both_lines_and_passes_the_twin(cluster, program):
    async with cluster(2, check_races=True) as opened:
        await opened.run(program, True)
        assert npu.explain(opened.log).verdict == "ok"
        with pytest.raises(npu.RunError, match="with no wait in between"):
            await opened.run(program, False)
    found = npu.explain(opened.log)
    assert found.verdict == "race"
    assert found.culprits == (0, 1)
    assert sorted(places(found.findings[0])) == lines_marked(__file__, program.__name__)


async def test_reads_and_separate_parts_need_no_order(run):
    async def program(rank):
        tensor, side = rank.device.zeros(4, 4), rank.device.new_stream()
        for stream in (rank.stream, side):
            stream.launch(tensor.sum)
        await rank.device.synchronize()
        for parts in ((tensor[:2], tensor[2:]), (tensor[:, 0], tensor[1, 1:])):
            for stream, part in zip((rank.stream, side), parts, strict=True):
                stream.launch(part.add_, 1)
            await rank.device.synchronize()

    done = await run(program, 1, check_races=True)
    assert len(done.log.find("call.access")) == 6
    assert npu.explain(done.log).verdict == "ok"


async def test_unasked_a_race_fails_the_run_and_no_access_is_logged(cluster):
    async with cluster(2) as opened:
        with pytest.raises(npu.RunError, match="has a race"):
            await opened.run(no_wait, False)
    assert npu.explain(opened.log).verdict == "race"
    assert opened.log.find("call.access") == []


@pytest.mark.slow
def test_a_script_fails_on_its_races_with_both_lines_of_each(job):
    done = job("--nproc", 1, "--check-races", *case("races", "everything", "faulty"), status=4)
    found = npu.explain(done.path)
    names = ("two_streams", "no_wait", "early_read", "early_save", "early_reuse")
    assert list(map(places, found.findings)) == [lines_marked(PROGRAM, name) for name in names]
    assert found.verdict == "race"
    assert "verdict: race" in done.err
    [note] = found.notes
    assert re.search(f"npu:0 at .*{lines_marked(PROGRAM, 'other_thread')[0]}", note)


@pytest.mark.slow
def test_its_corrected_twin_has_none(job):
    done = job("--nproc", 1, "--check-races", *case("races", "everything", "fixed"))
    found = npu.explain(done.path)
    assert found.verdict == "ok"
    assert found.notes == ()
