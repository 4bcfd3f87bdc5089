"""How long each stage of a recovery came after its fault."""

from typing import NamedTuple

from npu_async.events.base import Event
from npu_async.events.derived import FaultInjected
from npu_async.events.log import EventLog

STAGES = {
    "detection": ("host.raised", "watchdog.timeout", "rank.died"),
    "stop": ("device.stopped",),
    "work-meta cleared": ("workmeta.cleared",),
    "restart": ("device.restarted",),
    "first good collective": ("rank.recovered",),
}


class Latency(NamedTuple):
    fault: str
    stage: str
    ranks: int
    emulated_ns: int
    wall_ns: int


def recovery_latencies(log: EventLog) -> list[Latency]:
    """Along `cause` links: to the first rank for detection, else to the last."""
    reached: dict[tuple[int, str], list[Event]] = {}
    faults: dict[int, FaultInjected] = {}
    for stage, names in STAGES.items():
        for event in log.find(*names):
            for link in reversed(log.chain(event)):
                if isinstance(link, FaultInjected):
                    faults[link.seq] = link
                    reached.setdefault((link.seq, stage), []).append(event)
                    break
    rows = []
    for (seq, stage), events in sorted(reached.items(), key=lambda item: item[0][0]):
        fault, counted = faults[seq], events[:1] if stage == "detection" else events
        ranks = len({event.rank for event in counted})
        emulated, wall = counted[-1].t_ns - fault.t_ns, counted[-1].wall_ns - fault.wall_ns
        rows.append(Latency(fault.spec, stage, ranks, emulated, wall))
    return rows
