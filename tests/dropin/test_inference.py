"""The steps and the result of a job that has no optimizer."""

import json

import pytest
from jobs import case, faults, run_forked

import npu_async as npu


def inference(name, *args):
    return "--nproc", 1, *case("inference", name, *args)


@pytest.mark.parametrize("program", ["serve", "serve_by_a_graph"])
def test_a_step_is_one_pass_through_a_model_and_its_head_or_one_replay(job, program):
    done = job(*faults("uce:rank=0,forward=3,target=param"), *inference(program), status=1)
    assert [line.split()[0] for line in done.out.splitlines()] == ["0", "1"]
    assert len(done.log.find("call.inference_step")) == 3
    assert npu.explain(done.log).verdict == "device-fault"


def test_an_evaluation_before_the_optimizer_is_no_step(job):
    done = job(*faults("aicore:rank=0,step=2"), *inference("evaluate_and_then_learn"), status=1)
    assert done.out.splitlines() == ["stepped 1"]


def test_a_fault_at_an_optimizers_step_says_what_counts_inference(job):
    done = job(*faults("aicore:rank=0,step=2"), *inference("serve"), status=3)
    assert "forward= counts those of inference" in done.err


@pytest.mark.parametrize(("on_error", "status"), [("retry", 0), ("drop", 5)])
def test_a_comparison_needs_every_value_that_was_read(job, on_error, status):
    words = ("--compare", *faults("suspect-mem:rank=0,forward=2"), *inference("serve", on_error))
    done = job(*words, status=status)
    if on_error == "retry":
        assert "checked: 5 values that the fault-free run read from the device" in done.err
        assert "not checked: the order of those reads" in done.err
    else:
        assert "1 of the 5 values that it read from the device never came" in done.err


def test_values_that_differ_with_no_fault_are_not_compared(job):
    done = job(
        "--compare", *faults("delay:rank=0,forward=3,seconds=0"), *inference("serve_at_random")
    )
    assert "differs even with no fault, so it is not compared" in done.err
    assert "were read again" not in done.err


def test_explore_finds_a_dropped_request_and_its_command_repeats_that(tmp_path):
    options = ("--kinds", "suspect-mem", "--budget", 2, "--out", tmp_path, "--json")
    status, out, err = run_forked(["explore", *options, *inference("serve", "drop")])
    assert status == 1, err
    found = json.loads(out)
    assert {cell["phase"] for cell in found["coverage"]} == {"forward"}
    [failure] = found["failures"]
    assert failure["how"] == "wrong-result"
    assert run_forked(failure["command"].split()[1:])[0] == 5
