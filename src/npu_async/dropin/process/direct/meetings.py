"""Decides which collectives meet on a board, and hands every other to the coordinator.

A meeting on a board can only complete. Whatever else may become of a collective is still decided by
its communicator's task: the ranks call the meeting off, and then each joins that task as usual.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.process.direct.bell import Bell
from npu_async.dropin.process.direct.board import CALLED_OFF, MOST_POSTED_BYTES, Board, Tally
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
    """Is what a rank leaves on the board."""

    t_ns: int
    arguments: bytes
    offer: wire.Offer


@dataclass(eq=False)
class _Venue:
    """Holds a communicator's board, and what this rank has done on it."""

    board: Board
    number: int = 0  # of its latest meeting
    # HCCL detects a mismatch only in the first call of a kind, so the task has to see that one.
    kinds: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Wait:
    """Holds a rank's wait for the others."""

    tally: Tally
    go_on: Callable[[], None]
    since: int | None  # None if the meeting cannot be called off


_decode_post = msgspec.msgpack.Decoder(_Post).decode


class DirectMeetings(Actor):
    """Runs on the core's thread. The core has to call `look` whenever it wakes."""

    def __init__(self, engine: Engine, bell: Bell, is_allowed: bool) -> None:
        super().__init__(engine, "direct meetings")
        self._bell, self._is_allowed = bell, is_allowed
        self._venues: dict[Comm, _Venue] = {}
        self._waits: dict[Comm, _Wait] = {}

    def new_board(self, comm: Comm) -> wire.OpenFile | None:
        """Make a communicator's board if this is its first rank, and return the board's file."""
        is_first = comm.ranks[0] == comm.log.rank
        if not (self._is_allowed and is_first and 1 < len(comm.ranks) <= _MOST_RANKS):
            return None
        self._venues[comm] = _Venue(Board(len(comm.ranks), 0, self._bell, None))
        return self._venues[comm].board.file

    def use_board(self, comm: Comm, file: wire.OpenFile | None) -> None:
        """Take the board that the coordinator has given all of a communicator's ranks, if any."""
        place = position(comm.ranks, comm.log.rank)
        if file is None or comm.destroyed:
            self._venues.pop(comm, None)
        elif place:
            try:
                self._venues[comm] = _Venue(Board(len(comm.ranks), place, self._bell, file))
            except Failure:  # The first rank has ended, so there is no one to meet.
                return

    def join(self, work: Work, offer: wire.Offer, outcomes: Outcomes) -> None:
        """Bring a work to its communicator's board if it may meet there, or else to its task."""
        if work.comm in self._waits:  # An earlier call was left on a stream that has been rebuilt.
            self.close_board(work.comm)
        venue = None if work.peers else self._venues.get(work.comm)
        if venue is None or venue.board.is_closed:
            outcomes.join_communicator(work, offer)
            return
        venue.number += 1
        board, number, now = venue.board, venue.number, self.engine.now()
        tally, kind = board.arrivals(number), work.plan.primitives[0].kind
        post = msgspec.msgpack.encode(_Post(now, _arguments_of(work), offer))
        is_usual = kind in _SYMMETRIC_KINDS and kind in venue.kinds
        venue.kinds.add(kind)
        if is_usual and len(post) <= MOST_POSTED_BYTES and not work.log.outages:
            board.post(number, post)
            tally.arrive()
        else:
            tally.call_off()

        def go_on() -> None:
            if not work.done:
                self._conclude(work, offer, board.posts(number) if tally.is_full else [], outcomes)

        self._wait(work.comm, _Wait(tally, go_on, since=now))

    def meet_again(self, work: Work, go_on: Callable[[], None]) -> None:
        """Call `go_on` once all ranks of the work's meeting have come this far."""
        if venue := self._venues.get(work.comm):
            tally = venue.board.second_arrivals(venue.number)
            tally.arrive()
            self._wait(work.comm, _Wait(tally, go_on, since=None))

    def look(self) -> None:
        """End the waits that have been decided, and call off those that need the task."""
        for comm, wait in tuple(self._waits.items()):
            if wait.since is not None:
                is_overdue = self.engine.now() - wait.since > _PATIENCE
                if is_overdue or comm.log.outages or self._venues[comm].board.is_closed:
                    self._call_off(comm, wait)
            if _is_decided(wait.tally):
                self.deliver(self._waits.pop(comm).go_on)

    def call_off_all(self) -> None:
        """Hand every work that waits to its task, which has to know of it before a skip."""
        for comm, wait in self._waits.items():
            self._call_off(comm, wait)
        self.look()

    def close_board(self, comm: Comm) -> None:
        """End the meetings of a communicator for good, since its ranks may now be out of step."""
        if (venue := self._venues.get(comm)) is None:
            return
        venue.board.close()
        if (wait := self._waits.get(comm)) and wait.since is not None:
            self._call_off(comm, wait)
            del self._waits[comm]
            wait.go_on()

    def release(self, comm: Comm) -> None:
        """Let go of the board of a communicator that has been destroyed."""
        self._waits.pop(comm, None)
        self._venues.pop(comm, None)

    def handle(self, message: object) -> None:
        assert callable(message)
        message()

    def _wait(self, comm: Comm, wait: _Wait) -> None:
        """Wait for the others, or else wake them, if this rank's arrival has decided it."""
        if _is_decided(wait.tally):
            self._venues[comm].board.ring_others()
            wait.go_on()
        else:
            self._waits[comm] = wait

    def _call_off(self, comm: Comm, wait: _Wait) -> None:
        if wait.since is not None:
            wait.tally.call_off()
            self._venues[comm].board.ring_others()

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


def _is_decided(tally: Tally) -> bool:
    return tally.is_full or tally.count == CALLED_OFF


def _arguments_of(work: Work) -> bytes:
    """Return all that a rank takes for granted of the others' calls."""
    inputs = [(tensor.dtype, tensor.shape) for tensor in work.call.inputs]
    factor = float(buffers_of(work).factor)
    return msgspec.msgpack.encode((work.name, work.plan.primitives, inputs, factor))
