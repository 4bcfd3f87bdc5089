"""The predicted step of a job of real processes."""

import contextlib
import json
import subprocess
import sys

import pytest
from jobs import PROGRAMS, replayed, run_forked
from report_logs import reported

from npu_async.analysis.plan.step_wording import time_in_words

pytestmark = pytest.mark.slow
_FIGURES = ("step_seconds", "step_seconds_range", "shares", "step_error", "step_ranks")


@contextlib.contextmanager
def machine_under_load():
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def answer_of(*words):
    status, out, err = run_forked((*words, "--nproc", 2, "--json", PROGRAMS / "timed.py"))
    assert status == 0, f"{out}\n{err}"
    return json.loads(out.splitlines()[-1])


def test_a_plan_its_log_and_a_run_under_load_all_give_the_same_step(tmp_path):
    planned = answer_of("plan", "--log", log := tmp_path / "plan.jsonl")
    with machine_under_load():
        ran = answer_of("run", "--shapes-only")
    assert [ran[name] for name in _FIGURES] == [planned[name] for name in _FIGURES]
    assert f"Step: {time_in_words(planned['step_seconds'])} predicted" in reported(log)[0]

    events = replayed(log)
    ends = [(end.optimizer, end.number) for end in events.find("call.step_ended") if end.rank == 0]
    assert ends == [(0, 1), (1, 1), (0, 2), (1, 2)]
    assert any(times.thread for times in events.find("call.op_times")), "the loader's"
    # The eleven products of a step take no less than the chip's peak of 295 TFLOP/s allows.
    assert planned["step_seconds"] * planned["shares"]["compute"] > 11 * 2 * 2048**3 / 295e12
    assert planned["shares"]["communication"] > 0


def test_a_long_second_step_is_left_early_only_by_a_rank_whose_peak_has_come(tmp_path):
    def plan_of(*words):
        program = PROGRAMS / "long_step.py", "late_peak"
        status, out, err = run_forked(("plan", *words, "--nproc", 2, "--json", *program))
        assert status == 0, f"{out}\n{err}"
        return json.loads(out.splitlines()[-1])

    early = plan_of("--log", log := tmp_path / "plan.jsonl")
    whole = plan_of("--fault", "slow:rank=0,factor=2")
    reports = {report.rank: report for report in replayed(log).find("memory.peaks")}
    assert (reports[0].passes_run, reports[0].passes_of_a_step) == (8, 48)
    assert [[rank["steps"] for rank in plan["ranks"]] for plan in (early, whole)] == [
        [1, 2],
        [2, 2],
    ]
    for name in ("peak_allocated", "peak_reserved", "needed"):
        assert [rank[name] for rank in early["ranks"]] == [rank[name] for rank in whole["ranks"]]
    assert early["step_seconds"] == pytest.approx(whole["healthy_step_seconds"], rel=0.01)
    assert early["tokens_per_step"] == whole["tokens_per_step"] == 2 * 48 * 4096
    assert early["checkpoint"]["bytes"] == whole["checkpoint"]["bytes"]
