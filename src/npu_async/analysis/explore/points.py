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
from npu_async.events.roles import Roles, Who, who_it_was, who_logged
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

    rank: int = 0
    role: str | None = None  # if the job has several
    is_a_script: bool = False
    ops: int = 0
    collectives: int = 0
    steps: list[Progress] = field(default_factory=list)  # at the call of each optimizer step
    inference_steps: list[Progress] = field(default_factory=list)  # they count if it has no others
    phases: list[PhaseStart] = field(default_factory=list)
    in_recovery: list[Point] = field(default_factory=list)
    _at_launch: dict[int, Progress] = field(default_factory=dict)
    _repairs_left: int = 0

    @property
    def progress(self) -> Progress:
        return Progress(self.ops, self.collectives)

    @property
    def step_count(self) -> int:
        return len(self.steps or self.inference_steps)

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
            case inputs.InferenceStep():
                self.inference_steps.append(self.progress)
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
        recovers. Without an optimizer they run from the first step to the end.
        """
        has_inferred = self.inference_steps and not self.steps
        ends = [self.inference_steps[0] if has_inferred else Progress(0, 0), self.progress]
        first, *_, last = self.steps if len(self.steps) > 1 else ends
        found = {
            "forward" if has_inferred else "step": range(1, self.step_count + 1),
            "collective": range(first.collectives + 1, last.collectives + 1),
            "op": range(first.ops + 1, last.ops + 1),
        }
        return {trigger: values for trigger, values in found.items() if values}

    def phase_of(self, fault: Fault) -> str:
        """Return the phase of a training step in which a fault strikes.

        Backward lasts until the optimizer's step, and forward from its end.
        """
        if self.inference_steps and not self.steps:
            return "forward"
        if fault.step is not None or not self.steps:
            return "optimizer" if self.steps else "no step"
        phases = sorted(self.phases, key=lambda phase: phase.after)
        if fault.op is not None:
            begun = bisect.bisect_left([phase.after.ops for phase in phases], fault.op)
        else:
            starts = [phase.after.collectives for phase in phases]
            begun = bisect.bisect_left(starts, fault.collective or 0)
        return phases[begun - 1].name if begun else "forward"


def points_of(log: Sequence[Event]) -> list[RankPoints]:
    """Return the points of each role's ranks, from the process of that rank that did the most.

    The first process may have had the rank only for a moment.
    """
    processes: defaultdict[Who, RankPoints] = defaultdict(RankPoints)
    has_roles = Roles(log).are_several
    for event in log:
        if event.rank is not None and event.attempt is not None:
            who = who_logged(event)
            if isinstance(event, inputs.ProcessStart):
                if (former := who_it_was(event)) is not None:
                    processes[who] = processes.pop(former, RankPoints())
                processes[who].role = event.role if has_roles else None
            if type(event) is not inputs.FabricHeard or who in processes:
                processes[who].rank = event.rank
                processes[who].see(event)
    by_work = sorted(processes.values(), key=lambda points: sum(points.progress))
    busiest = {(points.role or "", points.rank): points for points in by_work}
    return [busiest[place] for place in sorted(busiest)]


def points_for(fault: Fault, points: Iterable[RankPoints]) -> RankPoints:
    """Return the points of the rank that a drawn fault aims at."""
    return next(own for own in points if (own.role, own.rank) == (fault.role, fault.rank))


def _fault_at(kind: str, point: Point, rng: random.Random, own: RankPoints) -> Fault:
    """Make a fault of this kind at a point, and choose its target, length and landing."""
    fields: dict[str, Any] = {"kind": kind, "seconds": _SECONDS.get(kind)}
    fields[point.trigger] = point.value
    if kind in ALWAYS_DAMAGING and own.steps:
        fields["target"] = rng.choice(["param", "optimizer", "grad", None])
    elif kind in ALWAYS_DAMAGING and own.inference_steps:
        fields["target"] = rng.choice(["param", None])
    if own.is_a_script and kind == "link":
        fields["seconds"] = _SCRIPT_LINK_SECONDS
    if kind in SLOWDOWNS:
        fields["factor"] = _FACTOR
    elif own.is_a_script and point.trigger != "call":
        fields["landing"] = DEFAULT
    return Fault(role=own.role, rank=own.rank, **fields)


def draw_first(points: Sequence[RankPoints], kind: str, rng: random.Random) -> Fault | None:
    """Draw a fault of this kind at a random rank and point, if the rank has one that suits."""
    own = rng.choice(points)
    ranges = own.ranges()
    # A link that comes back matters only under a collective.
    triggers = [trigger for trigger in ranges if kind != "link" or trigger == "collective"]
    if not triggers:
        return None
    trigger = rng.choice(triggers)
    fault = _fault_at(kind, Point(trigger, rng.choice(ranges[trigger])), rng, own)
    if fault.landing is not None and rng.random() < 0.5:
        in_a_step = (own.ops + own.collectives) // max(1, own.step_count)
        ranks = sum(other.role == own.role for other in points)
        return dataclasses.replace(fault, landing=draw_landing(rng, ranks, in_a_step))
    return fault


def draw_second(
    points: Sequence[RankPoints], kinds: Sequence[str], rng: random.Random
) -> Fault | None:
    """Draw a fault that strikes within the recovery of the run that these points come from."""
    choices = [
        (kind, own, point)
        for kind in kinds
        for own in points
        for point in own.in_recovery
        if kind != "link" or point.trigger == "collective"
    ]
    if not choices:
        return None
    kind, own, point = rng.choice(choices)
    return _fault_at(kind, point, rng, own)
