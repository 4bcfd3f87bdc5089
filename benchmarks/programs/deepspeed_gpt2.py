"""A small GPT-2 under ZeRO 2. It saves every second step in a folder, and resumes from there."""

import sys
from pathlib import Path

import deepspeed
import torch
from transformers import GPT2Config, GPT2LMHeadModel

CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 50_000},
}

folder = Path(sys.argv[-1])  # DeepSpeed's launcher puts --local_rank first.
torch.manual_seed(0)
sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)
if (folder / "latest").exists():
    engine.load_checkpoint(folder)
while engine.global_steps < 6:
    seed = torch.Generator().manual_seed(10 * engine.global_steps + engine.global_rank)
    tokens = torch.randint(50, (2, 16), generator=seed).to(engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    if engine.global_steps % 2 == 0:
        engine.save_checkpoint(folder)
