"""What the program sees in faults that people have reported. The programs make the assertions.

Those that need only one process and no fault are in on_device/.
"""

import signal

import pytest
from jobs import QUICK_SKIP, case, faults, start
from support import SECOND

pytestmark = pytest.mark.slow
TWO = ("--nproc", 2, *QUICK_SKIP)
NO_WATCHDOG = {"TORCH_HCCL_ASYNC_ERROR_HANDLING": "0"}
# The faults, and how long the first rank to fail has waited by then.
CASES = {
    "late_to_connect": (["delay:rank=1,collective=1,seconds=200"], 140),
    "both_send_first": ([], 1836),
    "skips_a_collective": ([], 1836),
    "works_alone": (["delay:rank=0,collective=2,seconds=2000"], 1836),
    "float_on_one_rank": ([], 0),
}


@pytest.mark.faults_between_processes
@pytest.mark.parametrize("name", CASES)
def test_the_faulty_program_fails_as_on_hardware(job, name):
    specs, seconds = CASES[name]
    done = job(*TWO, *faults(*specs), *case("field_cases", name, "faulty"), **NO_WATCHDOG)
    assert seconds <= done.log.find("host.raised")[0].t_ns / SECOND < seconds + 20


@pytest.mark.parametrize("name", CASES)
def test_its_corrected_twin_passes(job, name):
    done = job(*TWO, *faults(*CASES[name][0]), *case("field_cases", name, "fixed"))
    assert not done.log.find("host.raised", "rank.died")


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


@pytest.mark.faults_between_processes
def test_a_link_that_comes_back(job):
    link = faults("link:rank=1,collective=2,seconds=0.2")
    done = job(*TWO, *link, *case("field_cases", "link_comes_back"))
    assert len(done.log.find("rank.recovered")) == 2


@pytest.mark.faults_between_processes
def test_second_faults_fail_or_hang_the_recovery_calls():
    specs = "uce:rank=0,op=1", "ecc:rank=0,call=stop_device", "hang:rank=0,call=restart_device"
    with start(
        *QUICK_SKIP, *faults(*specs), *case("field_cases", "second_fault_in_recovery")
    ) as run:
        warning = run.stderr.readline()
        run.terminate()
        out = run.stdout.read()
    assert "this may never end: rank 0: restart_device waits for the end of hang" in warning
    assert out == "restarting\n"
