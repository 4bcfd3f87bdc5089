"""The messages between a process and the coordinator, beyond those of `hccl/`. None is pickled."""

import enum
import functools
import operator
from typing import TYPE_CHECKING, Annotated

import msgspec

from npu_async.checks.damage.messages import CallMarks, DamageLeft
from npu_async.checks.state.observations import Observation
from npu_async.events.base import Event, RunSettings
from npu_async.events.inputs import Collective
from npu_async.events.schema import EVENT_TYPES
from npu_async.hccl.work_update import Refusal, WorkUpdate
from npu_async.settings.limits import MAX_RANKS

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = functools.reduce(operator.or_, EVENT_TYPES.values())


Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


# Questions, each of which gets an answer, if only None.


class Hello(_Message):
    """Also sent again by a process that learns its true rank."""

    rank: Rank
    node: str
    clock: str  # the same for processes that share a monotonic clock
    machine: str = ""  # and for those that can share memory
    pid: int = 0


class Welcome(_Message):
    process_id: int
    attempt: int
    t_ns: int
    origin: int | None  # of the job's clock, if the process has the coordinator's monotonic clock
    skipped: int
    settings: RunSettings
    seed: int
    faults: list[str]
    outages: dict[int, Event]
    fired: list[int]


class Goodbye(_Message):
    """It carries the last events too, so that no kill can fall between them and the goodbye."""

    report: "Report"
    awaits_rest: bool = False  # so that the launcher ends the others at the same place each time


class AskSettings(_Message):
    pass


class Note(_Message):
    """For the log, from a process that may not have started its runtime."""

    rank: Rank
    text: str


class Exited(_Message):
    """From the launcher."""

    rank: Rank
    status: int
    lived_seconds: float


class Raised(_Message):
    """An uncaught exception in a process that has not used a device."""

    rank: Rank | None  # its own, or that of the rank that it belongs to
    is_a_rank: bool  # with no `rank`, unless the job has other ranks
    process: str
    error: str
    source: str | None


class TimedOut(_Message):
    """Answered once the log has where each rank's threads stand."""


class Claim(_Message):
    """Answered with whether no process has fired this fault before."""

    fault: int


class Put(_Message):
    key: str
    value: bytes


class Get(_Message):
    """Answered once the key has been put."""

    key: str


class AskUsage(_Message):
    """From `npu-smi`. Answered with how many processes the node has, and then by each of them."""

    node: str


class AskOthers(_Message):
    """Answered with `OthersHold`."""

    device: int  # its physical id


class EndJob(_Message):
    """Answered only by the end of the job."""

    why: str


# Between the coordinator and a node's timekeeper, whose messages are answered with its next order.


class KeepsTime(_Message):
    node: str  # of the timekeeper's own process


class Order(_Message):
    """Answered with `Look`, once the node's clock has skipped so much in all."""

    skipped: int
    ranks: list[int] | None = None  # their pids, if their main threads and native code matter


class Look(_Message):
    is_quiet: bool  # no thread is running or due to wake
    timer: int | None = None  # nanoseconds until the program's next timer that is no poll
    poll: int | None = None  # until its next poll with a period of under a second
    slow_poll: int | None = None  # and until its next other poll
    native_timers: list[float] = []  # the seconds that each has left, at most
    is_a_main_thread_away: bool = False  # it waits for a timer, a file or a child


class AskStacks(_Message):
    """Answered with `Stood`."""


class ProcessStacks(msgspec.Struct, array_like=True):
    pid: int
    rank: Rank | None
    is_a_rank: bool  # with no `rank`, unless the job has other ranks
    threads: dict[str, tuple[str, ...]]


class Stood(_Message):
    processes: list[ProcessStacks]


# From a process to the coordinator, in batches. `op` numbers a process's works.


class Activity(enum.Enum):
    WORKING = 0  # it has just issued an op, or the emulator is about to let it go on
    IDLE = 1  # it is outside the emulator, so only a look at its threads can say more
    WAITING = 2  # it waits for its device, or knows that the device takes no more ops


