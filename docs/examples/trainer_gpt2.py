"""A small GPT-2 under the Transformers Trainer. It resumes from the folder's last checkpoint."""

import sys
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def make_trainer(folder: Path, dropout: float = 0.1, **options: object) -> Trainer:
    set_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))
    texts = (torch.randint(50, (64, 1)) + torch.arange(16)) % 50
    data = [{"input_ids": text, "labels": text} for text in texts]
    steps = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 5e-3}
    arguments = TrainingArguments(str(folder), disable_tqdm=True, **steps | options)
    return Trainer(model, arguments, train_dataset=data)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    make_trainer(folder).train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
