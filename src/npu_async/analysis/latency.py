"""How long each stage of a recovery came after its fault, round by round."""

from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.events.log import EventLog

STAGES = ("detection", "stop", "work-meta cleared", "restart", "first good collective")
_STAGE_OF: dict[type[Event], str] = {
    derived.HostRaised: "detection",
    derived.WatchdogTimeout: "detection",
    derived.RankDied: "detection",
    derived.DeviceStopped: "stop",
    derived.WorkmetaCleared: "work-meta cleared",
    derived.DeviceRestarted: "restart",
    inputs.Respawn: "restart",
    inputs.ProcessStart: "restart",
    derived.RankRecovered: "first good collective",
}
_ENDED_FROM_OUTSIDE = ("lost", "replaced")
_GENERATION = 200_000  # several times what one step of a recovery logs on the largest cluster
_ERRORS = (
    derived.DeviceFailed | derived.CommAsyncError | derived.CommPollFailed | derived.WatchdogTimeout
)
_Place = tuple[int, int | None]  # a world and a rank


def _place(event: Event) -> _Place:
    return event.world, event.rank


@dataclass(eq=False, slots=True)
class Round:
    """One attempt to recover from a fault."""

    fault: derived.FaultInjected
    number: int
    start: Event  # the fault in the first round, and then the error with which it came back
    detected: Event | None = None  # the first sign that the job knew: an error, or a recovery call
    restarted: set[_Place] = field(default_factory=set)

    def stage_of(self, event: Event) -> str | None:
        """Return the stage that one of its events reaches, if any.

        A launcher stops the survivors by ending them.
        """
        is_ended = isinstance(event, derived.RankDied) and event.reason in _ENDED_FROM_OUTSIDE
        if is_ended and event is not self.detected:
            return "stop"
        return _STAGE_OF.get(type(event))

    def is_followed_by(self, event: Event) -> bool:
        """Return whether an event of this fault begins the next round.

        It does if it is an error on a rank that this round has restarted.
        """
        is_error = isinstance(event, _ERRORS) or (
            isinstance(event, derived.HostRaised) and event.reason == "connect-timeout"
        )
        return is_error and _place(event) in self.restarted


def _replaces_a_process(event: Event) -> bool:
    """Return whether the event is the end of a process, or the start of its successor."""
    if type(event) is inputs.ProcessStart:
        return bool(event.attempt)
    return type(event) is derived.RankDied or type(event) is inputs.Respawn


class Rounds:
    """Follows `cause` links through a log, in memory that does not grow with its length."""

    def __init__(self) -> None:
        self._latest: dict[int, Round] = {}  # by the fault's `seq`; the newest comes last
        # By `seq`. The older half is forgotten in one go.
        self._rounds: dict[int | None, Round] = {}
        self._older_rounds: dict[int | None, Round] = {}
        # By rank, from when a round reaches it until its next good collective; the newest is last.
        self._outages: dict[_Place, Round] = {}

    def place(self, event: Event) -> Round | None:
        """Take the log's next event, and return its round, or None if no fault led to it."""
        if type(event) is derived.WorkEnded and event.state == "completed":
            self._outages.pop(_place(event), None)
        if isinstance(event, derived.FaultInjected):
            found = self._begin(Round(event, 1, event))
        elif inherited := self._rounds.get(event.cause) or self._older_rounds.get(event.cause):
            found = self._follow(event, inherited)
        elif _replaces_a_process(event) and (latest := self._latest_outage(event.world)):
            found = latest  # A launcher replaces the survivors too, and logs no cause for that.
        else:
            return None
        self._note(found, event)
        if len(self._rounds) >= _GENERATION:
            self._older_rounds, self._rounds = self._rounds, {}
        self._rounds[event.seq] = found
        return found

    def _latest_outage(self, world: int) -> Round | None:
        """Return the round of the newest outage in a world, if it has one."""
        outages = reversed(self._outages.items())
        return next((round_ for (own, _), round_ in outages if own == world), None)

    def _note(self, round_: Round, event: Event) -> None:
        """Record what an event means for its round: a detection, a restart or an outage."""
        stage = _STAGE_OF.get(type(event))
        if round_.detected is None and (stage or isinstance(event, inputs.RecoveryCall)):
            round_.detected = event
        if stage == "restart":
            round_.restarted.add(_place(event))
        # A fault alone is no outage, since it may be silent.
        if not event._routine and event is not round_.fault and stage != "first good collective":
            self._outages.pop(_place(event), None)
            self._outages[_place(event)] = round_

    def _begin(self, new: Round) -> Round:
        """Make a round the latest of its fault, and return it."""
        self._latest.pop(new.fault.seq, None)
        self._latest[new.fault.seq] = new
        return new

    def _follow(self, event: Event, inherited: Round) -> Round:
        """Return the round of an event whose cause is in `inherited`, which may be a later one."""
        latest = self._latest[inherited.fault.seq]
        if latest.is_followed_by(event):
            return self._begin(Round(latest.fault, latest.number + 1, event))
        if event.cause == latest.fault.seq:
            return latest
        if isinstance(event, inputs.StopDevice) and _place(event) in inherited.restarted:
            # A rank that has seen nothing of the new error names its last restart as the cause.
            return next(reversed(self._latest.values()))
        return inherited


class Latency(NamedTuple):
    """How long one stage of a recovery came after the start of its round."""

    fault: str
    stage: str
    ranks: int
    emulated_ns: int
    wall_ns: int
    round: int = 1


def recovery_latencies(log: EventLog) -> list[Latency]:
    """Time each stage from its round's start: detection to the first rank, others to the last."""
    rounds = Rounds()
    reached: dict[Round, dict[str, list[Event]]] = {}
    for event in log:
        if found := rounds.place(event):
            stages = reached.setdefault(found, {})
            if stage := found.stage_of(event):
                stages.setdefault(stage, []).append(event)
    return [
        _latency(round_, stage, stages[stage][:1] if stage == "detection" else stages[stage])
        for round_, stages in reached.items()
        for stage in STAGES
        if stage in stages
    ]


def _latency(round_: Round, stage: str, events: list[Event]) -> Latency:
    """Time a stage by the last of its events."""
    ranks = len({_place(event) for event in events})
    emulated = events[-1].t_ns - round_.start.t_ns
    wall = events[-1].wall_ns - round_.start.wall_ns
    return Latency(round_.fault.spec, stage, ranks, emulated, wall, round_.number)
