"""One rank's end of a communicator: torch_npu's `HCCLComm`."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from npu_async.device.device import PhysicalDevice
from npu_async.engine.actor import Actor, Answer
from npu_async.errors import HcclResult
from npu_async.events.base import Event
from npu_async.events.derived import CommAsyncError, CommDestroyed, CommPollFailed, CommResumed
from npu_async.events.rank_log import RankLog
from npu_async.hccl.topology import Ranks
from npu_async.hccl.work_update import Refusal

Method = Literal["create", "create_config", "createGlobalHcclComm", "createSubHcclComm"]
StoreKey = tuple[Any, str]  # a group's identity, and the key in its store


def position(ranks: Ranks, rank: int) -> int | None:
    index = bisect.bisect_left(ranks, rank)
    return index if index < len(ranks) and ranks[index] == rank else None


def name_ranks(ranks: Iterable[int]) -> str:
    first = [str(rank) for rank in itertools.islice(ranks, 9)]
    if len(first) < 2:
        return f"rank {first[0]}" if first else ""
    return f"ranks {', '.join(first[:8])}{' and more' if len(first) > 8 else ''}"


class Meeting(Protocol):
    """The task that a communicator's ranks share, as each of them sees it."""

    is_complete: bool
    has_timed_out: bool  # a rank has logged who was absent

    def send(self, message: object) -> None: ...

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        """Those that have not connected, or once all have, are in no call that could match."""


class AsyncError(NamedTuple):
    code: int
    event: Event

    @property
    def text(self) -> str:
        if isinstance(self.event, CommPollFailed):
            return f"Failed to get HCCL error code: {self.code}"
        return f"EI0013: HCCL reported asynchronous error {self.code} on a communicator."


class Comm:
    """Only its own process changes it. The fabric replies through `found` and `connected`."""

    def __init__(self, fabric: Actor, log: RankLog, group: str, name: str, ranks: Ranks) -> None:
        self.log = log
        self.group = group
        self.name = name
        self.ranks = ranks
        self.device = 0
        self.physical_device: PhysicalDevice | None = None
        self.found: Answer[Meeting] = Answer()  # it has the root info
        self.connected: Answer[Refusal] = Answer()  # with why HCCL would not create it, if so
        self.needs_fixed_port = False
        self.free_buffers: Callable[[], object] = int
        self.in_use = False
        self.destroyed = False
        self.suspended = False
        self._fabric = fabric
        self._error: AsyncError | None = None
        self._sticky: AsyncError | None = None
        self._failing_polls = 0
        self._poll_fault: AsyncError | None = None
        self._reported: dict[str, AsyncError] = {}

    def destroy(self, reason: str, cause: Event | None, forget_key: bool = False) -> None:
        """Idempotent."""
        if self.destroyed:
            return
        self.destroyed = True
        self.free_buffers()
        self._fabric.send(Disconnect(self, forget_key))
        if self.in_use:
            self.log.emit(CommDestroyed(self.name, reason, group=self.group), cause)

    def suspend(self, cause: Event) -> None:
        self.suspended = True
        self._tell(Suspend(self, cause._reference()))

    def resume(self, cause: Event) -> None:
        self.suspended = False
        self._reported.clear()  # so that the log shows the error outliving the resume
        self._tell(Resume(self))
        error = self._sticky or self._error
        self.log.emit(CommResumed(self.name, error.code if error else 0, group=self.group), cause)

    def fail(self, code: int, cause: Event) -> None:
        """From now until a resume, this rank's transfers go nowhere."""
        event = CommAsyncError(self.name, code, "hccl", group=self.group)
        error = AsyncError(code, self.log.begin_outage(event, cause))
        self._error = self._error or error
        self._tell(Break(self))

    def report_desync(self, call: str) -> None:
        self._tell(ReportDesync(self, call))

    def fail_polls(self, count: int, code: int, cause: Event) -> None:
        self._failing_polls = count
        self._poll_fault = AsyncError(code, cause)

    def poll(self, seen_by: str) -> AsyncError | None:
        """`checkForHcclError`. The first error sticks; a failure of the poll itself does not."""
        if self._sticky is None and not self.destroyed:
            if self._failing_polls and self._poll_fault is not None:
                self._failing_polls -= 1
                code, cause = self._poll_fault
                failed = CommPollFailed(self.name, code, seen_by, group=self.group)
                return AsyncError(code, self.log.emit(failed, cause))
            self._sticky = self._error
        if self._sticky is None:
            return None
        if seen_by not in self._reported:
            code, cause = self._sticky
            event = CommAsyncError(self.name, code, seen_by, group=self.group)
            self._reported[seen_by] = AsyncError(code, self.log.emit(event, cause))
        return self._reported[seen_by]

    def launch_result(self) -> HcclResult:
        if self.destroyed:
            return HcclResult.PTR
        return HcclResult.SUSPENDING if self.suspended else HcclResult.SUCCESS

    def _tell(self, message: object) -> None:
        if self.found.value is not None and not self.destroyed:
            self.found.value.send(message)


class Message(msgspec.Struct, tag=True, array_like=True, eq=False):
    """From a rank to the fabric or a communicator, in this process or in another."""


class Connect(Message):
    comm: Comm
    key: StoreKey
    by_root_info: bool


class Disconnect(Message):
    comm: Comm
    forget_key: bool


class ToCommunicator(Message):
    comm: Comm


class Suspend(ToCommunicator):
    cause: Event


class Resume(ToCommunicator):
    pass


class Break(ToCommunicator):
    pass


class ReportDesync(ToCommunicator):
    call: str  # that has timed out


class LinkDown(Message):
    rank: int
    peer: int | None  # None is every link of `rank`
    duration: int | None
    event: Event
    retry_after: int | None = None  # with HCCL's op retry
