"""How long a transfer takes, by the alpha-beta formulas in HCCL's guide.

The rates and latencies are fitted to published measurements, unless they are marked as a choice.
docs/step-time.md gives the sources and the errors.
"""

import enum
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from npu_async.hccl.topology import Spread
from npu_async.settings.chips import Chip
from npu_async.settings.limits import SECOND

# These are the seconds that one step of an algorithm takes before any byte moves.
HCCS_LATENCY = 8.2e-6
SWITCH_LATENCY = 6e-6
POD_LATENCY = 11e-6  # a choice: one more level of switches
ROCE_LATENCY = 20e-6  # a choice
LEAST_COLLECTIVE_SECONDS = 16.4e-6
# A byte that is reduced as it arrives takes this share of its time on the link once more.
REDUCTION = 0.14
# These are for what stays on its device, as in a group of one.
LOCAL_LATENCY = 2.5e-6
LOCAL_BYTES_PER_SECOND = 330e9

WHOLE = 1000  # Shares of a link are counted in thousandths, so that their sums are exact.


class Link(enum.IntEnum):
    """A kind of link. Each carries its full rate in both directions at once."""

    MESH = enum.auto()  # A2's HCCS: a link of its own for each pair of devices in a server
    DIE = enum.auto()  # between the two dies of an A3 card
    SWITCH = enum.auto()  # A3's HCCS: a port for each die, which reaches its whole super pod
    ROCE = enum.auto()  # a port for each device


class Level(NamedTuple):
    """Describes the links of one level: within a server, between servers, or between pods."""

    nodes: int
    alpha: float  # seconds per step
    betas: Mapping[Link, float]  # seconds per byte sent, for each kind of link that is used at once
    algorithm: str
    may_pipeline: bool = False  # HCCL takes the pipeline instead, where that is faster


@dataclass(frozen=True)
class Cost:
    """Says how long a transfer keeps each kind of link busy, if it has them to itself."""

    latency: float
    stages: tuple[Mapping[Link, float], ...] = ()  # seconds; a stage uses its links at once

    def __add__(self, later: "Cost") -> "Cost":
        return Cost(self.latency + later.latency, self.stages + later.stages)

    def slowed_duration(self, slowdowns: Mapping[Link, float]) -> int:
        """Return the nanoseconds that it takes if these links are so many times slower."""
        return round((self.latency + self._sending_seconds(slowdowns)) * SECOND)

    @functools.cached_property
    def duration(self) -> int:
        """The nanoseconds that it takes alone."""
        return self.slowed_duration({})

    @functools.cached_property
    def shares(self) -> dict[Link, int]:
        """For each kind of link, how much of the time in which bytes move it is in use."""
        sending = self._sending_seconds({})
        busy = {link: sum(stage.get(link, 0) for stage in self.stages) for link in Link}
        return {link: round(WHOLE * seconds / sending) for link, seconds in busy.items() if seconds}

    def _sending_seconds(self, slowdowns: Mapping[Link, float]) -> float:
        return sum(
            max((seconds * slowdowns.get(link, 1) for link, seconds in stage.items()), default=0)
            for stage in self.stages
        )


def _is_power_of_two(number: int) -> bool:
    return number & (number - 1) == 0


def bytes_per_second(link: Link, chip: Chip) -> float:
    """Return the rate of one link of a chip, in one direction."""
    if link is Link.DIE:
        return chip.die_bytes_per_second
    return chip.roce_bytes_per_second if link is Link.ROCE else chip.hccs_bytes_per_second


def _betas(chip: Chip, *links: Link) -> dict[Link, float]:
    """Return the seconds per byte of links that each carry an equal part of what is sent."""
    return {link: 1 / (len(links) * bytes_per_second(link, chip)) for link in links}


