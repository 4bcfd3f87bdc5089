"""Plays the calls before a fault and after a restart, for the times that ops and timers decide."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from npu_async.analysis.explain.result import Timer
from npu_async.analysis.recovery_time.processes import Stretch
from npu_async.analysis.recovery_time.signs import Signs
from npu_async.device.ops import Kernel
from npu_async.engine.own_loop import on_own_loop
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.faults.fault import Fault
from npu_async.faults.plan import arming
from npu_async.hccl.work import Work
from npu_async.timing.host import CALL_ERRORS, RecordedHost
from npu_async.timing.play import Play
from npu_async.timing.recording import JobRecording


class Showing(NamedTuple):
    """Says how long after a fault a sign came in a play, and by which timer if by any."""

    after_ns: int
    timer: Timer | None


class _StretchPlay:
    """Plays a stretch of each rank until a subclass has its answer, or nothing more can happen."""

    def __init__(self, run: RunStart, stretches: dict[int, Stretch]) -> None:
        self._recording = JobRecording(run.settings, run.seed)
        self._stretches = dict(sorted(stretches.items()))
        self._is_over = asyncio.Event()

    def run(self, faults: Sequence[Fault] = (), connects_at_once: bool = False) -> None:
        with contextlib.suppress(*CALL_ERRORS):
            on_own_loop(lambda: self._play(faults, connects_at_once))

    async def _play(self, faults: Sequence[Fault], connects_at_once: bool) -> None:
        play = Play(self._recording, self._hear, self._give_up, connects_at_once)
        async with contextlib.aclosing(play):
            for fault in faults:
                play.arm(arming(fault))
            for stretch in self._stretches.values():
                host = play.start(stretch.track)
                injector, counts = host.process.injector, stretch.counts_before
                injector.counts = {Kernel: counts.launches, Work: counts.collectives}
                injector.steps = counts.steps
                play.follow(self._follow(host))
            with play.engine.watching(self._give_up):
                await self._is_over.wait()

    async def _follow(self, host: RecordedHost) -> None:
        """Make a host's calls, until one raises or none is left. Its device runs on."""
        calls = host.track.in_sequence(self._threads(host), len(host.track.calls))
        with contextlib.suppress(*CALL_ERRORS):
            for position, call in calls:
                await host.make(position, call)

    def _threads(self, host: RecordedHost) -> Collection[str | None]:
        return host.track.own_threads()

    def _hear(self, event: Event) -> None:
        """Take an event of the play that is not routine."""

    def _give_up(self, _: object) -> bool:
        self._is_over.set()
        return True


class _UntilSigns(_StretchPlay):
    """Finds the first sign of a fault, and if it is asked to, the first that comes from a timer."""

    def __init__(
        self, run: RunStart, stretches: dict[int, Stretch], fault: Fault, needs_a_timer: bool
    ) -> None:
        super().__init__(run, stretches)
        self.showings: list[Showing] = []
        self._spec, self._needs_a_timer = str(fault), needs_a_timer
        self._signs = Signs()
        self._fault_ns: int | None = None

    def _hear(self, event: Event) -> None:
        if isinstance(event, derived.FaultInjected) and event.spec == self._spec:
            self._fault_ns = event.t_ns
        sign = self._signs.of(event)
        if sign is None or self._is_over.is_set():
            return
        timer = None
        if self._fault_ns is not None:
            if sign.timeout is not None:
                timer = self._stretches[event.rank or 0].process.timer_behind(sign.timeout)
            self.showings.append(Showing(event.t_ns - self._fault_ns, timer))
        if timer is not None or not self._needs_a_timer:
            self._is_over.set()


class _UntilGoodCollectives(_StretchPlay):
    """Finds when every rank has completed a collective."""

    def __init__(self, run: RunStart, stretches: dict[int, Stretch]) -> None:
        super().__init__(run, stretches)
        self.ended_ns: int | None = None
        self._waiting = set(stretches)

    async def _follow(self, host: RecordedHost) -> None:
        # The core then logs the first work that completes, as it did in the run.
        log = host.process.log
        log.chain = log.emit(derived.Notice("played from a restart"))
        log.back_in_service()
        await super()._follow(host)

    def _threads(self, host: RecordedHost) -> Collection[str | None]:
        """Add the thread of the first collective, since a monitor may repair the state itself."""
        collectives = (call for call in host.track.calls if isinstance(call, inputs.Collective))
        return {*host.track.own_threads(), next(collectives).thread}

    def _hear(self, event: Event) -> None:
        if isinstance(event, derived.RankRecovered) and not self._is_over.is_set():
            self._waiting.discard(event.rank or 0)
            if not self._waiting:
                self.ended_ns = event.t_ns
                self._is_over.set()


def showings_of(
    run: RunStart,
    stretches: dict[int, Stretch],
    fault: Fault,
    faults: Sequence[Fault],
    needs_a_timer: bool,
) -> list[Showing]:
    """Return the signs of a fault, among all that have fired, or none if it cannot be played."""
    if not can_be_played(fault):
        return []
    play = _UntilSigns(run, stretches, _without_target(fault), needs_a_timer)
    play.run([_without_target(fired) for fired in faults if can_be_played(fired)])
    return play.showings


def time_to_good_collectives(run: RunStart, stretches: dict[int, Stretch]) -> int | None:
    """Return the nanoseconds from a restart until each rank has completed a collective."""
    if not stretches:
        return None
    play = _UntilGoodCollectives(run, stretches)
    # A play always has to connect, also where the job has only resumed its communicators.
    play.run(connects_at_once=not any(stretch.has_connected for stretch in stretches.values()))
    return play.ended_ns


def can_be_played(fault: Fault) -> bool:
    """Return whether a fault has a place among the calls, and an effect without tensors."""
    return fault.at is None and fault.call is None and fault.kind != "bitflip"


def _without_target(fault: Fault) -> Fault:
    return dataclasses.replace(fault, target=None)
