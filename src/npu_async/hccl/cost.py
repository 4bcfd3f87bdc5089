"""How long a transfer takes, by the alpha-beta formulas in HCCL's guide.

The formulas and bandwidths are documented. The latencies and the reduction speed are not, so
durations are a model and say nothing exact about hardware.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from npu_async.hccl.dtypes import hccl_type
from npu_async.hccl.lowering import Plan, Primitive
from npu_async.hccl.topology import Spread
from npu_async.settings.chips import Chip
from npu_async.settings.limits import SECOND

HCCS_LATENCY = 10e-6
ROCE_LATENCY = 20e-6
GAMMA = 1 / 800e9  # seconds per byte reduced


class Level(NamedTuple):
    """Describes the links of one level: within a server, between servers, or between pods."""

    nodes: int
    alpha: float  # seconds per step
    beta: float  # seconds per byte sent
    algorithm: str


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def levels_of(spread: Spread, chip: Chip, algorithms: Mapping[int, str]) -> list[Level]:
    """Return the levels that join a group's ranks, from within a server outwards: at least one."""
    hccs = (HCCS_LATENCY, 1 / chip.hccs_bytes_per_second)
    roce = (ROCE_LATENCY, 1 / chip.roce_bytes_per_second)
    servers, pods = spread.servers_per_pod, spread.pods

    def chosen(level: int, default: str) -> str:
        """Return the algorithm that HCCL_ALGO sets for a level, if its cost is known."""
        # AHC has no documented cost, and pairwise is for all-to-all only.
        name = algorithms.get(level, "NA")
        return default if name in ("NA", "AHC", "pairwise", "fullmesh") else name

    across_servers = chosen(1, "H-D_R" if _is_power_of_two(servers) else "NHR")
    across_pods = chosen(2, "ring" if pods < 8 and not _is_power_of_two(pods) else "H-D_R")
    levels = [
        Level(spread.ranks_per_server, *hccs, "mesh"),
        Level(servers, *(hccs if chip.family == "A3" else roce), across_servers),
        Level(pods, *roce, across_pods),
    ]
    return [level for level in levels if level.nodes > 1] or levels[:1]


def stage_seconds(kind: str, level: Level, nbytes: float) -> float:
    """Return how long one algorithm takes on one level, over a whole buffer of `nbytes`."""
    nodes, alpha, beta, algorithm = level
    others_share, rounds = (nodes - 1) / nodes, math.ceil(math.log2(nodes))
    if algorithm == "mesh":
        steps, sent = 1, nbytes / nodes
    else:
        steps = nodes - 1 if algorithm == "ring" else rounds
        sent = others_share * nbytes
    spreading = steps * alpha + sent * beta
    reducing = others_share * nbytes * GAMMA
    if kind in ("allgather", "scatter", "gather"):
        return spreading
    if kind == "reduce_scatter":
        return spreading + reducing
    if kind == "broadcast":
        return steps * (alpha + nbytes * beta) if algorithm in ("ring", "H-D_R") else 2 * spreading
    if kind == "reduce" and algorithm == "ring":
        return steps * (alpha + nbytes * beta + nbytes * GAMMA)
    if algorithm == "H-D_R" and not _is_power_of_two(nodes):
        # The nodes beyond a power of two first hand their data over, and last get the result.
        halvings = rounds - 1
        share = 1 - 2.0**-halvings
        allreduce = (
            (2 * halvings + 2) * alpha
            + (2 * share + 2) * nbytes * beta
            + (share + 1) * nbytes * GAMMA
        )
        return allreduce - (alpha + nbytes * beta) if kind == "reduce" else allreduce
    return 2 * spreading + reducing


# The two stages within a server, between which a call crosses the outer levels.
_LOCAL_STAGES = {
    "allreduce": ("reduce_scatter", "allgather"),
    "broadcast": ("scatter", "allgather"),
    "reduce": ("reduce_scatter", "gather"),
}


def collective_seconds(kind: str, levels: Sequence[Level], nbytes: float) -> float:
    """Return how long one primitive takes across all these levels."""
    local, *outer = levels
    if not outer:
        return stage_seconds(kind, local, nbytes)
    across = math.prod(level.nodes for level in outer)
    if outer[0].algorithm == "pipeline" and kind in ("allreduce", "allgather", "reduce_scatter"):
        share = nbytes / (local.nodes * across)
        intra, inter = (level.alpha + share * level.beta for level in (local, outer[-1]))
        one_pass = (across - 1) * max(inter, intra) + intra
        return 2 * one_pass if kind == "allreduce" else one_pass
    if kind in _LOCAL_STAGES:
        within = sum(stage_seconds(stage, local, nbytes) for stage in _LOCAL_STAGES[kind])
        return within + collective_seconds(kind, outer, nbytes / local.nodes)
    return stage_seconds(kind, local, nbytes / across) + collective_seconds(kind, outer, nbytes)


def _pairwise_seconds(plans: Sequence[Plan], link: Level, itemsize: int) -> float:
    """Return how long an all-to-all takes, each of whose steps waits for its largest send."""
    size = len(plans)
    largest = (
        max(plan.sends[(rank + step) % size] for rank, plan in enumerate(plans))
        for step in range(1, size)
    )
    return max(size - 1, 1) * link.alpha + link.beta * itemsize * sum(largest)


def collective_duration(plans: Sequence[Plan], levels: Sequence[Level]) -> int:
    """Return the nanoseconds that a collective takes, given every rank's plan."""
    seconds = 0.0
    for primitive in plans[0].primitives:
        kind, itemsize = primitive.kind, hccl_type(primitive.dtype).itemsize
        if kind == "alltoall":
            seconds += _pairwise_seconds(plans, levels[-1], itemsize)
            continue
        if kind == "gather":
            elements = sum(plan.sends[0] for plan in plans)
        elif kind in _LOCAL_STAGES:
            elements = primitive.numel
        else:
            elements = sum(primitive.shares) or primitive.numel * len(plans)
        seconds += collective_seconds(kind, levels, elements * itemsize)
    return round(seconds * SECOND)


def message_duration(primitive: Primitive, link: Level) -> int:
    """Return the nanoseconds that one send takes."""
    nbytes = primitive.numel * hccl_type(primitive.dtype).itemsize
    return round((link.alpha + nbytes * link.beta) * SECOND)
