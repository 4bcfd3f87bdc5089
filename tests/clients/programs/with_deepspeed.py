"""Trains under ZeRO, saves every second step, and resumes if there is a checkpoint."""

import argparse
from pathlib import Path

import deepspeed
import torch
from digest import print_digest
from transformers import AutoModelForCausalLM

parser = argparse.ArgumentParser()
parser.add_argument("stage", type=int)
parser.add_argument("folder", type=Path)
parser.add_argument("--local_rank", type=int)
options = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained("dense")
config = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 50_000},
}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
assert (engine.device.type, torch.distributed.get_backend()) == ("npu", "hccl")
if (options.folder / "latest").exists():
    engine.load_checkpoint(options.folder)
    print("resumed at", engine.global_steps)
while engine.global_steps < 6:
    seed = torch.Generator().manual_seed(10 * engine.global_steps + engine.global_rank)
    tokens = torch.randint(32, (2, 16), generator=seed).to(engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    if engine.global_steps % 2 == 0:
        engine.save_checkpoint(options.folder)
with deepspeed.zero.GatheredParameters(list(model.parameters())):
    print_digest(model.parameters())
