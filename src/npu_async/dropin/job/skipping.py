"""Moves the clock of a blocked job forward, from each of the program's timers to the next."""

import time
from dataclasses import dataclass, field

from npu_async.dropin.job import wire
from npu_async.dropin.job.limit_log import LimitLog
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.nodes import Nodes
from npu_async.engine.paced_loop import PacedLoop
from npu_async.errors import say
from npu_async.events.derived import TimeSkipped
from npu_async.events.journal import Journal
from npu_async.settings.limits import SECOND
from npu_async.settings.real_time import RealTimeLimits

_TO_ACT = 0.5  # seconds, for a native thread that has woken
_BUSY_LOOKS = 40  # about ten seconds
_PAUSE_SECONDS = 1.0  # with no step, after which the next one is logged as a new skip


@dataclass
class _Blockage:
    """Holds what is known of one period in which every rank is blocked."""

    began_ns: int
    first_look: wire.Look
    first_step_at: float  # on the real clock
    stepping_seconds: float = 0.0
    reached: set[str] = field(default_factory=set)  # the limits that have been logged


class Skipper:
    """Steps the clock each time that the job is still, on the coordinator's thread."""

    def __init__(
        self,
        limits: RealTimeLimits,
        loop: PacedLoop,
        journal: Journal,
        members: Members,
        nodes: Nodes,
        limit_log: LimitLog,
    ) -> None:
        self._limits = limits
        self._loop = loop
        self._journal = journal
        self._members = members
        self._nodes = nodes
        self._limit_log = limit_log
        self.skip: TimeSkipped | None = None  # it grows with each step, so it is not written yet
        self._blockage: _Blockage | None = None
        self._last_step = 0.0
        self._busy_looks = 0  # since the last step
        self._told_of: str | None = None  # the waits that the user was last warned of

    @property
    def is_stepping(self) -> bool:
        """Return whether the job is blocked, and has had the real time that it gets first."""
        return self._blockage is not None and time.monotonic() >= self._blockage.first_step_at

    @property
    def has_looked(self) -> bool:
        """Return whether the nodes have been looked at since the job became blocked."""
        return self._blockage is not None

    def next_timer(self) -> int | None:
        """Return when the emulator's next timer is due, if every rank is blocked until then."""
        seconds = self._limits.skip_after
        blocked = None if seconds is None else self._members.all_blocked(seconds)
        if blocked is None or time.monotonic() - self._last_step > _PAUSE_SECONDS:
            self.end_skip()
        if blocked is None:
            self._blockage = None
            return None
        deadlines = (self._loop.next_deadline(), *(status.deadline for status in blocked))
        due = min((deadline for deadline in deadlines if deadline is not None), default=None)
        waits = "; ".join(dict.fromkeys(wait for status in blocked for wait in status.waits))
        if due is None and waits and waits != self._told_of:
            self._told_of = waits
            say(f"every rank is blocked and no timer is set, so this may never end: {waits}")
        return due

    def step(self, due: int, look: wire.Look) -> None:
        """Move the clock to the next timer, be it the program's or the emulator's."""
        if self._blockage is None:
            self._blockage = self._new_blockage(look)
        blockage, gap = self._blockage, due - self._loop.wall_ns()
        if not self.is_stepping or gap <= 0:
            return
        now = time.monotonic()
        if self.skip is None:
            self.skip = self._journal.emit(TimeSkipped(0))
            self._members.tell_all(wire.Skipping())
        else:
            blockage.stepping_seconds += now - self._last_step
        self._last_step, self._busy_looks = now, 0
        length = self._length_of_step(blockage, look, gap)
        self.skip.skipped_ns += length
        self._loop.skipped += length
        self._nodes.order(self._loop.skipped)
        self._note_what_is_passed(blockage, has_reached_timer=length == gap)
        if length == gap:
            self.end_skip()

    def note_running(self) -> None:
        """Say why the clock stands, once a look has found something running time after time."""
        self._busy_looks += 1
        if self._busy_looks == _BUSY_LOOKS:
            say("every rank is blocked, but the clock waits for a thread or a child that computes")

    def end_skip(self) -> None:
        """Close the skip that is growing, if one is, and tell the members and the user of it."""
        skip, self.skip = self.skip, None
        if skip is None:
            return
        self._members.tell_all(wire.Skip(self._loop.skipped))
        if skip.skipped_ns > SECOND:
            say(
                f"every rank was blocked for {self._limits.skip_after:g} s, so the clock skips "
                f"{skip.skipped_ns / SECOND:,.0f} s to the next timer (see --skip-after and "
                "--real-time)"
            )

    def _new_blockage(self, look: wire.Look) -> _Blockage:
        """Begin a blockage, which first gives real time to what a skip cannot take along."""
        limits, waited = self._limits, self._limits.skip_after or 0
        seconds = [0.0]
        if look.is_a_main_thread_away:
            seconds.append(limits.main_thread - waited)
        for left in look.native_timers:
            if left <= limits.native_timer:
                seconds += [limits.native_poll - waited, left + _TO_ACT]
        began_ns = self._loop.now_ns - round(waited * SECOND)
        return _Blockage(began_ns, look, time.monotonic() + max(seconds))

    def _length_of_step(self, blockage: _Blockage, look: wire.Look, gap: int) -> int:
        """Return how many nanoseconds of the `gap` before the emulator's timer to skip now.

        A step at most doubles the time of the blockage, so each thread is looked at many times.
        """
        blocked = self._loop.now_ns - blockage.began_ns
        length = min(gap, max(blocked, SECOND))
        if look.timer is not None:
            length = min(length, look.timer)
        stops = {}
        for limit, poll in (("every_poll", look.poll), ("every_slow_poll", look.slow_poll)):
            if poll is not None:
                stops[limit] = poll
                overtime = blockage.stepping_seconds - getattr(self._limits, limit)
                length = min(length, max(poll, _stride(overtime, blocked, gap)))
        for limit, poll in stops.items():
            if length > poll:
                decided = "threads that poll were woken less often than they asked during a skip"
                self._note_once(blockage, limit, decided)
        return length

    def _note_what_is_passed(self, blockage: _Blockage, has_reached_timer: bool) -> None:
        """Log the waits that the clock has gone past although it cannot move them."""
        look, blocked = blockage.first_look, self._loop.wall_ns() - blockage.began_ns
        for left in look.native_timers:
            if left * SECOND < blocked:
                limit = "native_poll" if left <= self._limits.native_timer else "native_timer"
                self._note_once(blockage, limit, "the clock skipped past a timer of native code")
        if has_reached_timer and look.is_a_main_thread_away:
            decided = "the clock skipped while a main thread may have waited for something outside"
            self._note_once(blockage, "main_thread", decided)

    def _note_once(self, blockage: _Blockage, limit: str, decided: str) -> None:
        if limit not in blockage.reached:
            blockage.reached.add(limit)
            self._limit_log.note(limit, decided)


def _stride(overtime: float, blocked: int, gap: int) -> int:
    """Return how far a step may go past polls, once stepping has run over its limit.

    It grows to a twentieth of the blockage within two seconds, and shrinks again near the
    emulator's timer, so that a monitor still acts first if its own limit is the lower one.
    """
    if overtime <= 0:
        return 0
    return min(gap // 2, round(blocked * 0.05 * 10 ** min(0.0, overtime - 2)))
