"""`npu-async plan`, the explanation of out-of-memory errors, and the guard on the host's memory."""

import json
import re
from dataclasses import dataclass

import pytest
from jobs import PROGRAMS, case, replayed, run_forked
from report_logs import reported
from support import ROOT

import npu_async as npu
from npu_async.analysis.plan.answer import Planner
from npu_async.analysis.plan.wording import lines_of

pytestmark = pytest.mark.slow
MIB, GIB = 1 << 20, 1 << 30
WEIGHT = 64 * MIB  # of one layer in planned.py
PROGRESS_LINE = re.compile(r"npu-async: after [\d,]+ s: .*\n")  # A busy machine brings these.


@dataclass
class Planned:
    out: str
    err: str
    log: npu.EventLog
    path: object

    @property
    def answer(self):
        return json.loads(self.out.splitlines()[-1])


@pytest.fixture
def plan(tmp_path):
    """Give a function that plans a program, and replays its log afterwards."""

    def run_plan(*words, status=0):
        path = tmp_path / "plan.jsonl"
        code, out, err = run_forked(("plan", "--timeout", 200, "--log", path, *words))
        assert code == status, f"{out}\n{err}"
        err = PROGRESS_LINE.sub("", err)
        return Planned(out, err, replayed(path), path)

    return run_plan


def line_marked(name):
    lines = (PROGRAMS / "planned.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if line.endswith(f"# {name}")]
    return f"planned.py:{number}"


def about(nbytes):
    return pytest.approx(nbytes, rel=0.02)


def test_a_plan_waits_for_each_optimizers_second_step_and_says_what_holds_the_peak(plan):
    done = plan("--nproc", 1, "--json", *case("planned", "plain"))
    answer, held = done.answer, done.answer["held"]
    assert answer["fits"] == "yes"
    assert answer["steps"] == 4
    assert answer["model_error"] == 0.15, "for its top-k"
    assert held["weights"] == about(3 * WEIGHT)
    assert held["gradients"] >= 3 * WEIGHT
    assert held["optimizer"] == about(6 * WEIGHT)
    assert sum(held.values()) == answer["needed"]
    assert sum(holding["nbytes"] for holding in answer["holdings"]) == answer["peak_allocated"]
    assert answer["peak_reserved"] >= answer["peak_allocated"]
    activation = next(found for found in answer["holdings"] if found["role"] == "activations")
    assert activation["nbytes"] == about(activation["blocks"] * 8 * WEIGHT)
    assert activation["source"].endswith(line_marked("forward"))
    assert any(
        found["role"] == "other" and found["nbytes"] == about(100 * MIB)
        for found in answer["holdings"]
    )
    assert "saving" not in done.out
    assert done.err == ""
    assert npu.explain(done.log).verdict == "ok"


def test_a_job_that_does_not_fit_goes_on_and_each_rank_has_its_own_answer(plan):
    done = plan("--nproc", 3, "--json", *case("planned", "stacks"), status=1)
    answer = done.answer
    with_ddp, with_flat_buffers, too_large = answer["ranks"]
    assert [rank["fits"] for rank in answer["ranks"]] == ["yes", "yes", "no"]
    assert [rank["steps"] for rank in answer["ranks"]] == [2, 2, 2]
    assert answer["rank"] == 2
    assert answer["peak_allocated"] == too_large["peak_allocated"] > 64 * GIB
    assert answer["spare"] == answer["available"] - answer["needed"] < -3 * GIB
    assert with_ddp["held"]["weights"] == about(4 * WEIGHT)
    assert with_ddp["held"]["gradients"] >= 4 * WEIGHT  # its buckets
    assert with_ddp["held"]["hccl"] == 400 * MIB
    assert with_flat_buffers["held"]["activations"] > 0
    assert with_flat_buffers["held"]["weights"] == about(2 * WEIGHT)
    assert with_flat_buffers["held"]["gradients"] == pytest.approx(4 * WEIGHT, rel=0.15)
    assert with_flat_buffers["held"]["optimizer"] == about(3 * 4 * WEIGHT)
    page = reported(done.path, npu.explain(done.log))[0]
    assert "<h1>Fits: no. It is " in page
    assert page.count("<figure>") == 3


def test_pipeline_stages_under_torchrun_are_ended_without_a_word(plan):
    torchrun = ("torchrun", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port")
    done = plan("--", *torchrun, "{port}", *case("planned", "pipeline"))
    assert done.out.startswith("Fits: yes. It has ")
    assert "rank 1 needs" in done.out
    assert "Ranks 0-1 ran 2 optimizer steps" in done.out
    assert "Traceback" not in done.err
    assert "SIG" not in done.err
    assert done.err.count("npu-async:") == 1, "the line that says that it ran by shapes"


def test_a_short_program_that_nearly_fills_its_device_is_marginal_by_its_log_alone(plan):
    done = plan("--nproc", 1, *case("planned", "nearly_full"))
    assert done.out.startswith("Fits: marginal.")
    assert "the margin is 10% of the peak" in done.out
    assert "64.00 MiB  weights" in done.out
    assert "ended with no step of a torch optimizer" in done.out
    planner = Planner()
    for event in done.log:
        planner.feed(event)
    no_step = ["", "Step: no prediction, since no torch optimizer made two steps."]
    assert lines_of(planner.answer("ok", recovered=False)) + no_step == done.out.splitlines()


def test_a_crash_is_neither_yes_nor_no(plan):
    done = plan("--nproc", 1, "--json", *case("planned", "crashes"), status=6)
    assert done.answer["fits"] is None
    assert "ValueError: a bug" in done.err


def test_the_example_counts_gathered_shards_as_weights(plan):
    example = (ROOT / "docs/examples/llama_7b.py", "--layers", 2)
    answer = plan("--nproc", 2, "--json", *example).answer
    layer, ends = 4 * 4096**2 + 3 * 4096 * 11_008, 2 * 32_000 * 4096
    shards = 4 * (2 * layer + ends) // 2
    assert answer["fits"] == "yes"
    assert answer["held"]["optimizer"] == about(2 * shards)
    assert shards <= answer["held"]["weights"] <= 1.01 * 2 * shards
    assert answer["held"]["other"] < 0.01 * answer["peak_allocated"]


def test_an_error_that_the_program_catches_is_explained(job):
    done = job("--nproc", 1, *case("planned", "catches"))
    explanation = npu.explain(done.log)
    [shortage] = explanation.out_of_memory
    assert shortage.requested == 64 * MIB
    assert shortage.source.endswith(line_marked("refused"))
    for text in (done.err, str(explanation), reported(done.path, explanation)[0]):
        assert "out of memory: rank 0 asked npu:0 for 64.00 MiB at " in text
        assert "the limit is 124.86 MiB" in text
        assert "80.00 MiB in 4 tensors: " in text
        assert line_marked("kept") in text
        assert "4.00 MiB in 1 tensor of weights: weight" in text


@pytest.mark.parametrize("device", ["npu", "cpu"])
def test_a_job_that_outgrows_its_share_of_the_host_is_ended_first(job, device):
    done = job(
        "--nproc",
        1,
        *case("planned", "fills_the_host", device),
        status=2,
        NPU_ASYNC_HOST_MEMORY="800M",
    )
    assert "NPU_ASYNC_HOST_MEMORY allows 800.00 MiB" in done.err
    assert "--shapes-only" in done.err
    assert "--shapes-only" in str(npu.explain(done.log))
