"""Where a program can be struck, going by the log of a run."""

import bisect
import dataclasses
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from npu_async.analysis.explain.recovery import call_name
from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.faults.fault import ALWAYS_DAMAGING, SLOWDOWNS, CallName, Fault
from npu_async.faults.landing import DEFAULT, draw_landing

PHASES = ("forward", "backward", "optimizer", "recovery", "no step")
_REPAIR_COLLECTIVES = 4  # after a restart, that still count as part of the recovery
_SECONDS = {"link": 0.05, "delay": 10.0}
_FACTOR = 4  # of a slow rank or link
_SCRIPT_LINK_SECONDS = 0.005  # real time, so it is back before any recovery can be over


class Point(NamedTuple):
    """When a fault strikes, such as at collective 3."""

    trigger: str
    value: int | str


class Progress(NamedTuple):
    """How many ops and collectives a rank has issued."""

    ops: int
    collectives: int


class PhaseStart(NamedTuple):
    after: Progress
    name: str


@dataclass
class RankPoints:
    """Counts what one process did, and so where a fault can strike it."""

    is_a_script: bool = False
    ops: int = 0
    collectives: int = 0
    steps: list[Progress] = field(default_factory=list)  # at the call of each optimizer step
    phases: list[PhaseStart] = field(default_factory=list)
    in_recovery: list[Point] = field(default_factory=list)
    _at_launch: dict[int, Progress] = field(default_factory=dict)
    _repairs_left: int = 0

    @property
    def progress(self) -> Progress:
        return Progress(self.ops, self.collectives)

    def see(self, event: Event) -> None:
        """Count the process's next event."""
        match event:
            case inputs.ProcessStart():
                self.is_a_script = True
            case inputs.LaunchCall():
                if not self.is_a_script and "backward" in event.name:
                    self.phases.append(PhaseStart(self.progress, "backward"))
                self.ops += 1
                self._at_launch[event.op] = self.progress
            case derived.KernelEnded():
                self._at_launch.pop(event.op, None)
            case inputs.Launches():
                self.ops += event.count
            case inputs.Phase():
                self.phases.append(PhaseStart(self.progress, event.name))
            case inputs.KernelStep(inside=int(op)):
                step = self._at_launch[op]
                self.steps.append(step)
                self.phases.append(PhaseStart(step._replace(ops=step.ops - 1), "optimizer"))
                if not self.is_a_script:  # A script logs that phase itself.
                    self.phases.append(PhaseStart(step, "forward"))
            case inputs.Collective():
                self.collectives += 1
                if self._repairs_left:
                    self._repairs_left -= 1
                    self.in_recovery.append(Point("collective", self.collectives))
            case inputs.ControlCall() if (name := call_name(event)) in get_args(CallName):
                if Point("call", name) not in self.in_recovery:
                    self.in_recovery.append(Point("call", name))
                self._repairs_left = _REPAIR_COLLECTIVES

    def ranges(self) -> dict[str, range]:
        """Return the values that each trigger can take.

        They run from the first optimizer step to the last, if there are two, since set-up seldom
        recovers.
        """
        ends = [Progress(0, 0), self.progress]
        first, *_, last = self.steps if len(self.steps) > 1 else ends
        found = {
            "step": range(1, len(self.steps) + 1),
            "collective": range(first.collectives + 1, last.collectives + 1),
            "op": range(first.ops + 1, last.ops + 1),
        }
        return {trigger: values for trigger, values in found.items() if values}

    def phase_of(self, fault: Fault) -> str:
        """Return the phase of a training step in which a fault strikes.

        Backward lasts until the optimizer's step, and forward from its end.
        """
        if fault.step is not None or not self.steps:
            return "optimizer" if self.steps else "no step"
        phases = sorted(self.phases, key=lambda phase: phase.after)
        if fault.op is not None:
            begun = bisect.bisect_left([phase.after.ops for phase in phases], fault.op)
        else:
            starts = [phase.after.collectives for phase in phases]
            begun = bisect.bisect_left(starts, fault.collective or 0)
        return phases[begun - 1].name if begun else "forward"


def points_of(log: Iterable[Event]) -> dict[int, RankPoints]:
    """Return each rank's points, from the process of that rank that did the most.

    The first process may have had the rank only for a moment.
    """
    processes: defaultdict[tuple[int, int], RankPoints] = defaultdict(RankPoints)
    for event in log:
        if event.rank is not None and event.attempt is not None:
            if isinstance(event, inputs.ProcessStart) and event.was:
                processes[event.rank, event.attempt] = processes.pop(event.was, RankPoints())
            processes[event.rank, event.attempt].see(event)
    busiest: dict[int, RankPoints] = {}
    for (rank, _), points in processes.items():
        if rank not in busiest or sum(points.progress) >= sum(busiest[rank].progress):
            busiest[rank] = points
    return dict(sorted(busiest.items()))


def _fault_at(kind: str, rank: int, point: Point, rng: random.Random, own: RankPoints) -> Fault:
    """Make a fault of this kind at a point, and choose its target, length and landing."""
    fields: dict[str, Any] = {"kind": kind, "seconds": _SECONDS.get(kind)}
    fields[point.trigger] = point.value
    if kind in ALWAYS_DAMAGING and own.steps:
        fields["target"] = rng.choice(["param", "optimizer", "grad", None])
    if own.is_a_script and kind == "link":
        fields["seconds"] = _SCRIPT_LINK_SECONDS
    if kind in SLOWDOWNS:
        fields["factor"] = _FACTOR
    elif own.is_a_script and point.trigger != "call":
        fields["landing"] = DEFAULT
    return Fault(rank=rank, **fields)


def draw_first(points: dict[int, RankPoints], kind: str, rng: random.Random) -> Fault | None:
    """Draw a fault of this kind at a random rank and point, if the rank has one that suits."""
    rank = rng.choice(list(points))
    own = points[rank]
    ranges = own.ranges()
    # A link that comes back matters only under a collective.
    triggers = [trigger for trigger in ranges if kind != "link" or trigger == "collective"]
    if not triggers:
        return None
    trigger = rng.choice(triggers)
    fault = _fault_at(kind, rank, Point(trigger, rng.choice(ranges[trigger])), rng, own)
    if fault.landing is not None and rng.random() < 0.5:
        in_a_step = (own.ops + own.collectives) // max(1, len(own.steps))
        return dataclasses.replace(fault, landing=draw_landing(rng, len(points), in_a_step))
    return fault


def draw_second(
    points: dict[int, RankPoints], kinds: Sequence[str], rng: random.Random
) -> Fault | None:
    """Draw a fault that strikes within the recovery of the run that these points come from."""
    choices = [
        (kind, rank, point)
        for kind in kinds
        for rank, own in points.items()
        for point in own.in_recovery
        if kind != "link" or point.trigger == "collective"
    ]
    if not choices:
        return None
    kind, rank, point = rng.choice(choices)
    return _fault_at(kind, rank, point, rng, points[rank])
