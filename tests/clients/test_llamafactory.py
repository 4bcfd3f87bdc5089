import json

import pytest
from results import KERNELS, UCE, assert_failed_on_the_uce, assert_same_falling_loss, operators

SETTINGS = {
    "stage": "sft",
    "do_train": True,
    "dataset": "sums",
    "template": "qwen",
    "max_steps": 6,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "per_device_train_batch_size": 4,
    "report_to": "none",
}


def command(client, name, model, tuning, **own):
    own |= {"model_name_or_path": model, "finetuning_type": tuning, "output_dir": name}
    (client.folder / f"{name}.yaml").write_text(json.dumps(SETTINGS | own))
    return "llamafactory-cli", "train", f"{name}.yaml"


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("model", KERNELS)
def test_the_loss_agrees_with_the_cpu(client, model, tuning):
    npu, cpu = (f"{model}-{tuning}-{device}" for device in ("npu", "cpu"))
    job = client.on_npu(
        "--devices", 1, "--", *command(client, npu, model, tuning, use_v1_kernels=True)
    )
    assert operators(job) >= KERNELS[model]
    client.on_cpu(*command(client, cpu, model, tuning, use_cpu=True))
    assert_same_falling_loss(client.folder / npu, client.folder / cpu, 1e-4)


def test_a_fault_reaches_the_ranks_that_it_launches(client):
    words = command(client, "faulted", "moe", "full", use_v1_kernels=True, bf16=True)
    assert_failed_on_the_uce(client.on_npu("--devices", 2, *UCE, "--", *words, status=1))
