"""Reported faults that come from the device's rules: what the program sees, and explain says."""

from typing import NamedTuple

import pytest
from culprits import explained
from jobs import PROGRAMS, QUICK_SKIP, case, faults

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    """What a faulty program prints (`seen`), and what `explain` finds and says of it."""

    seen: list[str]
    verdict: str
    said: list[str]
    status: int = 1
    ranks: int = 1
    fault: tuple[str, ...] = ()


CASES = {
    "float64_repeat": Case(
        ["EZ1001", "DT_DOUBLE, should be in dtype support list [DT_FLOAT,"],
        "error",
        ["aclnnRepeatInterleave"],
    ),
    "complex_index": Case(["EZ1001", "DT_COMPLEX64"], "error", ["aclnnIndex"]),
    "ten_dimensions": Case(["larger than 8 dimensions"], "error", ["aclnnInplaceCopy"]),
    "bad_token": Case(["returned", "507035"], "device-fault", ["it was in embedding at"]),
    "freed_weight": Case(["not allocated yet", "freed by resize_"], "error", []),
    "shrunk_bucket": Case(["507035"], "device-fault", ["used a bad address"], ranks=2),
    "two_on_one_device": Case(
        ["NPU out of memory"], "error", ["another process, of rank 0, holds 36."]
    ),
    "touches_first": Case([], "ok", ["rank 1: a device was used at"], status=0, ranks=2),
    "many_groups": Case(
        ["NPU out of memory"], "error", ["10 communicators hold 3.91 GiB"], ranks=2
    ),
    "clashing_options": Case(["cannot be enabled with"], "error", ["PYTORCH_NPU_ALLOC_CONF="]),
    "freed_too_early": Case([], "race", ["call record_stream"], status=4),
    "missing_wait": Case([], "race", ["wait_stream"], status=4),
    "read_through_numpy": Case([], "race", ["numpy on the host"], status=4),
    "actor_and_reference": Case(
        ["error code is 7", "EJ0003"],
        "error",
        ["another process, of rank 0,", "HCCL_NPU_SOCKET_PORT_RANGE"],
        ranks=4,
    ),
    "shared_by_index": Case(["107001"], "error", ["shared as npu:1", "sees devices 1"]),
    "one_output_in_nz": Case(["EZ1001", "Not support mat2 n = 1 or k = 1"], "error", ["aclnnMm"]),
    "op_timeout": Case(
        ["507014"], "device-fault", ["set_op_timeout_ms, now 30 s"], fault=("hang:rank=0,op=2",)
    ),
    "sync_timeout": Case(
        ["507046"], "device-fault", ["SYNC_TIMEOUT, now 20 s"], fault=("hang:rank=0,op=1",)
    ),
}


def marked_lines(name):
    """Return the places of the program's lines that end with this name as a comment."""
    lines = (PROGRAMS / "device_cases.py").read_text().splitlines()
    return [f"device_cases.py:{n}" for n, line in enumerate(lines, 1) if line.endswith(f"# {name}")]


@pytest.mark.parametrize("name", CASES)
def test_the_faulty_program_fails_as_on_hardware(job, name):
    seen, verdict, said, status, ranks, fault = CASES[name]
    options = ["--nproc", ranks, *QUICK_SKIP, *faults(*fault)]
    if verdict == "race":
        options.append("--check-races")
    done = job(*options, *case("device_cases", name, "faulty"), status=status)
    assert [text for text in seen if text not in done.out + done.err] == []
    found = explained(done.path)
    assert found.verdict == verdict
    assert [text for text in (*said, *marked_lines(name)) if text not in str(found)] == []


@pytest.mark.parametrize("name", CASES)
def test_its_corrected_twin_passes(job, name):
    done = job("--nproc", CASES[name].ranks, "--check-races", *case("device_cases", name, "fixed"))
    found = explained(done.path)
    assert found.verdict == "ok"
    assert found.notes == ()


def test_a_refusal_can_be_made_a_warning(job):
    program = case("device_cases", "complex_index", "faulty")
    [note] = job(*program, NPU_ASYNC_OPERATOR_REFUSALS="warn").log.find("notice")
    assert note.text.startswith("hardware would refuse index, in aclnnIndex")


def test_a_variable_that_is_not_emulated_gets_one_note(job):
    done = job(*case("device_cases", "bad_token", "fixed"), PER_STREAM_QUEUE="1")
    assert done.err.count("PER_STREAM_QUEUE has an effect on hardware") == 1
