"""The log has the real cause, in whichever process of the job it arose."""

import signal

import pytest
from jobs import PROGRAMS, case

import npu_async as npu

pytestmark = pytest.mark.slow
ONE, TWO = ("--nproc", 1), ("--nproc", 2)


def line_with(comment):
    """Return the place of the one line of the program that ends with this comment."""
    lines = (PROGRAMS / "causes.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"causes.py:{number}"


@pytest.mark.parametrize(
    ("text", "error"), [("import no_such_module", "ModuleNotFoundError"), ("def (", "SyntaxError")]
)
def test_a_single_process_that_fails_before_it_imports_torch(job, tmp_path, text, error):
    (script := tmp_path / "early.py").write_text(f"\n{text}\n")
    [failed] = job(script, status=1).log.find("rank.failed_early")
    assert failed.rank == 0
    assert failed.error.startswith(error)
    assert failed.source.endswith("early.py:2")


def test_a_hook_of_the_programs_own_does_not_hide_the_exception(job):
    failed = job(*ONE, *case("causes", "has_its_own_hook"), status=1).log.find("rank.failed_early")
    assert failed[0].source.endswith(line_with("under a hook of its own"))


def test_exceptions_in_forked_workers_are_logged_with_their_lines(job):
    done = job(*ONE, *case("causes", "uses_workers", "faulty"), status=1)
    forked, loader = done.log.find("process.raised", rank=0)
    assert forked.process == "preparer"
    assert forked.error == "KeyError: 0"
    assert forked.source.endswith(line_with("in the forked process"))
    assert loader.process == "DataLoader worker 0"
    assert loader.error == "KeyError: 0"
    assert loader.source.endswith(line_with("in the loader's worker"))


def test_healthy_workers_log_nothing(job):
    assert job(*ONE, *case("causes", "uses_workers", "fixed")).log.find("process.raised") == []


def test_an_empty_list_of_visible_devices_is_named(job):
    done = job(*ONE, *case("causes", "needs_a_device"), status=1, ASCEND_RT_VISIBLE_DEVICES="")
    [notice] = done.log.find("notice")
    assert notice.text.startswith("ASCEND_RT_VISIBLE_DEVICES is set but empty")


def test_a_kill_before_the_exit_hook_does_not_lose_the_exception(job):
    done = job(*ONE, *case("causes", "is_killed_after_raising"), status=128 + signal.SIGKILL)
    assert done.log.find("program.end")[0].error == "KeyError: 'config'"


def test_a_kill_does_not_lose_a_collective_that_had_yet_to_start(job):
    done = job(*TWO, *case("causes", "is_killed_after_a_queued_call"), status=128 + signal.SIGKILL)
    assert done.log.find("call.collective", rank=0)[-1].name == "broadcast"


def test_a_timeout_logs_where_each_ranks_threads_stood(job):
    done = job("--timeout", 8, *TWO, *case("causes", "gets_stuck"), status=124)
    in_native_code, without_a_device = done.log.find("process.stacks")
    assert in_native_code.rank == 0
    assert line_with("with the GIL") in in_native_code.threads["MainThread"][0]
    assert in_native_code.threads.keys() == {"MainThread", "monitor"}
    assert in_native_code.idle_seconds > 0
    assert without_a_device.rank == 1
    assert line_with("before any device") in without_a_device.threads["MainThread"][0]
    assert without_a_device.idle_seconds is None
    assert without_a_device.seq < done.log.find("run.abort")[0].seq


@pytest.mark.parametrize("name", ["lacks_an_operator", "lacks_an_operator_in_a_child"])
def test_a_missing_operator_is_the_emulators_gap_and_no_ranks_fault(job, name):
    done = job(*TWO, *case("causes", name), status=1)
    found = npu.explain(done.log)
    assert found.verdict == "not-emulated"
    assert found.findings[0].culprits == []
    assert "needs torch_npu.npu_ciou" in found.findings[0].summary
    assert "verdict: not-emulated\n" in done.err


def test_a_name_that_torch_npu_lacks_too_is_the_ranks_error(job):
    found = npu.explain(job(*ONE, *case("causes", "misspells_an_operator"), status=1).log)
    assert found.verdict == "error"
    assert found.culprits == (0,)
    assert "torch_npu.npu_ciou is not emulated" in str(found), "which the program had caught"