def _server_level(spread: Spread, chip: Chip) -> Level:
    """Return the level within a server.

    With both dies of its cards, an A3 group runs two opposed rings, so each link carries half.
    """
    ranks, cards = spread.ranks_per_server, spread.cards_per_server
    if chip.family != "A3":
        return Level(ranks, HCCS_LATENCY, _betas(chip, Link.MESH), "mesh")
    if cards == 1:
        return Level(ranks, SWITCH_LATENCY, _betas(chip, Link.DIE), "mesh")
    links = (Link.SWITCH, Link.DIE) if ranks == 2 * cards else (Link.SWITCH,)
    return Level(ranks, SWITCH_LATENCY, _betas(chip, *links), "switch")


def levels_of(spread: Spread, chip: Chip, algorithms: Mapping[int, str]) -> list[Level]:
    """Return the levels that join a group's ranks, from within a server outwards."""
    servers, pods, roce = spread.servers_per_pod, spread.pods, _betas(chip, Link.ROCE)
    # AHC has no documented cost, and pairwise is for all-to-all only.
    unknown = ("NA", "null", "AHC", "AHC_BROKE", "pairwise", "fullmesh")
    chosen = {level: name for level, name in algorithms.items() if name not in unknown}
    across_servers = chosen.get(1, "H-D_R" if _is_power_of_two(servers) else "NHR")
    across_pods = chosen.get(2, "ring" if pods < 8 and not _is_power_of_two(pods) else "H-D_R")
    if chip.family == "A3":
        between_servers = Level(servers, POD_LATENCY, _betas(chip, Link.SWITCH), across_servers)
    else:
        between_servers = Level(servers, ROCE_LATENCY, roce, across_servers, 1 not in chosen)
    between_pods = Level(pods, ROCE_LATENCY, roce, across_pods)
    levels = (_server_level(spread, chip), between_servers, between_pods)
    return [level for level in levels if level.nodes > 1]


def _sending(level: Level, steps: int, sent: float, reduced: float = 0) -> Cost:
    """Return the cost of steps that put `sent` bytes on a link, `reduced` of them to be reduced."""
    nbytes = sent + REDUCTION * reduced
    return Cost(steps * level.alpha, ({link: nbytes * beta for link, beta in level.betas.items()},))


def stage_cost(kind: str, level: Level, nbytes: float) -> Cost:
    """Return the cost of one algorithm on one level, over a whole buffer of `nbytes`."""
    nodes, algorithm = level.nodes, level.algorithm
    rounds = math.ceil(math.log2(nodes))
    if algorithm == "mesh":
        steps, sent = 1, nbytes / nodes
    else:
        steps = nodes - 1 if algorithm in ("ring", "switch") else rounds
        sent = (nodes - 1) / nodes * nbytes
    if kind in ("allgather", "scatter", "gather"):
        return _sending(level, steps, sent)
    if kind == "reduce_scatter":
        return _sending(level, steps, sent, reduced=sent)
    if kind == "broadcast" and algorithm in ("ring", "H-D_R"):
        return _sending(level, steps, steps * nbytes)
    if kind == "broadcast":
        return _sending(level, 2 * steps, 2 * sent)
    if kind == "reduce" and algorithm == "ring":
        return _sending(level, steps, steps * nbytes, reduced=steps * nbytes)
    if algorithm == "H-D_R" and not _is_power_of_two(nodes):
        # The nodes beyond a power of two first hand their data over, and last get the result.
        halvings, handovers = rounds - 1, 1 if kind == "reduce" else 2
        halved = (1 - 2.0**-halvings) * nbytes
        sent = 2 * halved + handovers * nbytes
        return _sending(level, 2 * halvings + handovers, sent, reduced=halved + nbytes)
    return _sending(level, 2 * steps, 2 * sent, reduced=sent)


