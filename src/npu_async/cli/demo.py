"""`npu-async demo`: train twice, once with a fault, and compare."""

from dataclasses import dataclass
from pathlib import Path

import torch

import npu_async as npu
from npu_async.cli.demo_job import STEPS, Training


@dataclass(frozen=True)
class DemoResult:
    fault: npu.Fault
    log: npu.EventLog
    differing_ranks: list[int]


async def train(
    ranks: int, seed: int, faults: list[npu.Fault], log: Path | None = None, repair: bool = True
) -> tuple[list[list[torch.Tensor]], npu.EventLog]:
    async with npu.Cluster(ranks, seed=seed, faults=faults, log=log) as cluster:
        weights = await Training(cluster, seed, repair).run()
    return weights, cluster.log


def same_bits(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


async def demo(ranks: int, seed: int, log: Path | None, repair: bool) -> DemoResult:
    fault = npu.Fault("uce", rank=min(3, ranks - 1), step=STEPS // 2, target="param")
    # The fault-free run goes first, and takes torch's one-off start-up costs out of the latencies.
    expected, _ = await train(ranks, seed, [])
    weights, events = await train(ranks, seed, [fault], log, repair)
    differing = [rank for rank in range(ranks) if not same_bits(weights[rank], expected[rank])]
    return DemoResult(fault, events, differing)
