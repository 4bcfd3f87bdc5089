"""The tokens, throughput and checkpoint that `npu-async plan` finds for whole folded jobs."""

import json

import pytest
from jobs import case, run_forked

pytestmark = pytest.mark.slow
SAMPLES, TOKENS = 32, 32 * 64  # of the global batch in trained_layouts.py
POSITIONS, PARAMETERS = 64 * 256, (64 + 2048 + 8 * 256) * 256


def planned(layout, *options):
    words = ("plan", "--timeout", 200, "--nproc", 4, "--nnodes", 2, *options)
    status, out, err = run_forked((*words, *case("trained_layouts", layout)))
    assert status == 0, f"{out}\n{err}"
    return out


@pytest.mark.parametrize(
    ("layout", "parameters", "has_replica"),
    [("hsdp_and_tensor", PARAMETERS, True), ("zero_1", PARAMETERS, False)],
)
def test_what_ranks_share_counts_once(layout, parameters, has_replica):
    answer = json.loads(planned(layout, "--json").splitlines()[-1])
    checkpoint = answer["checkpoint"]
    assert (answer["tokens_per_step"], answer["samples_per_step"]) == (TOKENS, SAMPLES)
    assert answer["tokens_per_second"] == pytest.approx(TOKENS / answer["step_seconds"])
    assert answer["samples_per_second"] == pytest.approx(SAMPLES / answer["step_seconds"])
    assert checkpoint["weight_bytes"] == pytest.approx(4 * parameters, rel=1e-3)
    assert checkpoint["bytes_range"] == pytest.approx([12 * parameters] * 2, rel=1e-3)
    assert checkpoint["in_place"]["has_replica"] is has_replica
    assert checkpoint["hang_timeout_seconds"] == 1836
    assert checkpoint["seconds_between_failures"] == pytest.approx(86_400_000 / 0.47 / 8)


def test_a_pipeline_has_its_batch_once_and_the_text_names_what_was_given():
    out = planned("pipeline", "--failure-rate", 4, "--storage-bandwidth", 0.001)
    assert f"A step has {TOKENS:,} tokens in {SAMPLES} samples." in out
    assert f"A checkpoint has {12 * (PARAMETERS - POSITIONS) / 1e6:.1f} MB" in out
    assert "It takes 13 s to save, and the job fails every 31 days on average." in out
    assert "4 failures in 1,000 device-days, as given, and assume 2 to 8" in out
    assert "As given: 0.001 GB/s to save" in out
    assert "No accuracy was measured" in out


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--failure-rate", "0"),
        ("--storage-bandwidth", "nan"),
        ("--restart-seconds", "-1"),
        ("--checkpoint-size", "inf"),
    ],
)
def test_a_bad_figure_of_the_cluster_is_refused_before_the_job_starts(option, value):
    status, _, err = run_forked(("plan", option, value, "--", "false"))
    assert status == 2
    assert f"{option} must be " in err
