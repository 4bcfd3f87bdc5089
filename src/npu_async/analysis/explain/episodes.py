"""Divides a run's trouble into episodes: a first sign, and what followed until work went on."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from npu_async import errors
from npu_async.analysis.explain.mismatch import mismatch
from npu_async.analysis.explain.ranks import Issued, Process, Snapshot
from npu_async.analysis.explain.timers import connecting_op, is_connect_timeout, is_timeout
from npu_async.analysis.explain.waits import WaitGraph, may_wait_for, wait_graph
from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.settings.limits import SECOND

Stage = Literal["link", "timer", "symptom", "exit", "stop", "restart", "resumed"]
_LONG_WAIT = SECOND  # A stop or a kill that ends a shorter one is no sign of a hang.
_SIGNALLED = 128
_UNSEEN = Snapshot({}, {})


class Sign(NamedTuple):
    """An event that shows trouble, and how things stood just before it."""

    event: Event
    suspects: Collection[int]  # Work has gone on once one of them, or if none anyone, has done any.
    process: Process | None = None  # the event's own
    job: Snapshot = _UNSEEN  # It is left out where the event itself says whose trouble it is.
    graph: WaitGraph | None = None  # if the sign is that ranks were waiting
    waited_in: Issued | None = None  # if the wait was to connect


class Timeout(NamedTuple):
    """A timer's event, and its process as it stood just before."""

    event: Event
    process: Process


@dataclass(frozen=True, slots=True)
class Episode:
    """A first sign of trouble, and each rank's first event of each stage that followed."""

    sign: Sign
    sequels: dict[tuple[int, Stage], Event] = field(default_factory=dict)
    timeouts: dict[int, Timeout] = field(default_factory=dict)

    def takes_in(self, fault: Event) -> bool:
        """Return whether a fault is only another report of this one, as a link has two ends."""
        is_new_round = (fault.rank or 0, "restart") in self.sequels
        return is_link_error(self.sign.event) and is_link_error(fault) and not is_new_round

    def is_ended_by(self, completed: Event) -> bool:
        """Return whether the completion of this call shows that the trouble is over."""
        rank, suspects = completed.rank or 0, self.sign.suspects
        is_suspect = rank in suspects or (rank, "link") in self.sequels or not suspects
        return is_suspect and completed.seq > self.sign.event.seq

    @property
    def signal(self) -> int | None:
        """The signal from outside, if one ended the process whose loss was the sign."""
        event = self.sign.event
        exited = self.sequels.get((event.rank or 0, "exit"))
        if not is_loss(event) or self.sign.job.failed_exit is not None:
            return None
        if isinstance(exited, derived.RankFailed) and exited.status > _SIGNALLED:
            return exited.status - _SIGNALLED
        return None

    @property
    def is_mere_loss(self) -> bool:
        """Whether a process has vanished, and nothing before or since says why."""
        sign = self.sign
        has_a_reason = sign.graph or sign.job.failed_exit or self.signal or self.timeouts
        return is_loss(sign.event) and not has_a_reason


def is_loss(event: Event) -> bool:
    """Return whether the event says that a process has vanished."""
    return isinstance(event, derived.RankDied) and event.reason == "lost"


def is_link_error(event: Event) -> bool:
    match event:
        case derived.DeviceFailed(code=errors.LINK.number):
            return True
        case derived.CommAsyncError(seen_by="hccl") | derived.CommPollFailed():
            return True
    return False


def is_fault(event: Event) -> bool:
    """Return whether an event cannot follow from other trouble, and so begins an episode."""
    match event:
        case derived.DeviceFailed():
            return not is_timeout(event)
        case derived.RankDied():
            return event.reason == "killed"
    return is_link_error(event)


def stage_of(event: Event) -> Stage | None:
    """Return the stage of an episode that an event shows, if it shows one."""
    match event:
        case derived.HostRaised() | derived.RankDied(reason="watchdog" | "lost" | "exception"):
            return "symptom"
        case derived.RankFailed() | derived.FailedEarly(error=None):
            return "exit"
        case derived.DeviceStopped():
            return "stop"
        case derived.DeviceRestarted():
            return "restart"
    if is_timeout(event):
        return "timer"
    return "link" if is_link_error(event) else None


def may_be_a_sign(event: Event) -> bool:
    """Return whether `first_sign` needs to see an event, to spare most the cost of a snapshot."""
    kinds = (derived.HostRaised, derived.CommMismatch, inputs.ProgramEnd, inputs.StopDevice)
    return isinstance(event, kinds) or is_loss(event) or is_timeout(event)


def first_sign(event: Event, process: Process, look: Callable[[], Snapshot]) -> Sign | None:
    """Return what an event shows in a job that had no trouble, if it shows any.

    `look` gives a snapshot of all ranks, which takes time.
    """
    match event:
        case inputs.ProgramEnd(error=str()):
            return Sign(event, [process.rank], process)
        case derived.HostRaised(reason="same-device"):
            return Sign(event, [event.holder or 0], process)
        case derived.CommMismatch():
            job = look()
            found = mismatch(job, process, event.group)
            return Sign(event, set(found.culprits), process, job) if found else None
        case derived.HostRaised() if is_connect_timeout(event):
            op, absent = connecting_op(process), event.absent
            if event.reason == "root-info-timeout":
                absent = tuple(process.partners(op)[:1]) if op else ()
            return stall_sign(event, look(), absent)._replace(waited_in=op)
        case derived.RankDied(reason="lost"):
            return _loss_sign(event, process, look())
        case inputs.StopDevice() if _has_waited(process, event, _LONG_WAIT):
            return stall_sign(event, look(), [process.rank])
    if is_timeout(event) and _has_waited(process, event, 0):
        return stall_sign(event, look(), [process.rank])
    return None


def stall_sign(event: Event, job: Snapshot, waiting: Iterable[int]) -> Sign:
    """Return the sign that these ranks were waiting, with the graph of whom they waited for."""
    graph = wait_graph(job.processes, waiting)
    return Sign(event, set(graph.ranks), job=job, graph=graph)


def abort_sign(abort: inputs.RunAbort, job: Snapshot) -> Sign:
    """Return the sign for a run that was ended from outside, which is a stall if any waited."""
    waiting = _who_has_waited(job, abort, 0)
    return stall_sign(abort, job, waiting) if waiting else Sign(abort, ())


def _loss_sign(died: derived.RankDied, process: Process, job: Snapshot) -> Sign | None:
    """Return what the loss of a process shows, if anything.

    It looks at the others first, since a launcher ends them all as soon as one has failed.
    """
    returned, everyone = job.returned, job.processes.values()
    is_missed = any(may_wait_for(waiter, gone) for waiter in everyone for gone in returned)
    if waiting := _who_has_waited(job, died, 0 if is_missed else _LONG_WAIT):
        return stall_sign(died, job, waiting)
    if failed := job.failed_exit:
        return Sign(died, [failed.rank], process, job)
    if process.groups and not process.has_returned:
        return Sign(died, [process.rank], process, job)
    return None


def _who_has_waited(job: Snapshot, until: Event, at_least_ns: int) -> list[int]:
    processes = job.processes.values()
    return [process.rank for process in processes if _has_waited(process, until, at_least_ns)]


def _has_waited(process: Process, until: Event, at_least_ns: int) -> bool:
    """Return whether a live process had had an op pending for so long when the event came."""
    waits = (until.t_ns - op.call.t_ns for op in process.pending)
    return process.death is None and any(wait >= at_least_ns for wait in waits)
