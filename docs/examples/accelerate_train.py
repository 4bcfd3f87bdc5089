"""Accelerate in mixed precision. With a folder that it has saved to before, it resumes."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset


def train(accelerator: Accelerator, folder: Path, epochs: int = 4) -> torch.nn.Module:
    set_seed(0)
    inputs = torch.randn(32, 4)
    data = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    layers = torch.nn.Linear(4, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    model, optimizer, data = accelerator.prepare(model, optimizer, data)
    done = max((int(path.stem) for path in folder.glob("*.done")), default=0)
    if done:
        accelerator.load_state(folder / str(done))
    for epoch in range(done + 1, epochs + 1):
        for batch, targets in data:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(batch), targets)
            accelerator.backward(loss)
            optimizer.step()
        mean = accelerator.gather(loss.detach()).mean().item()
        accelerator.print(f"epoch {epoch} on {accelerator.device}: loss {mean:.4f}")
        accelerator.save_state(folder / str(epoch))
        accelerator.wait_for_everyone()
        (folder / f"{epoch}.done").touch()
    return model


if __name__ == "__main__":
    accelerator = Accelerator()
    train(accelerator, Path(sys.argv[1]))
    accelerator.end_training()
