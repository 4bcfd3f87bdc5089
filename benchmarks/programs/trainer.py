"""Fine-tunes the folder `model` for two steps under Trainer, with FSDP2 or DeepSpeed."""

import sys

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

TOKENS = 2048
PARALLELISM = {
    "fsdp2": {
        "fsdp": "full_shard auto_wrap",
        "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
    },
    "zero3": {
        "deepspeed": {
            "train_micro_batch_size_per_gpu": "auto",
            "bf16": {"enabled": "auto"},
            "gradient_clipping": "auto",
            "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
            "zero_optimization": {
                "stage": 3,
                "offload_optimizer": {"device": "cpu", "pin_memory": True},
                "offload_param": {"device": "cpu", "pin_memory": True},
            },
        }
    },
}

arguments = TrainingArguments(
    "out",
    max_steps=2,
    per_device_train_batch_size=1,
    bf16=True,
    logging_steps=1,
    report_to="none",
    **PARALLELISM[sys.argv[1]],
)
model = AutoModelForCausalLM.from_pretrained("model")
samples = [{"input_ids": row, "labels": row} for row in torch.randint(150_000, (64, TOKENS))]
Trainer(model, arguments, train_dataset=samples).train()
