import functools
import json
import re

import pytest
from results import KERNELS, operators

SETTINGS = """
    -m torchtitan_npu.entry --model.flavor debugmodel --model.hf_assets_path dense --debug.seed 0
    --training.dataset c4_test --training.dataset_path corpus --training.steps 4
    --training.seq_len 16 --training.local_batch_size 2 --lr_scheduler.warmup_steps 1
    --checkpoint.enable --checkpoint.interval 2 --metrics.log_freq 1
    --metrics.disable_color_printing
""".split()
# The ranks that a layout's own degree leaves are FSDP2's.
LAYOUTS = {
    "dense": (4, "--model.name llama3 --parallelism.tensor_parallel_degree 2"),
    "moe": (2, "--model.name deepseek_v3 --parallelism.expert_parallel_degree 2"),
}
CONVERTERS = {"dense": "npu_rms_norm,npu_rope", "moe": "npu_rms_norm,npu_rope,npu_permute,npu_gmm"}
CONVERTED = {
    "dense": {"npu_rms_norm", "npu_rotary_mul"},
    "moe": KERNELS["dense"] | KERNELS["moe"],
}


@pytest.fixture(scope="module", autouse=True)
def corpus(client):
    rows = [{"text": f"{a} + {b} is {a + b}."} for a in range(20) for b in range(20)]
    (client.folder / "corpus").mkdir()
    (client.folder / "corpus/train.json").write_text(json.dumps(rows))


@functools.cache  # Two tests need the same healthy run.
def train(client, model, folder, *options, converts=True):
    ranks, layout = LAYOUTS[model]
    converters = ("--model.converters", CONVERTERS[model]) if converts else ()
    own = (*layout.split(), *converters, "--job.dump_folder", f"{model}-{folder}")
    return client.on_npu("--nproc", ranks, *options, *SETTINGS, *own)


def losses(job):
    """Return the last loss that the job has printed for each step."""
    lines = re.findall(r"step: +(\d+) +loss: +([\d.]+)", job.out + job.err)
    return {int(step): float(loss) for step, loss in lines}


@pytest.mark.parametrize("model", LAYOUTS)
def test_a_killed_rank_and_a_resume_give_the_fault_free_losses(client, model):
    healthy = train(client, model, "healthy")
    assert operators(healthy) >= CONVERTED[model]
    assert losses(healthy)[4] < losses(healthy)[1]

    resumed = train(client, model, "resumed", "--max-restarts", 1, "--fault", "kill:rank=1,step=3")
    assert [event.rank for event in resumed.log.find("fault.injected")] == [1]
    assert "Training starts at step 3" in resumed.out + resumed.err
    assert losses(resumed) == losses(healthy)


def test_the_converters_leave_the_losses_as_they_are(client):
    converted = train(client, "dense", "healthy")
    plain = train(client, "dense", "plain", converts=False)
    assert not operators(plain)
    assert len(losses(plain)) == 4
    assert losses(converted) == pytest.approx(losses(plain), rel=2e-3)  # both compute in bfloat16
