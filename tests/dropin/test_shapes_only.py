"""A whole job by shapes, beside the same job with values."""

import json

import pytest
from jobs import PROGRAMS, run_forked
from support import ROOT

pytestmark = pytest.mark.slow
PROGRAM = PROGRAMS / "wide_jobs.py"


def printed(job, rank=0):
    return next(seen for seen in map(json.loads, job.out.splitlines()) if seen["rank"] == rank)


def collectives(job, rank):
    """Return a rank's calls, but for the last, whose sizes the routing decides."""
    return [
        (call.name, [(meta.dtype, meta.shape) for meta in (*call.inputs, *call.outputs)])
        for call in job.log.find("call.collective", rank=rank)[:-1]
    ]


def line_with(text):
    lines = PROGRAM.read_text().splitlines()
    return f"wide_jobs.py:{next(at for at, line in enumerate(lines, 1) if text in line)}"


def test_shapes_and_values_give_the_same_collectives_and_allocations(job):
    real = job("--nproc", 2, PROGRAM)
    by_shapes = job("--nproc", 2, "--shapes-only", "--expert-skew", 2, PROGRAM)
    for rank in (0, 1):
        assert collectives(by_shapes, rank) == collectives(real, rank)
        assert printed(by_shapes, rank)["memory"] == printed(real, rank)["memory"]
        assert printed(by_shapes, rank)["overflowed"] is False
        assert printed(by_shapes, rank)["gathered"] == [2, 3]
        assert printed(by_shapes, rank)["order"] == 99_999

    seen = printed(by_shapes)
    assert seen["metadata"] == [1, 256]
    assert seen["objects"] == [0, 500_000]
    assert seen["loss"] == 1 != printed(real)["loss"]
    assert max(seen["experts"]) == 2 * 1024 // 4

    lines = {read.source.rpartition("/")[2] for read in by_shapes.log.find("stand_in.read", rank=0)}
    assert line_with("reads the loss") in lines
    assert line_with('seen["experts"]') in lines
    assert line_with('seen["metadata"]') not in lines
    assert line_with("all_gather_object") not in lines
    assert not real.log.find("stand_in.read")
    assert "by shapes" in by_shapes.err
    assert line_with("reads the loss") in by_shapes.err


def test_the_async_api_gets_no_verdict_by_shapes():
    status, _, err = run_forked(("run", "--shapes-only", ROOT / "docs/examples/recover.py"))
    assert status == 2
    assert "cannot run by shapes" in err


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--expert-skew", 2), "--expert-skew needs --shapes-only"),
        (("--shapes-only", "--expert-skew", "nan"), "must be a number from 1 up"),
    ],
)
def test_a_bad_skew_is_refused(options, complaint):
    status, _, err = run_forked(("run", *map(str, options), PROGRAM))
    assert status == 2
    assert complaint in err
