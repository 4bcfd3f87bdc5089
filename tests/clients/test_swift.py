import pytest
from results import losses, operators

KERNELS = {
    "dense": {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"},
    "moe": {"npu_grouped_matmul", "npu_moe_token_permute", "npu_moe_token_unpermute"},
}
SETTINGS = """
    --dataset data/sums.json --template qwen3 --torch_dtype float32 --max_steps 6 --lora_dropout 0
    --learning_rate 0.01 --logging_steps 1 --per_device_train_batch_size 4 --report_to none
    --gradient_accumulation_steps 1 --dataloader_num_workers 0 --check_model false
    --bf16 false --fp16 false
""".split()


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("model", KERNELS)
def test_the_loss_agrees_with_the_cpu(client, model, tuning):
    def command(device):
        kind = "qwen3_moe" if model == "moe" else "qwen3"
        own = ("--model", model, "--model_type", kind, "--tuner_type", tuning)
        return "swift", "sft", *SETTINGS, *own, "--output_dir", f"{model}-{tuning}-{device}"

    job = client.on_npu("--devices", 1, "--", *command("npu"))
    assert operators(job) >= KERNELS[model]
    client.on_cpu(*command("cpu"), "--use_cpu", "true")
    found, expected = (losses(client.folder / f"{model}-{tuning}-{on}") for on in ("npu", "cpu"))
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < found[0]
