"""One rank's end of a communicator: torch_npu's `HCCLComm`."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from npu_async.device.device import PhysicalDevice
from npu_async.device.occupancy import Occupancy
from npu_async.engine.actor import Actor, Answer
from npu_async.errors import HcclResult
from npu_async.events.base import Event
from npu_async.events.derived import CommAsyncError, CommDestroyed, CommPollFailed, CommResumed
from npu_async.events.rank_log import RankLog
from npu_async.hccl.op_retry import OpRetry
from npu_async.hccl.topology import Ranks
from npu_async.hccl.work_update import Refusal

Method = Literal["create", "create_config", "createGlobalHcclComm", "createSubHcclComm"]
StoreKey = tuple[Any, str]  # a group's identity, and the key in its store


def position(ranks: Ranks, rank: int) -> int | None:
    """Return a rank's index among ascending ranks, or None if it is not one of them."""
    index = bisect.bisect_left(ranks, rank)
    return index if index < len(ranks) and ranks[index] == rank else None


def name_ranks(ranks: Iterable[int]) -> str:
    """Return words such as "ranks 0, 2", which name at most eight, or "" for none."""
    first = [str(rank) for rank in itertools.islice(ranks, 9)]
    if len(first) < 2:
        return f"rank {first[0]}" if first else ""
    names = ", ".join(first[:8])
    return f"ranks {names} and more" if len(first) > 8 else f"ranks {names}"


class SharedCommunicator(Protocol):
    """The task that a communicator's ranks share, as each of them sees it."""

    is_complete: bool
    has_timed_out: bool  # a rank has logged who was absent

    def send(self, message: object) -> None: ...

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        """Yield those that have not connected, or once all have, are in no call that can match."""


class AsyncError(NamedTuple):
    """Holds an error that a poll of a communicator finds, and the event that logged it."""

    code: int
    event: Event

    @property
    def text(self) -> str:
        if isinstance(self.event, CommPollFailed):
            return f"Failed to get HCCL error code: {self.code}"
        return f"EI0013: HCCL reported asynchronous error {self.code} on a communicator."


class Comm:
    """Holds one rank's state of a communicator.

    Only its own process changes it. The fabric replies through `found` and `connected`.
    """

    def __init__(
        self,
        fabric: Actor,
        log: RankLog,
        group: str,
        name: str,
        ranks: Ranks,
        *,
        device: int,
        physical_device: PhysicalDevice | None,
        needs_fixed_port: bool,
        retry: OpRetry | None,
    ) -> None:
        self.log = log
        self.group = group
        self.name = name
        self.ranks = ranks
        self.device = device
        self.physical_device = physical_device
        self.found: Answer[SharedCommunicator] = Answer()  # it has the root info
        self.connected: Answer[Refusal] = Answer()  # with why HCCL would not create it, if so
        self.needs_fixed_port = needs_fixed_port
        self.retry = retry  # None unless op retry has been asked for
        self.in_use = False
        self.destroyed = False
        self.suspended = False
        self._fabric = fabric
        self._buffers: tuple[Occupancy, Hashable] | None = None  # where it has any, and their key
        self._error: AsyncError | None = None
        self._sticky: AsyncError | None = None
        self._failing_polls = 0
        self._poll_fault: AsyncError | None = None
        self._reported: dict[str, AsyncError] = {}

    def hold_buffers(self, outside: Occupancy, key: Hashable, nbytes: int) -> None:
        """Take so much of a device's memory outside the allocator, until it is destroyed."""
        outside.buffers[key] = nbytes
        self._buffers = outside, key

    def destroy(self, reason: str, cause: Event | None, forget_key: bool = False) -> None:
        """Free its buffers and leave the communicator, unless that has been done.

        With `forget_key` the root info leaves the store too.
        """
        if self.destroyed:
            return
        self.destroyed = True
        if self._buffers is not None:
            outside, key = self._buffers
            del outside.buffers[key]
        self._fabric.send(Disconnect(self, forget_key))
        if self.in_use:
            self.log.emit(CommDestroyed(self.name, reason, group=self.group), cause)

    def suspend(self, cause: Event) -> None:
        """Break the communicator's links, as a stop of the device does."""
        self.suspended = True
        self._tell_communicator(Suspend(self, cause._reference()))

    def resume(self, cause: Event) -> None:
        """Lift this rank's suspension. An asynchronous error stays."""
        self.suspended = False
        self._reported.clear()  # so that the log shows the error outliving the resume
        self._tell_communicator(Resume(self))
        error = self._sticky or self._error
        self.log.emit(CommResumed(self.name, error.code if error else 0, group=self.group), cause)

    def fail(self, code: int, cause: Event) -> None:
        """Give it an asynchronous error. Until a resume, this rank's transfers go nowhere."""
        event = CommAsyncError(self.name, code, "hccl", group=self.group)
        error = AsyncError(code, self.log.begin_outage(event, cause))
        self._error = self._error or error
        self._tell_communicator(Break(self))

    def report_desync(self, call: str) -> None:
        """Have the communicator log which ranks are missing from a call that has timed out."""
        self._tell_communicator(ReportDesync(self, call))

    def fail_polls(self, count: int, code: int, cause: Event) -> None:
        """Make the next `count` polls themselves fail with this code."""
        self._failing_polls = count
        self._poll_fault = AsyncError(code, cause)

    def poll(self, seen_by: str) -> AsyncError | None:
        """Return its error, as `checkForHcclError` does.

        The first error sticks, and is logged once for each `seen_by`. A failure of the poll itself
        does not stick.
        """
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
        """Return what HCCL would answer to a launch on it now."""
        if self.destroyed:
            return HcclResult.PTR
        return HcclResult.SUSPENDING if self.suspended else HcclResult.SUCCESS

    def _tell_communicator(self, message: object) -> None:
        if self.found.value is not None and not self.destroyed:
            self.found.value.send(message)


class Message(msgspec.Struct, tag=True, array_like=True, eq=False):
    """Goes from a rank to the fabric or a communicator, in this process or in another."""


class Connect(Message):
    """Asks to join the communicator that is stored under `key`."""

    comm: Comm
    key: StoreKey
    by_root_info: bool


class Disconnect(Message):
    """Says that a rank has destroyed its end of a communicator."""

    comm: Comm
    forget_key: bool


class ToCommunicator(Message):
    """Is meant for the communicator that `comm` has connected to."""

    comm: Comm


class Suspend(ToCommunicator):
    """Says that a member's device was stopped."""

    cause: Event


class Resume(ToCommunicator):
    """Says that a member has resumed after a stop."""


class Break(ToCommunicator):
    """Says that a member has an asynchronous error."""


class ReportDesync(ToCommunicator):
    """Asks for a notice of the ranks that a call has waited for in vain."""

    call: str  # that has timed out


class LinkDown(Message):
    """Takes a link down, for `duration` or for good."""

    rank: int
    peer: int | None  # None is every link of `rank`
    duration: int | None
    event: Event
    world: int = 0
