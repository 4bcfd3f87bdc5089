"""Decides which collectives meet in shared memory, and hands every other to the coordinator.

A meeting there can only complete. Whatever else may become of a collective is still decided by its
communicator's task: the ranks call the meeting off, and then each joins that task as usual.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.process.direct.futex import Futex
from npu_async.dropin.process.direct.memory import (
    CALLED_OFF,
    MOST_POSTED_BYTES,
    ArrivalCount,
    MeetingMemory,
)
from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine
from npu_async.errors import Failure
from npu_async.hccl.comm import Comm, position
from npu_async.hccl.plane import buffers_of
from npu_async.hccl.work import Work
from npu_async.settings.limits import SECOND

# Each rank reads every other's post, so with more it is quicker for the coordinator to read all.
_MOST_RANKS = 4
_PATIENCE = SECOND // 4
# The ranks of these make the very same call, so each one's own plan stands for the others'.
_SYMMETRIC_KINDS = ("allreduce", "allgather", "reduce_scatter", "broadcast", "reduce")


class Outcomes(Protocol):
    """Takes a work over once its meeting has been decided."""

    def complete_directly(self, work: Work, offers: list[wire.Offer]) -> None: ...
    def join_communicator(self, work: Work, offer: wire.Offer) -> None: ...


class _Post(msgspec.Struct, array_like=True):
    """Is what a rank leaves in the shared memory."""

    t_ns: int
    arguments: bytes
    offer: wire.Offer


@dataclass(eq=False)
class _Meetings:
    """Holds a communicator's shared memory, and what this rank has done in it."""

    memory: MeetingMemory
    number: int = 0  # of its latest meeting
    # HCCL detects a mismatch only in the first call of a kind, so the task has to see that one.
    kinds: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Wait:
    """Holds a rank's wait for the others."""

    arrivals: ArrivalCount
    go_on: Callable[[], None]
    since: int
    can_be_called_off: bool


_decode_post = msgspec.msgpack.Decoder(_Post).decode


