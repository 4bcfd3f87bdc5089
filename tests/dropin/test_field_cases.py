"""Faults that people have reported: what the program sees, which it asserts, and what explain says.

Those that need only one process and no fault are in on_device/ and test_races.py.
"""

import signal
from typing import NamedTuple

import pytest
from culprits import explained
from jobs import PROGRAMS, QUICK_SKIP, case, faults, start_forked
from support import SECOND

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2, *QUICK_SKIP)
NO_WATCHDOG = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}


class Case(NamedTuple):
    seconds: int  # how long the first rank to fail has waited by then
    verdict: str
    culprits: tuple[int, ...]
    phrases: tuple[str, ...]  # that the explanation has
    quoted: tuple[str, ...] = ()  # the program's lines that it points at
    specs: tuple[str, ...] = ()  # the faults


CASES = {
    "late_to_connect": Case(
        seconds=140,
        verdict="late",
        culprits=(1,),
        phrases=("HCCL_CONNECT_TIMEOUT, now 120 s",),
        specs=("delay:rank=1,collective=1,seconds=200",),
    ),
    "both_send_first": Case(
        seconds=1836,
        verdict="deadlock",
        culprits=(0, 1),
        phrases=("0 waits for rank 1 in send", "1 waits for rank 0"),
        quoted=("dist.send(ones(), 1 - RANK)",),
    ),
    "skips_a_collective": Case(
        seconds=1836,
        verdict="diverged",
        culprits=(1,),
        phrases=("the calls first differ at #2 on group 0",),
        quoted=("dist.all_reduce(losses[-1])", "dist.all_reduce(counts[-1])"),
    ),
    "works_alone": Case(
        seconds=1836,
        verdict="late",
        culprits=(0,),
        phrases=("HCCL_EXEC_TIMEOUT, now 1,836 s",),
        specs=("delay:rank=0,collective=2,seconds=2000",),
    ),
    "float_on_one_rank": Case(
        seconds=0,
        verdict="mismatch",
        culprits=(0, 1),
        phrases=("0: reduce(float32", "1: reduce(int64"),
        quoted=("dist.reduce(tensor, 0)",),
    ),
}


def quoted_lines(finding):
    """Return the text of each line of the program that a finding points at."""
    lines = (PROGRAMS / "field_cases.py").read_text().splitlines()
    return [lines[int(source.rpartition(":")[2]) - 1].strip() for source in finding.sources]


@pytest.mark.faults_between_processes
@pytest.mark.parametrize("name", CASES)
def test_the_faulty_program_fails_as_on_hardware(job, name):
    expected = CASES[name]
    done = job(*TWO, *faults(*expected.specs), *case("field_cases", name, "faulty"), **NO_WATCHDOG)
    waited = done.log.find("host.raised")[0].t_ns / SECOND
    assert expected.seconds <= waited < expected.seconds + 20
    found = explained(done.path)
    assert found.verdict == expected.verdict
    assert found.culprits == expected.culprits
    assert found.recovered is False
    assert [phrase for phrase in expected.phrases if phrase not in str(found)] == []
    assert set(expected.quoted) <= set(quoted_lines(found.findings[0]))


@pytest.mark.parametrize("name", CASES)
def test_its_corrected_twin_passes(job, name):
    done = job(
        *TWO, "--check-races", *faults(*CASES[name].specs), *case("field_cases", name, "fixed")
    )
    assert not done.log.find("host.raised", "rank.died")
    assert explained(done.path).verdict == "ok"


def test_a_rank_that_exits_is_to_blame_and_not_those_that_the_launcher_then_ends(job):
    found = explained(job(*TWO, *case("field_cases", "one_exits"), status=1).path)
    assert found.verdict == "diverged"
    assert found.culprits == (1,)


def test_visible_devices_are_read_at_first_use_and_the_log_explains_them(job):
    notes = job(*case("field_cases", "masks")).log.find("notice")
    order, mapping, too_late = (note.text for note in notes)
    assert "was set after the first use" in too_late
    assert "ids must ascend" in order
    assert "npu:1 = device 5" in mapping


def test_a_child_forked_after_use_cannot_use_the_device(job):
    done = job(*case("field_cases", "fork_after_use"))
    assert len(done.log.find("process.start")) == len(done.log.find("program.exit")) == 3


@pytest.mark.faults_between_processes
def test_survivors_of_a_kill_block_until_a_timer_or_a_stop(job):
    done = job(
        *("--nproc", 4, "--keep-survivors", "--skip-after", 2),
        *(*faults("kill:rank=3,collective=2"), *case("field_cases", "killed_in_all_to_all")),
        status=128 + signal.SIGKILL,
        **NO_WATCHDOG,
    )
    assert done.out.split() == ["survived"] * 3
    chain = done.log.chain(done.log.find("host.raised", rank=1)[0])
    assert "fault.injected" in [event.event for event in chain]
    found = explained(done.path)
    assert found.verdict == "dead"
    assert found.culprits == (3,)
    assert found.recovered is False
    raised = [step.latency_ns for step in found.findings[0].chain if " raised " in step.what]
    noticed = {rank: round(ns / SECOND, -2) for by_rank in raised for rank, ns in by_rank.items()}
    assert noticed == {0: 0, 1: 1800, 2: 1800}


@pytest.mark.faults_between_processes
def test_a_link_that_comes_back(job):
    link = faults("link:rank=1,collective=2,seconds=0.2")
    done = job(*TWO, *link, *case("field_cases", "link_comes_back"))
    assert len(done.log.find("rank.recovered")) == 2
    found = explained(done.path)
    assert found.verdict == "link-fault"
    assert found.culprits == (1,)
    assert found.recovered is True


@pytest.mark.faults_between_processes
def test_second_faults_fail_or_hang_the_recovery_calls(tmp_path):
    specs = "uce:rank=0,op=1", "ecc:rank=0,call=stop_device", "hang:rank=0,call=restart_device"
    words = (*QUICK_SKIP, "--log", tmp_path / "log", *faults(*specs))
    with start_forked(*words, *case("field_cases", "second_fault_in_recovery")) as run:
        warning = run.stderr.readline()
        run.terminate()
        out = run.stdout.read()
    assert "this may never end: rank 0: restart_device waits for the end of hang" in warning
    assert out == "restarting\n"
    first, second, third = explained(tmp_path / "log").findings
    assert "UCE ERROR" in first.summary
    assert "ECC ERROR" in second.summary
    assert "in stop_device" in second.details[0]
    assert "never returned from restart_device" in third.summary
