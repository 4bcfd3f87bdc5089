"""How long each stage of a recovery came after its fault, round by round."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.events.log import EventLog

STAGES = {
    "detection": ("host.raised", "watchdog.timeout", "rank.died"),
    "stop": ("device.stopped",),
    "work-meta cleared": ("workmeta.cleared",),
    "restart": ("device.restarted",),
    "first good collective": ("rank.recovered",),
}
STAGE_OF = {name: stage for stage, names in STAGES.items() for name in names}
_GENERATION = 200_000  # several times what one step of a recovery logs on the largest cluster
_ERRORS = (
    derived.DeviceFailed | derived.CommAsyncError | derived.CommPollFailed | derived.WatchdogTimeout
)


@dataclass(eq=False, slots=True)
class Round:
    """One attempt to recover from a fault."""

    fault: derived.FaultInjected
    number: int
    start: Event  # the fault in the first round, and then the error with which it came back
    restarted: set[int | None] = field(default_factory=set)

    def is_followed_by(self, event: Event) -> bool:
        """The next round begins when the fault gives an error to a rank that this one restarted."""
        is_error = isinstance(event, _ERRORS) or (
            isinstance(event, derived.HostRaised) and event.reason == "connect-timeout"
        )
        return is_error and event.rank in self.restarted


class Rounds:
    """Follows `cause` links through a log, in memory that does not grow with its length."""

    def __init__(self) -> None:
        self._latest: dict[int, Round] = {}  # by the fault's `seq`; the newest comes last
        # By `seq`. The older half is forgotten in one go.
        self._rounds: dict[int | None, Round] = {}
        self._older_rounds: dict[int | None, Round] = {}

    def place(self, event: Event) -> Round | None:
        """The round of each event in turn, or None if no fault led to it."""
        if isinstance(event, derived.FaultInjected):
            found = self._begin(Round(event, 1, event))
        elif inherited := self._rounds.get(event.cause) or self._older_rounds.get(event.cause):
            found = self._follow(event, inherited)
        else:
            return None
        if len(self._rounds) >= _GENERATION:
            self._older_rounds, self._rounds = self._rounds, {}
        self._rounds[event.seq] = found
        return found

    def _begin(self, new: Round) -> Round:
        self._latest.pop(new.fault.seq, None)
        self._latest[new.fault.seq] = new
        return new

    def _follow(self, event: Event, inherited: Round) -> Round:
        latest = self._latest[inherited.fault.seq]
        if latest.is_followed_by(event):
            return self._begin(Round(latest.fault, latest.number + 1, event))
        if event.cause == latest.fault.seq:
            return latest
        if isinstance(event, inputs.StopDevice) and event.rank in inherited.restarted:
            # A rank that has seen nothing of the new error names its last restart as the cause.
            return next(reversed(self._latest.values()))
        if isinstance(event, derived.DeviceRestarted | inputs.Respawn):
            inherited.restarted.add(event.rank)
        return inherited


class Latency(NamedTuple):
    fault: str
    stage: str
    ranks: int
    emulated_ns: int
    wall_ns: int
    round: int = 1


def recovery_latencies(log: EventLog) -> list[Latency]:
    """From each round's start: to the first rank for detection, else to the last."""
    rounds = Rounds()
    reached: dict[Round, dict[str, list[Event]]] = {}
    for event in log:
        if found := rounds.place(event):
            stages = reached.setdefault(found, {})
            if stage := STAGE_OF.get(event.event):
                stages.setdefault(stage, []).append(event)
    return [
        _latency(each, stage, stages[stage][:1] if stage == "detection" else stages[stage])
        for each, stages in reached.items()
        for stage in STAGES
        if stage in stages
    ]


def _latency(of: Round, stage: str, events: list[Event]) -> Latency:
    ranks = len({event.rank for event in events})
    emulated, wall = events[-1].t_ns - of.start.t_ns, events[-1].wall_ns - of.start.wall_ns
    return Latency(of.fault.spec, stage, ranks, emulated, wall, of.number)