class DirectMeetings(Actor):
    """Runs on the core's thread. The core has to call `look` whenever it wakes."""

    def __init__(self, engine: Engine, futex: Futex, is_allowed: bool) -> None:
        super().__init__(engine, "direct meetings")
        self._futex, self._is_allowed = futex, is_allowed
        self._meetings: dict[Comm, _Meetings] = {}
        self._waits: dict[Comm, _Wait] = {}

    def new_memory(self, comm: Comm) -> wire.OpenFile | None:
        """Make a communicator's shared memory if this is its first rank, and return its file."""
        is_first = comm.ranks[0] == comm.log.rank
        if not (self._is_allowed and is_first and 1 < len(comm.ranks) <= _MOST_RANKS):
            return None
        self._meetings[comm] = _Meetings(MeetingMemory(len(comm.ranks), 0, self._futex, None))
        return self._meetings[comm].memory.file

    def use_memory(self, comm: Comm, file: wire.OpenFile | None) -> None:
        """Take the memory that the coordinator has given all of a communicator's ranks, if any."""
        place = position(comm.ranks, comm.log.rank)
        if file is None or comm.destroyed:
            self._meetings.pop(comm, None)
        elif place:
            try:
                memory = MeetingMemory(len(comm.ranks), place, self._futex, file)
            except Failure:  # The others find that this rank has not mapped it.
                return
            self._meetings[comm] = _Meetings(memory)

    def join(self, work: Work, offer: wire.Offer, outcomes: Outcomes) -> None:
        """Post a work in shared memory if it may meet there, or else send it to the coordinator."""
        if work.comm in self._waits:  # An earlier call was left on a stream that has been rebuilt.
            self.end_meetings(work.comm)
        meetings = None if work.peers else self._meetings.get(work.comm)
        if meetings is None or meetings.memory.is_closed:
            outcomes.join_communicator(work, offer)
            return
        meetings.number += 1
        memory, number, now = meetings.memory, meetings.number, self.engine.now()
        arrivals, kind = memory.arrivals(number), work.plan.primitives[0].kind
        post = msgspec.msgpack.encode(_Post(now, _arguments_of(work), offer))
        is_usual = kind in _SYMMETRIC_KINDS and kind in meetings.kinds
        meetings.kinds.add(kind)
        fits = len(post) <= MOST_POSTED_BYTES
        if is_usual and fits and not work.log.outages and memory.is_mapped_by_all():
            memory.post(number, post)
            arrivals.arrive()
        else:
            arrivals.call_off()

        def go_on() -> None:
            if not work.done:
                posts = memory.posts(number) if arrivals.is_full else []
                self._conclude(work, offer, posts, outcomes)

        self._wait(work.comm, _Wait(arrivals, go_on, now, can_be_called_off=True))

    def meet_again(self, work: Work, go_on: Callable[[], None]) -> None:
        """Call `go_on` once all ranks of the work's meeting have come this far."""
        if meetings := self._meetings.get(work.comm):
            arrivals = meetings.memory.second_arrivals(meetings.number)
            arrivals.arrive()
            wait = _Wait(arrivals, go_on, self.engine.now(), can_be_called_off=False)
            self._wait(work.comm, wait)

    def look(self) -> None:
        """End the waits that have been decided, and call off those that need the task."""
        for comm, wait in tuple(self._waits.items()):
            if wait.can_be_called_off:
                is_overdue = self.engine.now() - wait.since > _PATIENCE
                if is_overdue or comm.log.outages or self._meetings[comm].memory.is_closed:
                    self._call_off(comm, wait)
            if _is_decided(wait.arrivals):
                self.deliver(self._waits.pop(comm).go_on)

    def call_off_all(self) -> None:
        """Hand every work that waits to its task, which has to know of it before a skip."""
        for comm, wait in self._waits.items():
            self._call_off(comm, wait)
        self.look()

    def end_meetings(self, comm: Comm) -> None:
        """End the meetings of a communicator for good, since its ranks may now be out of step."""
        if (meetings := self._meetings.get(comm)) is None:
            return
        meetings.memory.close()
        if (wait := self._waits.get(comm)) and wait.can_be_called_off:
            self._call_off(comm, wait)
            del self._waits[comm]
            wait.go_on()

    def release(self, comm: Comm) -> None:
        """Let go of the memory of a communicator that has been destroyed."""
        self._waits.pop(comm, None)
        self._meetings.pop(comm, None)

    def handle(self, message: object) -> None:
        assert callable(message)
        message()

    def _wait(self, comm: Comm, wait: _Wait) -> None:
        """Wait for the others, or else wake them, if this rank's arrival has decided it."""
        if _is_decided(wait.arrivals):
            self._meetings[comm].memory.wake_others()
            wait.go_on()
        else:
            self._waits[comm] = wait

    def _call_off(self, comm: Comm, wait: _Wait) -> None:
        if wait.can_be_called_off:
            wait.arrivals.call_off()
            self._meetings[comm].memory.wake_others()

    def _conclude(
        self, work: Work, offer: wire.Offer, posted: list[memoryview], outcomes: Outcomes
    ) -> None:
        """Complete a work if all ranks have posted the same call. All of them decide alike."""
        posts = list(map(_decode_post, posted))
        if len({post.arguments for post in posts}) != 1:
            outcomes.join_communicator(work, offer)
            return

        def complete() -> None:
            if not work.done:
                outcomes.complete_directly(work, [post.offer for post in posts])

        # Another rank's clock may be ahead, and no work may end before the last has begun.
        others = (post for place, post in enumerate(posts) if place != work.group_rank)
        last_began = max(post.t_ns for post in others)
        if last_began < self.engine.now():
            complete()
        else:
            self.send_at(last_began + 1, complete)


def _is_decided(arrivals: ArrivalCount) -> bool:
    return arrivals.is_full or arrivals.count == CALLED_OFF


def _arguments_of(work: Work) -> bytes:
    """Return all that a rank takes for granted of the others' calls."""
    inputs = [(tensor.dtype, tensor.shape) for tensor in work.call.inputs]
    factor = float(buffers_of(work).factor)
    return msgspec.msgpack.encode((work.name, work.plan.primitives, inputs, factor))
