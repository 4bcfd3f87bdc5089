"""Events that the runtime derives from the inputs."""

from typing import ClassVar

from npu_async.errors import Reason
from npu_async.events.base import Event, MemoryHolders


class Routine(Event):
    """A healthy, frequent event, which may wait in the write buffer."""

    _routine: ClassVar[bool] = True


class RunEnd(Event, tag="run.end"):
    unfired: tuple[str, ...]


class Notice(Event, tag="notice"):
    """Something that hardware would log, or do silently, and the user should know of."""

    text: str


class StandInRead(Event, tag="stand_in.read"):
    """By shapes, the program has read a value that is unknown, and was given a stand-in."""

    source: str | None
    within: str | None = None  # the line of a library that made the read


class FailedEarly(Event, tag="rank.failed_early"):
    """A rank has failed that had not used a device. Only the rank itself can give the `error`."""

    status: int
    error: str | None = None
    source: str | None = None
    gap: str | None = None  # what the emulator lacks, if that is why
    role: str | None = None


class RankFailed(Event, tag="rank.failed"):
    """The launcher saw a rank fail that had used a device."""

    status: int


class ProcessRaised(Event, tag="process.raised"):
    """An exception has ended a process of the job that is not a rank, such as a loader's worker.

    `rank` is that of the rank that the process belongs to, if known.
    """

    process: str
    error: str
    source: str | None = None
    gap: str | None = None  # what the emulator lacks, if that is why


class Stacks(Event, tag="process.stacks"):
    """Where a rank's threads stood when `--timeout` ended the run."""

    threads: dict[str, tuple[str, ...]]  # by name: "file:line in function", innermost first
    idle_seconds: float | None = None  # since its last device call, if it has made one


class LimitReached(Event, tag="limit.reached"):
    """A limit in real time has decided something, so the run may not repeat."""

    limit: str  # a field of `RealTimeLimits`
    seconds: float
    decided: str  # what happened because of it, in plain words


class TimeSkipped(Event, tag="time.skipped"):
    skipped_ns: int


class FaultInjected(Event, tag="fault.injected"):
    fault: int  # its position among the `fault.armed` events
    kind: str
    spec: str
    block: int | None = None
    label: str | None = None
    address: int | None = None
    nbytes: int | None = None
    tensor: str | None = None  # its name in the model or optimizer


class FaultMissed(Event, tag="fault.missed"):
    """A memory fault found nothing to damage, which ends the run."""

    fault: int  # its position among the `fault.armed` events


class LinkRestored(Event, tag="link.restored"):
    peer: int | None


class HostReturned(Routine, tag="host.returned"):
    value: bool | int | str


class HostRaised(Event, tag="host.raised"):
    call: str
    error: str
    reason: Reason | None = None
    absent: tuple[int, ...] = ()  # ranks that did not connect; only the first to give up says
    memory: MemoryHolders | None = None
    holder: int | None = None  # the rank that has the port, or another's device


class KernelEnded(Routine, tag="kernel.ended"):
    op: int
    state: str
    slowed_ns: int | None = None  # its duration, on a rank that a `slow` fault has struck


class LimboEntered(Routine, tag="ipc.limbo"):
    block: int
    shares: int  # that consumers still hold


class LimboLeft(Routine, tag="ipc.freed"):
    block: int


class SharedClosed(Routine, tag="ipc.closed"):
    block: int


class DeviceFailed(Event, tag="device.error"):
    code: int
    text: str
    reason: Reason | None = None


class QueueStatusChanged(Event, tag="queue.status"):
    status: str


class DeviceStopped(Event, tag="device.stopped"):
    result: int


class DeviceRestarted(Event, tag="device.restarted"):
    repaired_ranges: int


class DeviceReleased(Routine, tag="device.released"):
    pass


class StreamsRebuilt(Event, tag="streams.rebuilt"):
    streams: int


class UceChecked(Event, tag="uce.checked"):
    result: int
    unsafe_blocks: tuple[int, ...]


class CommCreated(Routine, tag="comm.created"):
    comm: str
    method: str
    size: int


class CommDestroyed(Routine, tag="comm.destroyed"):
    comm: str
    reason: str


class CommResumed(Event, tag="comm.resumed"):
    comm: str
    async_error: int


class CommMismatch(Event, tag="comm.mismatch"):
    detected: bool
    text: str


class CommAsyncError(Event, tag="comm.async_error"):
    comm: str
    code: int
    seen_by: str  # "hccl" when it arises, then "watchdog", "wait" or "host" when they poll


class CommPollFailed(Event, tag="comm.poll_failed"):
    comm: str
    code: int
    seen_by: str


class WorkStarted(Routine, tag="work.started"):
    op: int
    work_seq: int


class WorkBlocked(Event, tag="work.blocked"):
    op: int
    on_rank: int


class WorkEnded(Routine, tag="work.ended"):
    op: int
    state: str


class WatchdogStatus(Event, tag="watchdog.status"):
    status: str


class WatchdogRetired(Routine, tag="watchdog.retired"):
    works: int


class WatchdogStashed(Event, tag="watchdog.stashed"):
    tag: str


class WatchdogTimeout(Event, tag="watchdog.timeout"):
    op: int
    text: str


class WatchdogDropped(Event, tag="watchdog.dropped"):
    op: int
    text: str


class WorkmetaCleared(Event, tag="workmeta.cleared"):
    works: int
    pending: tuple[int, ...]  # the `op` of each that had not completed


class DumpSignalled(Event, tag="dump.signalled"):
    op: int


class DumpWritten(Event, tag="dump.written"):
    entries: int
    wall_error: str | None = None  # depends on the machine, hence the prefix


class RankDied(Event, tag="rank.died"):
    LOST: ClassVar[str] = "its process ended without torch_npu's exit hook, as on a signal"

    reason: str  # "killed", "watchdog", "exception", "replaced", "aborted" or "lost"
    text: str


class RankRecovered(Event, tag="rank.recovered"):
    op: int
