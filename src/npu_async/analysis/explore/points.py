"""Where a program can be struck, going by the log of a run."""

import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.faults.fault import ALWAYS_DAMAGING, CallName, Fault

_REPAIR_COLLECTIVES = 4  # after a restart, that still count as part of the recovery
_SECONDS = {"link": 0.05, "delay": 10.0}
Point = tuple[str, int | str]  # a trigger and its value


@dataclass
class RankPoints:
    ops: int = 0
    collectives: int = 0
    steps: list[tuple[int, int]] = field(default_factory=list)  # the two counts at each one's call
    in_recovery: dict[Point, None] = field(default_factory=dict)
    _at_launch: dict[int, tuple[int, int]] = field(default_factory=dict)
    _repairs_left: int = 0

    def see(self, event: Event) -> None:
        match event:
            case inputs.Launch():
                self.ops += 1
                self._at_launch[event.op] = (self.ops, self.collectives)
            case derived.KernelEnded():
                self._at_launch.pop(event.op, None)
            case inputs.Launches():
                self.ops += event.count
            case inputs.KernelStep(inside=int(op)):
                self.steps.append(self._at_launch[op])
            case inputs.Collective():
                self.collectives += 1
                if self._repairs_left:
                    self._repairs_left -= 1
                    self.in_recovery["collective", self.collectives] = None
            case inputs.ControlCall() if (name := event.event[5:]) in get_args(CallName):
                self.in_recovery["call", name] = None
                self._repairs_left = _REPAIR_COLLECTIVES

    def ranges(self) -> dict[str, range]:
        """From the first optimizer step to the last, if there are two: set-up seldom recovers."""
        ends = [(0, 0), (self.ops, self.collectives)]
        first, *_, last = self.steps if len(self.steps) > 1 else ends
        found = {
            "step": range(1, len(self.steps) + 1),
            "collective": range(first[1] + 1, last[1] + 1),
            "op": range(first[0] + 1, last[0] + 1),
        }
        return {trigger: values for trigger, values in found.items() if values}


def points_of(log: Iterable[Event]) -> dict[int, RankPoints]:
    """By rank, of the process that did most: the first may have had the rank only for a moment."""
    processes: defaultdict[tuple[int, int], RankPoints] = defaultdict(RankPoints)
    for event in log:
        if event.rank is not None and event.attempt is not None:
            if isinstance(event, inputs.ProcessStart) and event.was:
                processes[event.rank, event.attempt] = processes.pop(event.was, RankPoints())
            processes[event.rank, event.attempt].see(event)
    by_work = sorted(processes.items(), key=lambda item: item[1].ops + item[1].collectives)
    return dict(sorted({rank: points for (rank, _), points in by_work}.items()))


def _fault(kind: str, rank: int, point: Point, rng: random.Random, trains: bool) -> Fault:
    fields: dict[str, Any] = {"kind": kind, point[0]: point[1], "seconds": _SECONDS.get(kind)}
    if kind in ALWAYS_DAMAGING and trains:
        fields["target"] = rng.choice(["param", "optimizer", "grad", None])
    return Fault(rank=rank, **fields)


def draw_first(points: dict[int, RankPoints], kind: str, rng: random.Random) -> Fault | None:
    rank = rng.choice(list(points))
    ranges = points[rank].ranges()
    # A link that comes back matters only under a collective.
    triggers = [each for each in ranges if kind != "link" or each == "collective"]
    if not triggers:
        return None
    trigger = rng.choice(triggers)
    return _fault(kind, rank, (trigger, rng.choice(ranges[trigger])), rng, "step" in ranges)


def draw_second(
    points: dict[int, RankPoints], kinds: Sequence[str], rng: random.Random
) -> Fault | None:
    """Within the recovery that these points come from."""
    choices = [
        (kind, rank, point)
        for kind in kinds
        for rank, own in points.items()
        for point in own.in_recovery
        if kind != "link" or point[0] == "collective"
    ]
    if not choices:
        return None
    kind, rank, point = rng.choice(choices)
    return _fault(kind, rank, point, rng, bool(points[rank].steps))
