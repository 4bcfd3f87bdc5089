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
from npu_async.hccl.op_retry import OpRetry
from npu_async.hccl.work_update import Positions, Refusal, WorkUpdate
from npu_async.settings.fold import Fold
from npu_async.settings.limits import MAX_RANKS

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = functools.reduce(operator.or_, EVENT_TYPES.values())


Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]
ANY_SOURCE = 2  # a `Source`, whose package would import torch


class _Message(msgspec.Struct, tag=True, array_like=True):
    """Is encoded as an array that begins with the name of its class."""


class Origin(msgspec.Struct, array_like=True):
    """Describes a process, for the job to tell which world it belongs to."""

    node: str
    pids: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]  # its own, then its ancestors'
    name: str = ""
    is_chosen: bool = False  # The name was given to the process, and is not just that of its code.


# These are questions, each of which gets an answer, if only None.


class Hello(_Message):
    """Asks to join the job. A process sends it again when it learns its true rank or its store."""

    rank: Rank
    origin: Origin
    clock: str  # the same for processes that share a monotonic clock
    machine: str  # and for those that can share memory
    age_seconds: float
    port: str | None  # its MASTER_PORT
    store: str | None  # the same for the processes that have met in one rendezvous store


class Welcome(_Message):
    """Answers `Hello` with all that a process must know of the job."""

    process_id: int
    attempt: int
    world: int
    role: str
    t_ns: int
    origin: int | None  # of the job's clock, if the process has the coordinator's monotonic clock
    skipped: int
    settings: RunSettings
    seed: int
    faults: list[str]
    outages: dict[int, Event]  # of its world
    fired: list[int]


class Goodbye(_Message):
    """Leaves the job. It carries the last events, so that no kill can fall between them and it."""

    report: "Report"
    awaits_rest: bool = False  # so that the launcher ends the others at the same place each time


class AskSettings(_Message):
    """Asks for the job's `RunSettings`."""


class Note(_Message):
    """Asks for a notice in the log, for a process that may not have started its runtime."""

    rank: Rank
    text: str
    origin: Origin | None = None


class ReadStandIn(_Message):
    """Says that the program has read a stand-in, at a line where this process had not yet."""

    rank: Rank
    source: str | None
    within: str | None


class Exited(_Message):
    """Says, for the launcher, that a rank's process has exited."""

    rank: Rank
    status: int
    lived_seconds: float
    origin: Origin  # It has the launcher's pid too.


class Raised(_Message):
    """Reports an uncaught exception in a process that has not used a device."""

    rank: Rank | None  # its own, or that of the rank that it belongs to
    is_a_rank: bool  # with no `rank`, unless the job has other ranks
    process: str
    error: str
    source: str | None
    gap: str | None
    origin: Origin


class TimedOut(_Message):
    """Says that the run is past its timeout. It is answered once the log has each rank's stacks."""


class Claim(_Message):
    """Asks to fire a fault. The answer is whether no process has claimed it before."""

    fault: int


class Put(_Message):
    """Stores a value, for any process to get."""

    key: str
    value: bytes


class Get(_Message):
    """Asks for a value. It is answered once the key has been put."""

    key: str


class AskUsage(_Message):
    """Asks for what `npu-smi` shows. The answers are a count of processes, then their uses."""

    node: str


class AskOthers(_Message):
    """Asks for `OthersHold`."""

    device: int  # its physical id


class EndJob(_Message):
    """Ends the job over a problem. It is answered only by that end."""

    why: str


class FoldNodes(_Message):
    """Says that a launcher asks for several nodes. This and the next two end all processes."""

    nodes: int
    per_node: int


class Refold(_Message):
    """Has the job start again, with other ranks real."""

    fold: Fold
    why: str


class Unfoldable(_Message):
    """Ends the job, since a few processes cannot stand for all of its ranks."""

    why: str


# These go to and from a node's timekeeper, whose messages are answered with its next order.


class KeepsTime(_Message):
    """Introduces a node's timekeeper."""

    node: str  # of the timekeeper's own process


class Order(_Message):
    """Asks for a `Look`, once the node's clock has skipped so much in all."""

    skipped: int
    ranks: list[int] | None = None  # their pids, if their main threads and native code matter


