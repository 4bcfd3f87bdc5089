"""Where a program can be struck, going by the log of a run."""

import bisect
import dataclasses
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, get_args

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.faults.fault import ALWAYS_DAMAGING, CallName, Fault
from npu_async.faults.landing import DEFAULT, draw_landing

PHASES = ("forward", "backward", "optimizer", "recovery", "no step")
_REPAIR_COLLECTIVES = 4  # after a restart, that still count as part of the recovery
_SECONDS = {"link": 0.05, "delay": 10.0}
_SCRIPT_LINK_SECONDS = 0.005  # real time, so it is back before any recovery can be over

Point = tuple[str, int | str]  # a trigger and its value


@dataclass
class RankPoints:
    is_a_script: bool = False
    ops: int = 0
    collectives: int = 0
    steps: list[tuple[int, int]] = field(default_factory=list)  # the two counts at each one's call
    phases: list[tuple[int, int, str]] = field(default_factory=list)  # the two counts before each
    in_recovery: list[Point] = field(default_factory=list)
    _at_launch: dict[int, tuple[int, int]] = field(default_factory=dict)
    _repairs_left: int = 0

    def see(self, event: Event) -> None:
        match event:
            case inputs.ProcessStart():
                self.is_a_script = True
            case inputs.Launch():
                if not self.is_a_script and "backward" in event.name:
                    self.phases.append((self.ops, self.collectives, "backward"))
                self.ops += 1
                self._at_launch[event.op] = (self.ops, self.collectives)
            case derived.KernelEnded():
                self._at_launch.pop(event.op, None)
            case inputs.Launches():
                self.ops += event.count
            case inputs.Phase():
                self.phases.append((self.ops, self.collectives, event.name))
            case inputs.KernelStep(inside=int(op)):
                ops, collectives = self._at_launch[op]
                self.steps.append((ops, collectives))
                self.phases.append((ops - 1, collectives, "optimizer"))
                self.phases += [(ops, collectives, "forward")] * (not self.is_a_script)
            case inputs.Collective():
                self.collectives += 1
                if self._repairs_left:
                    self._repairs_left -= 1
                    self.in_recovery.append(("collective", self.collectives))
            case inputs.ControlCall() if (name := event.event[5:]) in get_args(CallName):
                self.in_recovery += [("call", name)] * (("call", name) not in self.in_recovery)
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

    def phase_of(self, fault: Fault) -> str:
        """Backward lasts until the optimizer's step, and forward from its end."""
        if fault.step is not None or not self.steps:
            return "optimizer" if self.steps else "no step"
        phases, column = sorted(self.phases, key=lambda each: each[:2]), int(fault.op is None)
        number = fault.op or fault.collective or 0
        begun = bisect.bisect_left([int(each[column]) for each in phases], number)
        return phases[begun - 1][2] if begun else "forward"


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


def _fault(kind: str, rank: int, point: Point, rng: random.Random, own: RankPoints) -> Fault:
    fields: dict[str, Any] = {"kind": kind, point[0]: point[1], "seconds": _SECONDS.get(kind)}
    if kind in ALWAYS_DAMAGING and own.steps:
        fields["target"] = rng.choice(["param", "optimizer", "grad", None])
    if own.is_a_script and kind == "link":
        fields["seconds"] = _SCRIPT_LINK_SECONDS
    if own.is_a_script and point[0] != "call":
        fields["landing"] = DEFAULT
    return Fault(rank=rank, **fields)


def draw_first(points: dict[int, RankPoints], kind: str, rng: random.Random) -> Fault | None:
    rank = rng.choice(list(points))
    own = points[rank]
    ranges = own.ranges()
    # A link that comes back matters only under a collective.
    triggers = [each for each in ranges if kind != "link" or each == "collective"]
    if not triggers:
        return None
    trigger = rng.choice(triggers)
    fault = _fault(kind, rank, (trigger, rng.choice(ranges[trigger])), rng, own)
    if own.is_a_script and rng.random() < 0.5:
        in_a_step = (own.ops + own.collectives) // max(1, len(own.steps))
        return dataclasses.replace(fault, landing=draw_landing(rng, len(points), in_a_step))
    return fault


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
    return _fault(kind, rank, point, rng, points[rank])
