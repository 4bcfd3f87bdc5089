"""Predicts how long a job's step takes, by playing as much of its first two as was run."""

import asyncio
import contextlib
import functools
import gc
import textwrap
from collections.abc import Callable, Iterator, Sequence

from npu_async.engine.own_loop import on_own_loop
from npu_async.errors import InputError, repeatable_text
from npu_async.events import derived
from npu_async.events.base import Event
from npu_async.faults.fault import SLOWDOWNS, Fault
from npu_async.faults.plan import arming
from npu_async.settings.limits import SECOND
from npu_async.timing import accuracy
from npu_async.timing.host import CALL_ERRORS, RecordedHost
from npu_async.timing.periods import NoPredictionError, RankPart, parts_of
from npu_async.timing.play import Play
from npu_async.timing.prediction import NoPrediction, Prediction, Step
from npu_async.timing.recording import JobRecording
from npu_async.timing.shares import RankStep, measure

_OBJECTS_BETWEEN_COLLECTIONS = 500_000
_MOST_CHARACTERS = 400  # of an error
_GIVING_UP = (derived.DeviceFailed, derived.WatchdogTimeout, derived.CommMismatch, derived.RankDied)
OnProgress = Callable[[float], None]  # is given the share of a play's calls that have been made


def predict_step(
    recording: JobRecording, on_progress: OnProgress = lambda share: None
) -> Prediction | NoPrediction:
    """Return the step of a job that ran by shapes, or why there is no prediction."""
    try:
        parts, slowdowns = parts_of(recording), _slowdowns_of(recording)
        with _collecting_rarely():
            healthy = _played_step(recording, parts, (), on_progress)
            step = _played_step(recording, parts, slowdowns, on_progress) if slowdowns else healthy
    except NoPredictionError as error:
        return NoPrediction(str(error))
    tracks = [part.track for part in parts]
    is_moe = any(end.call.has_made_up_routing for track in tracks for end in track.step_ends)
    return Prediction(
        recording.settings,
        step,
        slowdowns,
        healthy,
        accuracy.MOE if is_moe else accuracy.DENSE,
        has_polled=any(track.has_polled for track in tracks),
    )


def _slowdowns_of(recording: JobRecording) -> tuple[Fault, ...]:
    """Return the job's slow ranks and links, as faults that are there all the time."""
    try:
        faults = [Fault.parse(armed.spec) for armed in recording.faults]
    except InputError as error:
        raise NoPredictionError(f"the log has a bad {error}") from None
    return tuple(
        Fault(fault.kind, rank=fault.rank, peer=fault.peer, factor=fault.factor)
        for fault in faults
        if fault.kind in SLOWDOWNS
    )


@contextlib.contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Collect garbage rarely, since passes over the queued ops nearly double a play's time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _played_step(
    recording: JobRecording, parts: list[RankPart], faults: Sequence[Fault], on_progress: OnProgress
) -> Step:
    """Play the parts with these faults, and return their step.

    Only if a rank needs more of another's calls than its part has are all of them played.
    """

    def played_to(ends: list[int]) -> list[RankStep]:
        return on_own_loop(lambda: _StepPlay(recording, parts, faults, on_progress).run(ends))

    try:
        ranks = played_to([part.needed_calls for part in parts])
    except NoPredictionError:
        ranks = played_to([part.track.healthy_calls for part in parts])
    typical = ranks
    fold = recording.settings.fold
    if fold is not None and fold.has_played_ranks:
        ranks = [rank for rank in ranks if fold.has_real_chain(rank.rank)]
        typical = [rank for rank in ranks if fold.kind_of(rank.rank) == rank.rank]
    is_busy = any(rank.compute_ns or rank.communication_ns for rank in typical)
    if not is_busy or not all(rank.duration_ns > 0 for rank in ranks):
        raise NoPredictionError("its steps launch nothing on a device")
    return Step(tuple(ranks), tuple(typical))


class _StepPlay:
    """Plays a job until every rank's stream has reached the end of its period."""

    def __init__(
        self,
        recording: JobRecording,
        parts: list[RankPart],
        faults: Sequence[Fault],
        on_progress: OnProgress,
    ) -> None:
        self._parts, self._faults, self._on_progress = parts, faults, on_progress
        self._positions: dict[int, int] = {}  # how far each rank has come
        self._problem: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._recording = recording
        self._hosts: list[RecordedHost] = []
        self._unreached = {(track.rank, at) for track, period in parts for at in period or ()}

    async def run(self, ends: list[int]) -> list[RankStep]:
        """Play each part up to its end, and return the steps of those that have a period."""
        try:
            problem = await self._play(ends)
        except CALL_ERRORS as error:
            problem = _in_words(error)
        if problem is not None:
            raise NoPredictionError(problem)
        return [
            measure(
                track.rank,
                host.timeline,
                on_host=(host.issued_at[period.start], host.issued_at[period.end]),
                on_device=(
                    host.step_ends[period.start].ended_ns,
                    host.step_ends[period.end].ended_ns,
                ),
            )
            for host, (track, period) in zip(self._hosts, self._parts, strict=True)
            if period is not None
        ]

    async def _play(self, ends: list[int]) -> str | None:
        """Return what has gone wrong, if anything has."""
        play = Play(
            self._recording,
            self._hear,
            lambda error: self._end(_in_words(error)),
            connects_at_once=True,
        )
        async with contextlib.aclosing(play):
            for fault in self._faults:
                play.arm(arming(fault))
            for part, end in zip(self._parts, ends, strict=True):
                self._hosts.append(host := play.start(part.track))
                host.on_step_end = functools.partial(self._reach, part.track.rank)
                host.on_progress = functools.partial(self._advance, sum(ends), part.track.rank)
                play.follow(self._follow(host, end, part.period or ()))
            with play.engine.watching(self._on_stuck):
                return await self._problem

    async def _follow(self, host: RecordedHost, end: int, marks: Sequence[int]) -> None:
        try:
            await host.play(end, marks)
        except CALL_ERRORS as error:
            self._end(f"on rank {host.track.rank} {_in_words(error)}")

    def _advance(self, all_calls: int, rank: int, position: int) -> None:
        self._positions[rank] = position
        self._on_progress(sum(self._positions.values()) / all_calls)

    def _reach(self, rank: int, position: int) -> None:
        self._unreached.discard((rank, position))
        if not self._unreached:
            self._end(None)

    def _hear(self, event: Event) -> None:
        if isinstance(event, _GIVING_UP):
            self._end(
                f"a timeout or an error ends it after {event.t_ns / SECOND:,.0f} s{self._waits()}"
            )

    def _on_stuck(self, _: str) -> bool:
        self._end(f"its ranks wait for ever{self._waits()}")
        return True

    def _waits(self) -> str:
        """Say what the first rank that waits is waiting for, as the end of a sentence."""
        for host in self._hosts:
            if waits := host.process.waits():
                return f": on rank {host.track.rank}, {waits[-1]}"
        return ""

    def _end(self, problem: str | None) -> None:
        if not self._problem.done():
            self._problem.set_result(problem and f"when its calls are played again, {problem}")


def _in_words(error: BaseException) -> str:
    text = textwrap.shorten(repeatable_text(error), _MOST_CHARACTERS, placeholder=" ...")
    return f"a call fails with {text.rstrip('.')}"