class Look(_Message):
    """Says whether a node's threads are all waiting, and for how long they will."""

    is_quiet: bool  # no thread is running or due to wake
    timer: int | None = None  # nanoseconds until the program's next timer that is no poll
    poll: int | None = None  # until its next poll with a period of under a second
    slow_poll: int | None = None  # and until its next other poll
    native_timers: list[float] = []  # the seconds that each has left, at most
    is_a_main_thread_away: bool = False  # it waits for a timer, a file or a child


class AskStacks(_Message):
    """Asks for `Stood`."""


class ProcessStacks(msgspec.Struct, array_like=True):
    """Holds the stack of each thread of one process."""

    pid: int
    rank: Rank | None
    is_a_rank: bool  # with no `rank`, unless the job has other ranks
    threads: dict[str, tuple[str, ...]]


class Stood(_Message):
    """Says where the threads of a node's processes stand."""

    processes: list[ProcessStacks]


# These go from a process to the coordinator, in batches. `op` numbers a process's works.


class Activity(enum.Enum):
    """Names what a process is doing, as far as the emulator can see."""

    WORKING = 0  # it has just issued an op, or the emulator is about to let it go on
    IDLE = 1  # it is outside the emulator, so only a look at its threads can say more
    WAITING = 2  # it waits for its device, or knows that the device takes no more ops


class ProcessStatus(_Message):
    """Says what a process is doing, by which the coordinator knows when the job is at rest."""

    heard: int  # letters from the coordinator
    activity: Activity
    blocked_for: float | None  # real seconds in which a thread has waited and none issued an op
    deadline: int | None
    waits: list[str]
    may_end: bool  # if it ended now with no goodbye, that would be its normal end
    awaits_rest: float | None = None  # of the whole job, for so many seconds


class Outage(_Message):
    """Says that a rank's outage has begun, or with no event ended. It goes on to its world."""

    rank: Rank
    event: Event | None
    world: int


class Reached(_Message):
    """Says that a limit in real time has decided something in the process."""

    limit: str
    decided: str


class DeviceUse(msgspec.Struct, array_like=True):
    """Describes one process's use of one device."""

    device: int  # its physical id
    pid: int
    name: str
    reserved: int
    utilization: int
    has_failed: bool


class Holds(_Message):
    """Says how much of each device's memory the process holds."""

    nbytes: dict[int, int]  # by physical id


class Usage(_Message):
    """Answers `AskUsage` for one process."""

    uses: list[DeviceUse]


class Encoded(_Message):
    """Carries a message of `hccl/`, with a `CommId` for its comm and a `Joining` for its work."""

    data: bytes


class OpenFile(msgspec.Struct, array_like=True):
    """Names a file in memory, which the other processes of a machine can open through /proc."""

    token: bytes
    pid: int
    descriptor: int


class CommId(msgspec.Struct, array_like=True):
    """Takes the place of a comm in a message. All but the number is given only the first time."""

    number: int
    name: str = ""
    ranks: tuple[int, ...] = ()
    physical_device: tuple[str, int] | None = None
    needs_fixed_port: bool = False
    retry: OpRetry | None = None
    memory: OpenFile | None = None  # in which its ranks could meet; only the first makes one


class Inline(_Message):
    """Offers a copy of a work's inputs, which are few enough to travel with its call."""

    inputs: list[bytes]


class InputState(msgspec.Struct, array_like=True, frozen=True):
    """Says what is known of one input's values. The defaults are those of plain known ones."""

    values: int = 0  # a `Values`, whose package would import torch
    is_zero: bool = False  # it is absent, and its elements stand for zero
    is_from_integers: bool = False


class PartlyKnown(_Message):
    """Offers a copy of a work's inputs by shapes, with what is known of each one's values."""

    inputs: list[bytes]  # empty for one that is absent
    states: list[InputState]


class Staged(_Message):
    """Offers a work's inputs in a file that the other processes of its machine can map."""

    token: bytes
    pid: int
    file: int
    nbytes: int
    turn: int  # which of its two files it is
    is_new: bool


class Results(_Message):
    """Offers a work its results, which the coordinator has computed from inline offers."""

    tensors: dict[int, bytearray]  # those that change, by their position in the call