# The two stages within a server, between which a call crosses the outer levels.
_LOCAL_STAGES = {
    "allreduce": ("reduce_scatter", "allgather"),
    "broadcast": ("scatter", "allgather"),
    "reduce": ("reduce_scatter", "gather"),
}
IN_PLACE = tuple(_LOCAL_STAGES)  # Each rank of these has the whole buffer, and not a share.
_PIPELINED = ("allreduce", "allgather", "reduce_scatter")


def _staged(kind: str, levels: Sequence[Level], nbytes: float) -> Cost:
    """Return the cost of crossing the levels one after another.

    A server's ranks split what leaves it between their ports, unless all comes from one root.
    """
    local, *outer = levels
    if not outer:
        return stage_cost(kind, local, nbytes)
    if kind in ("scatter", "gather"):
        across = math.prod(level.nodes for level in outer)
        return stage_cost(kind, local, nbytes / across) + _staged(kind, outer, nbytes)
    within = (stage_cost(stage, local, nbytes) for stage in _LOCAL_STAGES.get(kind, (kind,)))
    return sum(within, _staged(kind, outer, nbytes / local.nodes))


def _pipelined(kind: str, levels: Sequence[Level], nbytes: float) -> Cost:
    """Return the cost of a ring between servers, beside which each server passes the shares on."""
    if kind == "allreduce":
        return _pipelined("reduce_scatter", levels, nbytes) + _pipelined(
            "allgather", levels, nbytes
        )
    local, *outer = levels
    across = math.prod(level.nodes for level in outer)
    inner = stage_cost(kind, local, nbytes / across)
    ring = stage_cost(
        kind, outer[-1]._replace(nodes=across, algorithm="ring"), nbytes / local.nodes
    )
    both = dict(ring.stages[0])
    for link, seconds in inner.stages[0].items():
        both[link] = both.get(link, 0) + (across - 1) * seconds
    return Cost(max(ring.latency, (across - 1) * inner.latency), (both,)) + inner


def _local(nbytes: float) -> Cost:
    """Return the cost of a call that uses no link, and copies so many bytes on its device."""
    return Cost(LOCAL_LATENCY + nbytes / LOCAL_BYTES_PER_SECOND)


def _of_a_collective(cost: Cost) -> Cost:
    return Cost(max(cost.latency, LEAST_COLLECTIVE_SECONDS), cost.stages)


def collective_cost(kind: str, levels: Sequence[Level], nbytes: float) -> Cost:
    """Return the cost of one primitive across all these levels, over a whole buffer of `nbytes`."""
    if not levels:
        return _local(0 if kind in IN_PLACE else nbytes)
    best = _staged(kind, levels, nbytes)
    if len(levels) > 1 and kind in _PIPELINED:
        pipelined = _pipelined(kind, levels, nbytes)
        is_chosen = levels[1].algorithm == "pipeline"
        if is_chosen or (levels[1].may_pipeline and pipelined.duration < best.duration):
            best = pipelined
    return _of_a_collective(best)


def all_to_all_cost(
    levels: Sequence[Level], chip: Chip, loads: Iterable[Mapping[Link, int]], kept: int
) -> Cost:
    """Return the cost of an all-to-all, all of whose links run at once.

    Each load gives the bytes on some rank's busiest link of each kind. A rank keeps `kept` bytes.
    It takes one step within a server, and one for each other server or pod, which is a choice.
    """
    if not levels:
        return _local(kept)
    busiest: dict[Link, float] = {}
    for load in loads:
        for link, nbytes in load.items():
            busiest[link] = max(busiest.get(link, 0), nbytes / bytes_per_second(link, chip))
    latency = sum(
        level.alpha * (1 if level.algorithm in ("mesh", "switch") else level.nodes - 1)
        for level in levels
    )
    return _of_a_collective(Cost(latency, (busiest,)))


def message_cost(levels: Sequence[Level], nbytes: int) -> Cost:
    """Return the cost of one send, given the levels that join its two ranks."""
    return _sending(levels[-1], 1, nbytes) if levels else _local(nbytes)
