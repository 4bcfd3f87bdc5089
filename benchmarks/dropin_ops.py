"""Ops on the emulated device beside plain CPU torch, in turns within one process.

npu-async run benchmarks/dropin_ops.py
"""

import statistics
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
    print(f"{'':32}{'CPU µs':>10}{'npu µs':>10}{'ratio':>8}  range")
    for name, make, repeats, is_random in (
        ("16-element add", small_add, 50_000, False),
        ("training step", training_step, 10, True),
        ("training step, no dropout", lambda device: training_step(device, 0.0), 10, False),
    ):
        cpu, npu = make("cpu"), make("npu")
        tolerance = {"rtol": 0, "atol": 0.02} if is_random else {}
        for _ in range(3):
            torch.testing.assert_close(npu().cpu(), cpu(), **tolerance)
        rounds = [(seconds_each(cpu, repeats), seconds_each(npu, repeats)) for _ in range(ROUNDS)]
        ratios = [ours / theirs for theirs, ours in rounds]
        theirs, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:32}{theirs:10.1f}{ours:10.1f}{statistics.median(ratios):8.2f}  {spread}")


if __name__ == "__main__":
    main()
