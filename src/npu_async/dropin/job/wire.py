"""The messages between a process and the coordinator. They are MessagePack; nothing is pickled."""

import functools
import operator
from typing import TYPE_CHECKING

import msgspec

from npu_async.events.base import Event, RunSettings
from npu_async.events.inputs import Collective
from npu_async.events.schema import EVENT_TYPES
from npu_async.hccl.work_update import WorkUpdate

if TYPE_CHECKING:
    AnyEvent = Event
else:
    AnyEvent = functools.reduce(operator.or_, EVENT_TYPES.values())


class _Message(msgspec.Struct, tag=True, array_like=True):
    pass


# To the coordinator. `comm` numbers a process's communicators, and `op` its works.


class Hello(_Message):
    """Also sent again by a process that learns its true rank."""

    rank: int
    node: str
    machine: str
    pid: int


class Status(_Message):
    heard: int  # letters from the coordinator
    blocked_for: float | None  # real seconds
    deadline: int | None
    waits: list[str]


class Outage(_Message):
    """Passed on to every other process."""

    rank: int
    event: Event | None


class Note(_Message):
    """For the log, from a process that may not have started its runtime."""

    rank: int
    text: str


class Exited(_Message):
    """From the launcher, which also knows of ranks that never used a device."""

    rank: int
    status: int
    lived_seconds: float


class Goodbye(_Message):
    lost: bool = False


class Abort(_Message):
    text: str


class InGroup(_Message):
    store: str
    ranks: tuple[int, ...]


class Connect(_Message):
    comm: int
    key: str
    by_root_info: bool
    group: str
    name: str
    ranks: tuple[int, ...]
    physical_device: tuple[str, int] | None


class Disconnect(_Message):
    comm: int
    forget_key: bool


class DeleteKeys(_Message):
    keys: list[str]


class LinkDown(_Message):
    peer: int | None
    duration: int | None
    event: Event


class DumpSignal(_Message):
    """Passed on to every process."""

    cause: Event


class AskUsage(_Message):
    """From `npu-smi`. Passed on to the node's processes, which answer in that mailbox."""

    mailbox: str
    node: str


class DeviceUse(msgspec.Struct, array_like=True):
    device: int  # its physical id
    pid: int
    name: str
    reserved: int
    utilization: int
    has_failed: bool


class Part(msgspec.Struct, array_like=True):
    """One rank's side of a transfer."""

    process_id: int
    call: Collective
    index: int  # in its group, which has `size` ranks
    size: int
    factor: float
    data: list[bytes] | None  # its inputs, if they are small enough to ride along


class Join(_Message):
    comm: int
    part: Part
    peers: tuple[int, ...]


class Leave(_Message):
    comm: int
    op: int


class Suspend(_Message):
    comm: int
    cause: Event


class Resume(_Message):
    comm: int


class Break(_Message):
    comm: int


# From the coordinator.


class Welcome(_Message):
    attempt: int
    machine: str
    origin: int  # of the job's clock, on the monotonic clock of the coordinator's machine
    skipped: int
    settings: RunSettings
    seed: int
    faults: list[str]
    outages: dict[int, Event]


class Skip(_Message):
    skipped: int


class Meeting(_Message):
    """How far a communicator has come. The first says that its root info was found."""

    comm: int
    is_complete: bool
    absent: list[int]


class Connected(_Message):
    comm: int
    refusal: str | None


class Combine(_Message):
    transfer: int
    parts: list[Part]


class Deliver(_Message):
    """One tensor of a send or a batch. `sent` and `received` count over each call's tensors."""

    transfer: int
    sender: int
    receiver: int
    data: bytes | None
    sent: int
    received: int


class Move(_Message):
    op: int
    order: Combine | Deliver


class Tell(_Message):
    op: int
    update: WorkUpdate


ToFabric = Connect | Disconnect | DeleteKeys | LinkDown | Join | Leave | Suspend | Resume | Break
ToCoordinator = (
    Hello
    | Status
    | Outage
    | Note
    | Exited
    | Goodbye
    | Abort
    | InGroup
    | DumpSignal
    | AskUsage
    | ToFabric
)
FromFabric = Meeting | Connected | Move | Tell
FromCoordinator = Welcome | Skip | Outage | DumpSignal | AskUsage | FromFabric


class Report(msgspec.Struct, array_like=True):
    process_id: int  # 0 for one that is no member
    t_ns: int  # no later event of this process is older
    events: list[AnyEvent]
    messages: list[ToCoordinator]


class Letter(msgspec.Struct, array_like=True):
    t_ns: int
    messages: list[FromCoordinator]