# None is offered if nothing leaves a work before it has been matched.
Offer = Inline | PartlyKnown | Staged | Results | None


class Part(msgspec.Struct, array_like=True):
    """Describes one rank's side of a transfer."""

    process_id: int
    call: Collective
    group_rank: int
    group_size: int
    factor: float  # of a PREMUL_SUM
    stamp: int = 0  # of its inputs, in a job with faults that runs by shapes
    source: int = ANY_SOURCE  # of those inputs too


class Joining(msgspec.Struct, array_like=True):
    """Takes the place of the work in a `Join`."""

    comm: int
    part: Part
    peers: tuple[int, ...]
    offer: Offer
    marks: CallMarks


class Arrived(_Message):
    """Asks for `AllArrived`, once so many ranks have sent this for the transfer."""

    transfer: int
    ranks: int
    op: int


class StateNews(_Message):
    """Tells the check of the job's state what a process has seen."""

    news: Observation | DamageLeft
    world: int = 0  # if its sender is no member


FromProcess = ProcessStatus | Reached | Outage | Holds | Usage | Encoded | Arrived | StateNews


class Report(_Message):
    """Carries a batch of a process's events and messages."""

    t_ns: int  # no later event of this process is older
    events: list[AnyEvent]
    messages: list[FromProcess]


# These go from the coordinator to a process, in batches.


class Skipping(_Message):
    """Says that the clock is about to skip."""


class Skip(_Message):
    """Says that the clock has skipped, and by how much in all."""

    skipped: int


class AtRest(_Message):
    """Says for how long the whole job has been at rest, and which faults have been claimed."""

    seconds: float
    fired: list[int]


class OthersHold(_Message):
    """Says how much memory the other processes hold on a device."""

    device: int  # its physical id
    others: tuple[tuple[int, int], ...]  # each one's rank and bytes


class Attendance(_Message):
    """Says who has yet to connect to a communicator. The first says that its root info is found."""

    comm: int
    is_complete: bool
    absent: list[int]


class Connected(_Message):
    """Says that all ranks of a communicator have connected, and whether HCCL has refused them."""

    comm: int
    refusal: Refusal | None
    nodes: dict[int, str]  # by rank
    memory: OpenFile | None  # if all of them can map it


class MemberGone(_Message):
    """Says that a process has gone without leaving a communicator, so that no one may meet it."""

    comm: int


class Marks(_Message):
    """Says which elements of a call's tensors its transfer leaves damaged."""

    op: int
    marks: CallMarks


class Matched(_Message):
    """Has a process complete its side of a transfer. It has the fields of a `Transfer`."""

    op: int
    number: int
    sides: list[Part | None]  # None for the work that `op` names
    offers: list[Offer]
    message: Positions | None = None
    is_on_one_machine: bool = True


class MatchedFolded(_Message):
    """Is a `Matched` that has only the real sides. For a message, that is only its receiver."""

    op: int
    number: int
    sides: list[Part]
    offers: list[Offer]
    message: Positions | None


class AllArrived(_Message):
    """Says that every rank of the work's transfer has sent `Arrived`."""

    op: int


class Tell(_Message):
    """Carries a communicator's update to one of its works."""

    op: int
    update: WorkUpdate


AboutMembers = Attendance | Connected | MemberGone
FromFabric = AboutMembers | Marks | Matched | MatchedFolded | AllArrived | Tell | Encoded
FromCoordinator = Skipping | Skip | AtRest | Outage | AskUsage | OthersHold | FromFabric
Question = Hello | Goodbye | AskSettings | Note | Exited | Claim | Put | Get | AskUsage | EndJob
AboutTheFold = FoldNodes | Refold | Unfoldable
FromProgram = Raised | ReadStandIn | AboutTheFold
FromTimekeeper = KeepsTime | Look | Stood
ToCoordinator = Report | StateNews | Question | AskOthers | FromProgram | TimedOut | FromTimekeeper


class Letter(msgspec.Struct, array_like=True):
    """Carries a batch of messages to a process, which reads it once its clock has passed `t_ns`."""

    t_ns: int
    messages: list[FromCoordinator]
