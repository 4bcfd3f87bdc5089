"""Looks whether any thread of a node is on its way somewhere, and when its next timer is due."""

import itertools
import os
import time
from collections.abc import Collection
from typing import NamedTuple

from npu_async.dropin.clock import native_waits
from npu_async.dropin.clock.library import nudge
from npu_async.dropin.clock.shared import Kind, SharedClock, Waiter
from npu_async.dropin.clock.threads import Processes, Thread, cpu_time, is_asleep, threads_of
from npu_async.dropin.job import wire
from npu_async.settings.limits import MILLISECOND, SECOND

_LONGEST_LOOK = 0.25  # seconds; the coordinator then asks again
_PAUSE = 0.0001  # seconds, in which another thread can have this core
_BETWEEN_WAITS = 50 * MILLISECOND  # in which a thread that polls may be waiting for an answer
_NUDGE_AGAIN = 10 * MILLISECOND
_GIL_WAIT = 0.02  # seconds, after which a wait for the GIL no longer looks like a timer
_POLLS_IN_A_ROW = 30  # a thread that has timed out less often may be waiting for a peer's reply
_IDLE_WORK = MILLISECOND  # of CPU time between two waits, or a tenth of a wait
_IDLE_SHARE = 1 / 3  # of a core, which leaves room for a process's threads that poll
_LEAST_SHARE_OF_A_WORKER = 1 / 20
_LEAST_SHARE_WHEN_STARVED = 1 / 50
_PASSES_ASLEEP = 4  # in a row, since a pass can miss the turn as it goes from one to another
_LONGEST_PAUSE = 0.1  # seconds, in which a thread gets a core even on a busy machine


class _Timer(NamedTuple):
    """Identifies a wait. A main thread can be in a timed wait while its process has an alarm."""

    thread: Thread
    is_an_alarm: bool


class Lookout:
    """Watches a process and its descendants, and any other process that is on the node's clock."""

    def __init__(self, clock: SharedClock, root: int) -> None:
        self._clock = clock
        self._root = root
        self._processes = Processes()
        self._quiet_at = 0.0  # when the node was last seen quiet

    def look(self, order: wire.Order) -> wire.Look:
        """Wake the threads whose waits are due, and wait until every thread has gone to sleep."""
        give_up_at = time.monotonic() + _LONGEST_LOOK
        waits: dict[_Timer, Waiter] = {}

        if not self._gather(waits, give_up_at):
            return wire.Look(is_quiet=False)
        pollers = {wait.process for wait in waits.values() if is_a_poll(wait)}
        if not self._await_quiet(pollers, give_up_at):
            return wire.Look(is_quiet=False)
        if not self._gather(waits, give_up_at):
            return wire.Look(is_quiet=False)
        look = self._timers(list(waits.values()))
        if order.ranks is not None:
            threads = [thread for pid in self._pids() for thread in threads_of(pid)]
            look.native_timers = self._native_timers(threads)
            look.is_a_main_thread_away = any(
                _Timer(main, is_an_alarm=False) in waits or not native_waits.waits_for_a_lock(main)
                for main in threads
                if main.id in order.ranks
            )
        return look

    def _await_quiet(self, pollers: Collection[int], give_up_at: float) -> bool:
        """Return whether every process is seen asleep twice, with little work in between.

        One pass proves nothing: a process may wake or start another that the pass has been past,
        and the kernel shows a thread as asleep if it lost its core inside a call such as `wait`.
        The pause between the two grows with the time that the node has been busy.
        """
        while time.monotonic() < give_up_at and _fall_asleep(self._pids(), give_up_at):
            began, before = time.monotonic(), self._cpu_times()
            time.sleep(min(_LONGEST_PAUSE, (began - self._quiet_at) / 4))
            if not _fall_asleep(list(before), give_up_at):
                break
            after = self._cpu_times()
            if after.keys() != before.keys():
                continue
            spent = {pid: after[pid] - before[pid] for pid in after}
            period = (time.monotonic() - began) * SECOND
            if _is_idle(spent, pollers, period) and not _take_turns(spent, pollers, period):
                self._quiet_at = time.monotonic()
                return True
        return False

    def _cpu_times(self) -> dict[int, int]:
        """Return each watched process's CPU time, but 0 for this one, which runs as it looks."""
        return {pid: 0 if pid == os.getpid() else cpu_time(pid) for pid in self._pids()}

    def _pids(self) -> list[int]:
        """Return the processes that are watched now."""
        on_the_clock = (waiter.process for waiter in self._clock.waiters())
        return self._processes.below((self._root, *on_the_clock))

    def _gather(self, waits: dict[_Timer, Waiter], give_up_at: float) -> bool:
        """Note each thread's timed wait and alarm. Return False if one of them is not back in time.

        Each thread has to be seen waiting only once, since many that poll never all wait at once.
        """
        nudged: dict[Thread, int] = {}  # when; a nudge is lost if it comes before the wait begins
        while True:
            now, is_anyone_out = self._clock.now(), False
            for waiter in self._clock.waiters():
                thread = Thread(waiter.process, waiter.thread)
                key = _Timer(thread, is_an_alarm=waiter.kind == Kind.ALARM)
                if waiter.deadline > now:
                    waits[key] = waiter
                elif key not in waits and _is_out(waiter) and not thread.has_ended:
                    is_anyone_out = True
                    if waiter.deadline and now - nudged.get(thread, 0) > _NUDGE_AGAIN:
                        nudged[thread] = now
                        nudge(*thread)
            if not is_anyone_out or time.monotonic() > give_up_at:
                return not is_anyone_out
            time.sleep(_PAUSE)

    def _timers(self, waits: list[Waiter]) -> wire.Look:
        """Return a quiet look, with the times until the next timer, quick poll and slow poll."""
        now = self._clock.now()
        timers = [wait.deadline for wait in waits if not wait.timeouts]
        if repeated := _next_poll(
            [wait for wait in waits if wait.timeouts and not is_a_poll(wait)]
        ):
            timers.append(repeated)
        polls = list(filter(is_a_poll, waits))
        quick = _next_poll([poll for poll in polls if poll.length < SECOND])
        slow = _next_poll([poll for poll in polls if poll.length >= SECOND])

        def until(deadline: int | None) -> int | None:
            return None if deadline is None else max(0, deadline - now)

        return wire.Look(True, until(min(timers, default=None)), until(quick), until(slow))

    def _native_timers(self, threads: list[Thread]) -> list[float]:
        """Return the seconds left in each timed wait that is not on the job's clock.

        It looks twice, since a wait for the GIL is such a wait for a moment.
        """

        def timers(threads: Collection[Thread]) -> dict[Thread, float]:
            found = {thread: native_waits.timer_of(thread) for thread in threads}
            known = {waiter.thread for waiter in self._clock.waiters() if _is_known(waiter)}
            return {
                thread: seconds
                for thread, seconds in found.items()
                if seconds is not None and thread.id not in known
            }

        # The root is the launcher's own, unless the job is hosted from inside the program.
        launcher = None if self._root == os.getpid() else self._root
        if not (first := timers([thread for thread in threads if thread.process != launcher])):
            return []
        time.sleep(_GIL_WAIT)
        return list(timers(first).values())


