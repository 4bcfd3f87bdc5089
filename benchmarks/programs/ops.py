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


def check(on_npu, on_cpu):
    for _ in range(5):
        torch.testing.assert_close(on_npu().cpu(), on_cpu(), rtol=0, atol=1e-5)


def main():
    check(small_add("npu"), small_add("cpu"))
    # The two devices draw other numbers. A step moves the loss by about 0.005.
    check(training_step("npu", dropout=0), training_step("cpu", dropout=0))
    results = {}
    for name, make, repeats in (
        ("training step", training_step, 10),
        ("16-element add", small_add, 50_000),
    ):
        works = make("npu"), make("cpu")
        rounds = [[1e6 * seconds_each(work, repeats) for work in works] for _ in range(ROUNDS)]
        results[name] = list(zip(*rounds, strict=True))
    print(json.dumps(results))


if __name__ == "__main__":
    main()
