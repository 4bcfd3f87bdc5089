"""`npu-async demo`: train twice, once with faults, and compare."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

import npu_async as npu
from npu_async.cli.demo_job import STEPS, GaveUpError, Training


@dataclass(frozen=True)
class DemoResult:
    faults: Sequence[npu.Fault]
    log: npu.EventLog
    problem: str | None


def _same_bits(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


async def demo(
    ranks: int, seed: int, faults: Sequence[npu.Fault], log: Path | None, repair: bool
) -> DemoResult:
    """Train with no fault and then with the faults, and compare the final weights."""
    faults = faults or [npu.Fault("uce", rank=min(3, ranks - 1), step=STEPS // 2, target="param")]
    faulty = npu.Cluster(ranks, seed=seed, faults=faults, log=log)
    # The fault-free run goes first, and takes torch's one-off start-up costs out of the latencies.
    async with npu.Cluster(ranks, seed=seed) as healthy:
        expected = await Training(healthy, seed).run()
    weights = None
    try:
        async with faulty:
            weights = await Training(faulty, seed, repair).run()
    except (GaveUpError, npu.RunError, npu.StuckError) as error:
        if weights is None:
            return DemoResult(faults, faulty.log, f"The job failed: {error}")
        # Otherwise the cluster has found the state corrupted, which the comparison shows too.
    differing = ranks - sum(map(_same_bits, weights, expected))
    problem = f"Final weights differ from the fault-free run's on {differing} of {ranks} ranks."
    return DemoResult(faults, faulty.log, problem if differing else None)