def _is_idle(spent: dict[int, int], pollers: Collection[int], period: float) -> bool:
    """Return whether so much CPU time, by process, is no work in a period of nanoseconds.

    Processes that take turns at work count together. Those that poll or hardly run count each by
    itself, since a large job has so many that they can fill a core.
    """
    allowed, least = max(_IDLE_WORK, period * _IDLE_SHARE), period * _LEAST_SHARE_OF_A_WORKER
    together = sum(used for pid, used in spent.items() if used > least and pid not in pollers)
    return max(together, *spent.values(), 0) < allowed


def _take_turns(spent: dict[int, int], pollers: Collection[int], period: float) -> bool:
    """Return whether the processes that have worked are not all asleep at once, time after time.

    On a busy machine they get too little of a core for their CPU time to show that they work.
    """
    least = period * _LEAST_SHARE_WHEN_STARVED
    workers = [pid for pid, used in spent.items() if used > least and pid not in pollers]
    return not all(is_asleep(pid) for _ in range(_PASSES_ASLEEP) for pid in workers)


def _fall_asleep(pids: list[int], give_up_at: float) -> bool:
    """Return whether each of them is seen asleep in time."""
    while pids := list(itertools.filterfalse(is_asleep, pids)):
        if time.monotonic() > give_up_at:
            return False
        time.sleep(_PAUSE)
    return True


def _is_out(waiter: Waiter) -> bool:
    """Return whether a thread with no wait ahead of it is due to wake, or may be between two."""
    has_just_left = time.monotonic_ns() - waiter.left < _BETWEEN_WAITS
    return waiter.kind != Kind.REAL_TIME and (bool(waiter.deadline) or has_just_left)


def is_a_poll(wait: Waiter) -> bool:
    """Return whether the thread keeps waiting in vain, and does next to nothing in between."""
    return wait.timeouts >= _POLLS_IN_A_ROW and wait.work < max(_IDLE_WORK, wait.length // 10)


def _next_poll(polls: list[Waiter]) -> int | None:
    """Return the deadline to step to for these polls, or None if there are none.

    Polls that are due within a tenth of their periods share a step, which saves many.
    """
    latest = min((poll.deadline + min(poll.length // 10, SECOND) for poll in polls), default=0)
    return max((poll.deadline for poll in polls if poll.deadline <= latest), default=None)


def _is_known(waiter: Waiter) -> bool:
    """Return whether a timed wait of this thread is the emulator's, or on the job's clock."""
    if waiter.kind in (Kind.ALARM, Kind.REAL_TIME):
        return waiter.kind == Kind.REAL_TIME
    return bool(waiter.deadline) or time.monotonic_ns() - waiter.left < SECOND // 10
