"""With no option, a script's missing wait shows on every try, and its twin passes."""

import json

import pytest
from jobs import PROGRAMS, case, finished_job

import npu_async as npu

pytestmark = pytest.mark.slow

BETWEEN_OPS = {
    "side_reads_early": "wait_stream",
    "default_reads_early": "wait_stream",
    "overwritten_while_read": "wait_stream",
    "unwaited_all_reduce": "call wait()",
    "unwaited_send": "call wait()",
    "freed_in_use": "call record_stream",
    "freed_in_a_download": "call record_stream",
}
REFILLS = ("refilled_by_numpy", "refilled_by_pointer", "refilled_by_torch")
RIGHT_VALUES = {
    "side_reads_early": "4.0",
    "default_reads_early": "8.0",
    "unwaited_all_reduce": "2.0",
    "early_download": "1.0",
}


def lines_marked(name):
    """Return the places of the program's lines that end with this name as a comment."""
    lines = enumerate((PROGRAMS / "missing_waits.py").read_text().splitlines(), 1)
    return [f"missing_waits.py:{number}" for number, line in lines if line.endswith(f"# {name}")]


def lines_of(finding):
    return [source.rpartition("/")[2] for source in finding.sources]


def values_read(done, name):
    """Return, for each rank, the distinct values that a case has read."""
    return [json.loads(line)[name] for line in done.out.splitlines()]


def run_everything(folders, variant, status):
    words = ("--nproc", 2, *case("missing_waits", "everything", variant))
    return finished_job(folders.mktemp(variant) / "run.jsonl", words, status, {})


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_everything(tmp_path_factory, "faulty", status=4)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return run_everything(tmp_path_factory, "fixed", status=0)


def test_each_race_between_ops_is_named_on_both_ranks(faulty):
    findings = npu.explain(faulty.path).findings
    for name, cure in BETWEEN_OPS.items():
        named = [found for found in findings if lines_of(found) == lines_marked(name)]
        assert {rank for found in named for rank in found.culprits} == {0, 1}, name
        assert cure in named[0].summary, name


def test_a_refilled_buffer_is_named_by_its_upload(faulty):
    named = [lines_of(found) for found in npu.explain(faulty.path).findings]
    for name in REFILLS:
        assert lines_marked(name)[:1] in named, name


def test_an_early_read_gives_nan_on_every_try(faulty):
    for name in RIGHT_VALUES:
        assert values_read(faulty, name) == [["nan"], ["nan"]], name


def test_no_access_is_logged(faulty):
    assert faulty.log.find("call.access") == []


def test_the_twins_and_unusual_correct_programs_pass(fixed):
    assert fixed.log.find("call.race") == []
    for name, value in RIGHT_VALUES.items():
        assert values_read(fixed, name) == [[value], [value]], name


def test_a_race_can_be_made_a_warning(job):
    done = job(*case("missing_waits", "warned"), NPU_ASYNC_RACES="warn")
    [notice] = done.log.find("notice")
    assert lines_marked("side_reads_early")[1] in notice.text
    assert done.out == "4.0\n"


def test_check_races_finds_the_line_that_refills_a_buffer(job):
    done = job("--check-races", *case("missing_waits", "refills"), status=4)
    named = [lines_of(found) for found in npu.explain(done.path).findings]
    assert named == [lines_marked(name) for name in REFILLS]
