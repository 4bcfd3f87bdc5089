import functools
import json
import os
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from results import PROGRAMS, operators

import npu_async as npu

PROGRAM = PROGRAMS / "with_vllm.py"
LAUNCHES = PROGRAMS / "triton_launches.py"
PYTEST = ("pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
# Without the first two, vLLM reports its use to a server and looks for a route to the internet.
# vllm-ascend's compiler fails ahead of time on a torch as new as this one, with or without an NPU.
ENV = ("env", "VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", "VLLM_USE_AOT_COMPILE=0")
ATTENTION = {"npu_fused_infer_attention_score", "_npu_reshape_and_cache", "npu_add_rms_norm_bias"}
OPERATORS = {
    "dense": ATTENTION,
    "moe": ATTENTION | {"moe_gating_top_k", "npu_moe_init_routing_custom", "npu_grouped_matmul"},
}
GIB = 1 << 30
CHECKOUT = os.environ.get("VLLM_ASCEND_CHECKOUT")


def printed(text, name):
    return json.loads(re.search(rf"^{name} (.*)$", text, re.MULTILINE)[1])


def generate(client, model, *faults, status=0, **options):
    command = (*ENV, "python", PROGRAM, "vllm", model, json.dumps(options))
    return client.on_npu("--timeout", 800, "--devices", 2, *faults, "--", *command, status=status)


@functools.cache
def tokens_of_transformers(client, model):
    return printed(client.on_cpu("python", PROGRAM, "transformers", model).stdout, "tokens")


@pytest.mark.parametrize("model", OPERATORS)
def test_eager_mode_gives_the_greedy_tokens_from_a_cache_that_fills_the_device(client, model):
    job = generate(client, model, dtype="float32", enforce_eager=True)
    assert printed(job.out, "tokens") == tokens_of_transformers(client, model)
    assert operators(job) >= OPERATORS[model]
    for rank in (0, 1):
        assert sum(block.nbytes for block in job.log.find("call.allocate", rank=rank)) > 55 * GIB
    assert printed(job.out, "host_bytes") < 6 * GIB


@pytest.mark.parametrize("model", OPERATORS)
def test_graph_mode_gives_the_greedy_tokens(client, model):
    job = generate(client, model, dtype="float32")
    assert printed(job.out, "tokens") == tokens_of_transformers(client, model)
    for rank in (0, 1):
        assert len(job.log.find("call.replay_graph", rank=rank)) >= 7


def test_the_default_dtype_runs(client):
    job = generate(client, "moe", enforce_eager=True)
    assert "dtype=torch.bfloat16" in job.out
    # Later tokens may differ, where rounding decides between two near logits.
    found, expected = printed(job.out, "tokens"), tokens_of_transformers(client, "moe")
    assert [tokens[0] for tokens in found] == [tokens[0] for tokens in expected]


def test_a_fault_in_a_worker_is_blamed_on_it(client):
    fault = ("--fault", "uce:rank=0,collective=30")
    small = {"max_num_batched_tokens": 256, "max_num_seqs": 4}
    job = generate(client, "dense", *fault, status=1, enforce_eager=True, **small)
    explanation = npu.explain(job.path)
    assert explanation.verdict == "device-fault"
    assert list(explanation.culprits) == [0]


def test_what_triton_kernels_compute(client):
    own = ("--noconftest", "-c", os.devnull, PROGRAMS / "triton_language.py")
    assert " passed" in client.on_npu("--", *PYTEST, *own).out


def test_a_triton_kernel_waits_behind_a_collective(client):
    job = client.on_npu("--nproc", 2, LAUNCHES, "behind_a_collective")
    queued = {launch.name for launch in job.log.find("call.launch", rank=0)}
    assert queued >= {"double", "count_to"}


def test_a_triton_kernel_races_only_through_what_it_writes(client):
    job = client.on_npu("--nproc", 1, LAUNCHES, "on_two_streams", status=4)
    [race] = job.log.find("call.race")
    assert "double" in race.first.name
    assert "neg" in race.second.name


def test_a_triton_kernel_passes_damage_on(client):
    fault = ("--fault", "bitflip:rank=1,collective=2,target=grad")
    job = client.on_npu(*fault, "--nproc", 2, LAUNCHES, "in_training", status=5)
    assert [hit.label for hit in job.log.find("fault.injected")] == ["grad"]


def test_a_triton_kernel_counts_as_one_op(client):
    job = client.on_npu("--fault", "aicore:rank=0,op=3", "--nproc", 1, LAUNCHES, "alone", status=1)
    assert job.out.count("launched") == 2
    assert "507015" in job.err


def needs_no_more_than_an_npu(path):
    """Return whether its CI sends a test file to NPUs, and it needs no download or quantization."""
    is_sent = path.parent.name in ("a2", "a3_2")
    return is_sent and "quantization" not in path.parts and not path.stem.endswith("_precision")


@pytest.mark.skipif(not CHECKOUT, reason="VLLM_ASCEND_CHECKOUT names no checkout of vllm-ascend")
def test_most_of_its_own_tests_for_npus_pass(client):
    # Only the tests are copied, so that they import the installed package and not its source.
    copy = shutil.copytree(Path(CHECKOUT).expanduser() / "tests/ut", client.folder / "tests/ut")
    (copy.parent / "__init__.py").touch()
    files = sorted(path.relative_to(client.folder) for path in copy.rglob("test_*.py"))
    chosen = filter(needs_no_more_than_an_npu, files)
    command = (*ENV, *PYTEST, "--junitxml", "results.xml", *chosen)
    job = client.on_npu("--timeout", 800, "--", "sh", "-c", '"$@" || true', "sh", *command)
    cases = ElementTree.parse(client.folder / "results.xml").iter("testcase")
    ran = [case for case in cases if case.find("skipped") is None]
    passed = [case for case in ran if case.find("failure") is case.find("error") is None]
    assert len(ran) > 400
    assert len(passed) >= 0.9 * len(ran), job.out[-8000:]
