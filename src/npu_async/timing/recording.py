"""Takes from a job's events all that decides its times, and nothing that depends on chance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunSettings, RunStart, TensorMeta
from npu_async.events.memory import MemoryPeaks, MemoryRanOut
from npu_async.events.schema import EVENT_TYPES
from npu_async.timing.track import SETTING_UP, StepEnd, Track, can_merge, merged

C = TypeVar("C", bound=inputs.Call)
ProcessId = tuple[int, int]  # a rank and an attempt
_AS_THEY_ARE: list[type[Event]] = [
    *SETTING_UP,
    inputs.DestroyGroup,
    inputs.GetCommName,
    inputs.EmptyCache,
]
_FAILURES = (derived.DeviceFailed, derived.RankDied, derived.CommMismatch)


@dataclass
class JobRecording:
    """A job's calls, by process, with all that it takes to make them again."""

    settings: RunSettings = field(default_factory=lambda: RunSettings(0, "", 0, "paced", {}))
    seed: int = 0
    faults: list[inputs.FaultArmed] = field(default_factory=list)
    tracks: dict[ProcessId, Track] = field(default_factory=dict)


class Recorder:
    """Is fed a job's events, and fills a recording.

    It keeps only the first `most_calls` of each process, since a job may run for a long time.
    """

    def __init__(self, most_calls: int | None = None) -> None:
        self.recording = JobRecording()
        self._most_calls = most_calls
        self._writers: dict[tuple[int | None, int | None], _TrackWriter] = {}
        self._known = _KnownCalls()

    def feed(self, event: Event) -> None:
        """Take the log's next event."""
        kind = type(event)
        if (write := _WRITERS.get(kind)) is not None:
            writer = self._writers.get((event.rank, event.attempt))
            if writer is not None and writer.has_room(self._most_calls):
                write(writer, event)
            elif writer is not None:
                writer.track.has_lost_calls = True
        elif isinstance(event, inputs.ProcessStart):
            self._start(event)
        elif isinstance(event, inputs.FaultArmed):
            self.recording.faults.append(event)
        elif isinstance(event, RunStart):
            self.recording.settings, self.recording.seed = event.settings, event.seed

    def _start(self, start: inputs.ProcessStart) -> None:
        """Begin a process's track, or give a track the true rank of its process."""
        if not self.recording.settings.shapes_only:
            return
        tracks = self.recording.tracks
        if start.was in self._writers and start.was is not None:
            writer = self._writers.pop(start.was)
            tracks.pop(start.was, None)
            writer.track.start = replace(start, was=None)
        else:
            writer = _TrackWriter(Track(start), self._known)
        self._writers[start.rank, start.attempt] = writer
        tracks[start.rank or 0, start.attempt or 0] = writer.track


class _KnownCalls:
    """Keeps one object for all the calls of a job that are equal but for their place in the log."""

    def __init__(self) -> None:
        self._calls: dict[bytes, Any] = {}
        self._encode = msgspec.msgpack.Encoder().encode

    def one_like(self, call: C, **changes: object) -> C:
        """Return the object for this call, with these changes to its fields."""
        bare = replace(call, seq=-1, t_ns=-1, wall_ns=-1, rank=None, attempt=None, **changes)
        bare.cause = bare.latency_ns = bare.wall_latency_ns = None
        known: C = self._calls.setdefault(self._encode(bare), bare)
        return known


