"""Ops on the emulated device beside plain CPU torch, in turns within one process."""

import json
import time

import torch

ROUNDS = 15


def small_add(device):
    tensor = torch.ones(16, device=device)
    return lambda: tensor + tensor


def training_step(device, dropout=0.1):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout, batch_first=True).to(device)
    optimizer = torch.optim.AdamW(layer.parameters())
    batch = torch.randn(8, 64, 128).to(device)

    def step():
        optimizer.zero_grad()
        loss = layer(batch).sin().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def seconds_each(work, repeats):
    began = time.perf_counter()
    for _ in range(repeats):
        result = work()
    result.cpu()
    return (time.perf_counter() - began) / repeats


def main():
    results = {}
    for name, make, repeats, is_random in (
        ("training step", training_step, 10, True),
        ("16-element add", small_add, 50_000, False),
    ):
        works = make("npu"), make("cpu")
        tolerance = {"rtol": 0, "atol": 0.02} if is_random else {}
        for _ in range(3):
            torch.testing.assert_close(works[0]().cpu(), works[1](), **tolerance)
        rounds = [[1e6 * seconds_each(work, repeats) for work in works] for _ in range(ROUNDS)]
        results[name] = list(zip(*rounds, strict=True))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
