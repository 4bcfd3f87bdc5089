"""What a client's job left behind."""

import json
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")
# What shows that a tuning tool's NPU code paths were on, for each model.
KERNELS = {
    "dense": {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"},
    "moe": {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"},
}
UCE = ("--fault", "uce:rank=1,step=3,target=param")


def losses(folder):
    """Return the losses that a Trainer's last checkpoint has logged."""
    states = [json.loads(path.read_text()) for path in folder.rglob("trainer_state.json")]
    history = max(states, key=lambda state: state["global_step"])["log_history"]
    return [entry["loss"] for entry in history if "loss" in entry]


def digests(job):
    """Return the lines in which a job's ranks have printed a digest of their weights."""
    return [line for line in job.out.splitlines() if line.startswith("weights ")]


def operators(job):
    """Return the names of the fused operators that a job has used."""
    return {event.name for event in job.log.find("call.first_use")}


def assert_same_falling_loss(found, expected, tolerance):
    found, expected = losses(found), losses(expected)
    assert found == pytest.approx(expected, rel=tolerance)
    assert found[-1] < found[0]


def assert_failed_on_the_uce(job):
    assert job.log.find("fault.injected")[0].tensor.endswith("weight")
    assert "UCE ERROR" in job.log.find("host.raised", rank=1)[0].error