class _TrackWriter:
    """Writes one process's events to its track."""

    def __init__(self, track: Track, known: _KnownCalls) -> None:
        self.track = track
        self._known = known
        self._positions: dict[int, int] = {}  # of the events and works, by their handles
        self._last_collective = (-1, -1)  # its `seq` and its position
        self._poll: inputs.Call | None = None  # the latest
        self._open_run: inputs.OpTimes | None = None  # the last call, while it may yet grow

    def has_room(self, most_calls: int | None) -> bool:
        return most_calls is None or len(self.track.calls) < most_calls

    def add_ops(self, run: inputs.OpTimes) -> None:
        """Add a run of ops, as a part of the last one if nothing lies between them."""
        last = self._open_run
        if last is not None and last.thread == run.thread and can_merge(last, run):
            self.track.calls[-1] = self._open_run = merged(last, run)
        else:
            self._close_run()
            self.track.add(run)
            self._open_run = run

    def add_launch(self, call: inputs.LaunchCall) -> None:
        """Add the launch that begins a step. Any other is there by chance, and is in a run."""
        if call.name == inputs.STEP:
            self._add(call, op=0)

    def add_step_end(self, call: inputs.StepEnded) -> None:
        self.track.step_ends.append(StepEnd(self._add(call), call))

    def add_backward(self, call: inputs.BackwardBegan) -> None:
        if call.number == inputs.CYCLE_PASS:
            self.track.cycle_starts[call.step] = self._add(call, thread=None)

    def note_peaks(self, report: MemoryPeaks) -> None:
        if not report.has_ended:
            self._close_run()
            self.track.planned_calls = len(self.track.calls)
            self.track.is_within_a_step = report.passes_run > 0

    def add_event(self, call: inputs.RecordEvent) -> None:
        self._positions[call.op] = self._add(call, op=0)

    def add_collective(self, call: inputs.Collective) -> None:
        sent, received = _without_blocks(call.inputs), _without_blocks(call.outputs)
        self._positions[call.op] = position = self._add(call, op=0, inputs=sent, outputs=received)
        self._last_collective = call.seq, position

    def add_wait(self, call: inputs.CallOnOp) -> None:
        """Add a wait for an event or a work, but none for another process's event."""
        if (position := self._positions.get(call.target)) is not None:
            self._close_run()
            self.track.add(self._known.one_like(call, target=0), position)

    def add_synchronize(self, call: inputs.Synchronize) -> None:
        if not call.within_op:
            self._add(call, reads=None)

    def add_as_it_is(self, call: inputs.Call) -> None:
        self.track.has_a_group |= isinstance(call, inputs.NewGroup)
        if isinstance(call, inputs.ControlCall):
            self.note_trouble(call)
        self._add(call)

    def note_poll(self, call: inputs.Call) -> None:
        self._poll, self.track.has_polled = call, True

    def note_answer(self, answer: derived.HostReturned) -> None:
        """Add a poll that has succeeded as a wait. How many failed before it is chance."""
        poll = self._poll
        if poll is None or answer.cause != poll.seq or answer.value is not True:
            return
        if isinstance(poll, inputs.CallOnOp):
            wait = inputs.SynchronizeEvent(target=poll.target, device=poll.device)
            self.add_wait(replace(wait, thread=poll.thread))
        else:
            self._add(
                inputs.Synchronize(device=poll.device, stream=poll.stream, thread=poll.thread)
            )

    def note_error(self, raised: derived.HostRaised) -> None:
        seq, position = self._last_collective
        if raised.cause == seq and raised.reason is None:
            self.track.refused.add(position)

    def note_end(self, end: inputs.ProgramEnd) -> None:
        if end.error is not None:
            self.note_trouble(end)

    def note_shortage(self, event: MemoryRanOut) -> None:
        """Note that a step was cut short. Before its first, a program may only be probing."""
        if self.track.step_ends:
            self.note_trouble(event)

    def note_trouble(self, _: Event) -> None:
        if self.track.first_trouble is None:
            self._close_run()
            self.track.first_trouble = len(self.track.calls)

    def _add(self, call: inputs.Call, **changes: object) -> int:
        self._close_run()
        return self.track.add(self._known.one_like(call, **changes))

    def _close_run(self) -> None:
        if self._open_run is not None:
            self.track.calls[-1] = self._known.one_like(self._open_run)
            self._open_run = None


def _without_blocks(tensors: tuple[TensorMeta, ...]) -> tuple[TensorMeta, ...]:
    """Return the tensors as being on the device, but in no block of its allocator."""
    return tuple(replace(tensor, block=0) if tensor.block else tensor for tensor in tensors)


_RECOVERY_CALLS = [kind for kind in EVENT_TYPES.values() if issubclass(kind, inputs.RecoveryCall)]
_WRITERS: dict[type[Event], Callable[[_TrackWriter, Any], None]] = {
    inputs.OpTimes: _TrackWriter.add_ops,
    inputs.LaunchCall: _TrackWriter.add_launch,
    inputs.StepEnded: _TrackWriter.add_step_end,
    inputs.BackwardBegan: _TrackWriter.add_backward,
    MemoryPeaks: _TrackWriter.note_peaks,
    inputs.RecordEvent: _TrackWriter.add_event,
    inputs.Collective: _TrackWriter.add_collective,
    inputs.WaitEvent: _TrackWriter.add_wait,
    inputs.WaitWork: _TrackWriter.add_wait,
    inputs.SynchronizeEvent: _TrackWriter.add_wait,
    inputs.Synchronize: _TrackWriter.add_synchronize,
    inputs.QueryEvent: _TrackWriter.note_poll,
    inputs.QueryWork: _TrackWriter.note_poll,
    inputs.QueryStream: _TrackWriter.note_poll,
    derived.HostReturned: _TrackWriter.note_answer,
    derived.HostRaised: _TrackWriter.note_error,
    inputs.ProgramEnd: _TrackWriter.note_end,
    MemoryRanOut: _TrackWriter.note_shortage,
    **dict.fromkeys((*_AS_THEY_ARE, *_RECOVERY_CALLS), _TrackWriter.add_as_it_is),
    **dict.fromkeys(_FAILURES, _TrackWriter.note_trouble),
}