class Status(_Message):
    heard: int  # letters from the coordinator
    activity: Activity
    blocked_for: float | None  # real seconds in which a thread has waited and none issued an op
    deadline: int | None
    waits: list[str]
    may_end: bool  # if it ended now with no goodbye, that would be its normal end
    awaits_rest: float | None = None  # of the whole job, for so many seconds


class Outage(_Message):
    """Passed on to every other process."""

    rank: Rank
    event: Event | None


class Reached(_Message):
    """A limit in real time has decided something in the process."""

    limit: str
    decided: str


class DeviceUse(msgspec.Struct, array_like=True):
    device: int  # its physical id
    pid: int
    name: str
    reserved: int
    utilization: int
    has_failed: bool


class Holds(_Message):
    nbytes: dict[int, int]  # by physical id


class Usage(_Message):
    uses: list[DeviceUse]


class Encoded(_Message):
    """A message of `hccl/`, with a `CommId` for its communicator and a `Part` for its work."""

    data: bytes


class CommId(msgspec.Struct, array_like=True):
    """All but the number is given only the first time."""

    number: int
    name: str = ""
    ranks: tuple[int, ...] = ()
    physical_device: tuple[str, int] | None = None
    needs_fixed_port: bool = False


class Stage(msgspec.Struct, array_like=True):
    """Where a rank has put its inputs, for the others on its machine."""

    token: bytes
    pid: int
    file: int
    nbytes: int
    turn: int  # which of its two
    is_new: bool


class Arrived(_Message):
    """Answered with `AllArrived` once so many ranks have sent it for the transfer."""

    transfer: int
    ranks: int
    op: int


class Part(msgspec.Struct, array_like=True):
    """One rank's side of a transfer."""

    call: Collective
    index: int  # in its group, which has `size` ranks
    size: int
    peers: tuple[int, ...]
    factor: float
    data: list[bytes] | None  # its inputs, if its tensors are small
    stage: Stage | None = None
    marks: CallMarks = {}


class StateNews(_Message):
    news: Observation | DamageLeft


FromProcess = Status | Reached | Outage | Holds | Usage | Encoded | Arrived | StateNews


class Report(_Message):
    t_ns: int  # no later event of this process is older
    events: list[AnyEvent]
    messages: list[FromProcess]


# From the coordinator to a process, in batches.


class Skipping(_Message):
    """The clock is about to skip."""


class Skip(_Message):
    """The clock has skipped."""

    skipped: int


class AtRest(_Message):
    seconds: float
    fired: list[int]


class OthersHold(_Message):
    device: int  # its physical id
    others: tuple[tuple[int, int], ...]


class Meeting(_Message):
    """How far a communicator has come. The first says that its root info was found."""

    comm: int
    is_complete: bool
    absent: list[int]


class Connected(_Message):
    comm: int
    refusal: Refusal | None
    nodes: dict[int, str]  # by rank


class Write(_Message):
    """The results of a small transfer, by each tensor's position in its call."""

    op: int
    tensors: dict[int, bytearray]


class Marks(_Message):
    """Which elements of a call's tensors its transfer leaves damaged."""

    op: int
    marks: CallMarks


class Combine(_Message):
    """A large collective, whose data the ranks exchange themselves."""

    op: int
    transfer: int
    parts: dict[int, Part]  # by process id, in the order of their ranks
    is_on_one_machine: bool


class AllArrived(_Message):
    op: int


class Deliver(_Message):
    """One large tensor of a send or a batch. `sent` and `received` are positions in each call."""

    op: int
    transfer: int
    sender: int
    receiver: int
    sent: int
    received: int


class Tell(_Message):
    op: int
    update: WorkUpdate


FromFabric = Meeting | Connected | Write | Marks | Combine | AllArrived | Deliver | Tell | Encoded
FromCoordinator = Skipping | Skip | AtRest | Outage | AskUsage | OthersHold | FromFabric
Question = Hello | Goodbye | AskSettings | Note | Exited | Claim | Put | Get | AskUsage | EndJob
FromTimekeeper = KeepsTime | Look | Stood
ToCoordinator = Report | StateNews | Question | AskOthers | Raised | TimedOut | FromTimekeeper


class Letter(msgspec.Struct, array_like=True):
    t_ns: int
    messages: list[FromCoordinator]
