"""Times a training step of a wide model by shapes, and the same under torch's FakeTensorMode."""

import json
import time

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_npu  # noqa: F401

LAYERS, WIDTH, TOKENS, ROUNDS = 8, 4096, 2048, 7


def stepper(device):
    """Return a function that takes one step of AdamW, and gives its milliseconds."""
    layers = [
        torch.nn.TransformerEncoderLayer(WIDTH, 32, 4 * WIDTH, 0.0, batch_first=True, device=device)
        for _ in range(LAYERS)
    ]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def step():
        began = time.perf_counter()
        model(torch.randn(1, TOKENS, WIDTH, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "npu":
            torch.npu.synchronize()
        return 1000 * (time.perf_counter() - began)

    return step


ours, fake = stepper("npu"), FakeTensorMode()
with fake:
    theirs = stepper("cpu")
figures = [], []
for _ in range(1 + ROUNDS):
    figures[0].append(ours())
    with fake:
        figures[1].append(theirs())
print(json.dumps([side[1:] for side in figures]))  # The first step fills both sides' caches.
