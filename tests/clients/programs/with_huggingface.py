"""Trainer, Accelerate, TRL, PEFT and diffusers. Each job resumes if it finds a checkpoint."""

import sys
from pathlib import Path

import torch
import transformers
from digest import print_digest

STEPS = 6
ARGUMENTS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.01,
    "logging_steps": 1,
    "save_steps": 2,
    "report_to": "none",
    "disable_tqdm": True,
    "use_cpu": not torch.accelerator.is_available(),
}


def load(name="dense", **options):
    transformers.set_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def examples():
    rows = torch.randint(32, (64, 16), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(folder, optim="adamw_torch"):
    arguments = transformers.TrainingArguments(folder, optim=optim, **ARGUMENTS)
    job = transformers.Trainer(load(attention_dropout=0.1), arguments, train_dataset=examples())
    job.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    print("optimizer", type(job.optimizer.optimizer).__name__)
    print_digest(job.model.parameters())


def accelerate(folder):
    from accelerate import Accelerator

    from torch_npu.optim import NpuFusedAdamW

    accelerator, model = Accelerator(mixed_precision="bf16"), load(attention_dropout=0.1).train()
    model, optimizer = accelerator.prepare(model, NpuFusedAdamW(model.parameters(), lr=0.01))
    first = max((int(path.name) for path in Path(folder).glob("*")), default=0)
    if first:
        accelerator.load_state(f"{folder}/{first}")
    for step in range(first, STEPS):
        tokens = examples()[2 * step + accelerator.process_index]["labels"][None].npu()
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        if step % 2:
            accelerator.wait_for_everyone()  # or a dead rank would leave half a checkpoint
            accelerator.save_state(f"{folder}/{step + 1}")
    print_digest(model.parameters())


def trl_with_peft(folder):
    import datasets
    import peft
    import trl

    texts = [{"text": f"{n} and {n} are {2 * n}."} for n in range(64)]
    trl.SFTTrainer(
        load(),
        trl.SFTConfig(folder, **ARGUMENTS, bf16=False, loss_type="nll"),
        train_dataset=datasets.Dataset.from_list(texts),
        processing_class=transformers.AutoTokenizer.from_pretrained("dense"),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    ).train()


def diffusion():
    from diffusers.models.attention import BasicTransformerBlock
    from diffusers.models.attention_processor import AttnProcessorNPU
    from diffusers.models.normalization import RMSNorm

    torch.manual_seed(0)
    block = BasicTransformerBlock(32, 2, 16, activation_fn="geglu")
    model, device = torch.nn.Sequential(block, RMSNorm(32, 1e-6)), "cpu"
    if torch.accelerator.is_available():
        device = "npu"
        block.attn1.set_processor(AttnProcessorNPU())
    model.to(device, torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    noisy, clean = torch.randn(2, 2, 8, 32).to(device, torch.bfloat16)
    for _ in range(STEPS):
        loss = (model(noisy) - clean).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
