import pytest
from results import KERNELS, UCE, assert_failed_on_the_uce, assert_same_falling_loss, operators

SETTINGS = """
    --dataset data/sums.json --template qwen3 --torch_dtype float32 --max_steps 6 --lora_dropout 0
    --learning_rate 0.01 --logging_steps 1 --per_device_train_batch_size 4 --report_to none
    --gradient_accumulation_steps 1 --dataloader_num_workers 0 --check_model false
    --bf16 false --fp16 false
""".split()


def command(name, model, tuning):
    kind = "qwen3_moe" if model == "moe" else "qwen3"
    own = ("--model", model, "--model_type", kind, "--tuner_type", tuning, "--output_dir", name)
    return "swift", "sft", *SETTINGS, *own


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("model", KERNELS)
def test_the_loss_agrees_with_the_cpu(client, model, tuning):
    npu, cpu = (f"{model}-{tuning}-{device}" for device in ("npu", "cpu"))
    job = client.on_npu("--devices", 1, "--", *command(npu, model, tuning))
    assert operators(job) >= KERNELS[model]
    client.on_cpu(*command(cpu, model, tuning), "--use_cpu", "true")
    assert_same_falling_loss(client.folder / npu, client.folder / cpu, 1e-4)


def test_a_fault_reaches_the_ranks_that_it_launches(client):
    words = ("env", "NPROC_PER_NODE=2", *command("faulted", "moe", "full"))
    assert_failed_on_the_uce(client.on_npu("--devices", 2, *UCE, "--", *words, status=1))
