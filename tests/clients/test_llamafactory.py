import json

import pytest
from results import losses, operators

KERNELS = {
    "dense": {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"},
    "moe": {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"},
}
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


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("model", KERNELS)
def test_the_loss_agrees_with_the_cpu(client, model, tuning):
    def command(device, **own):
        name = f"{model}-{tuning}-{device}"
        own |= {"model_name_or_path": model, "finetuning_type": tuning, "output_dir": name}
        (client.folder / f"{name}.json").write_text(json.dumps(SETTINGS | own))
        return "llamafactory-cli", "train", f"{name}.json"

    job = client.on_npu("--devices", 1, "--", *command("npu", use_v1_kernels=True))
    assert operators(job) >= KERNELS[model]
    client.on_cpu(*command("cpu", use_cpu=True))
    found, expected = (losses(client.folder / f"{model}-{tuning}-{on}") for on in ("npu", "cpu"))
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < found[0]
