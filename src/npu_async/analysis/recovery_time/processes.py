"""Follows one process through a log: whether it is in service, and the calls that it has made."""

from npu_async.analysis.explain.meetings import Meetings
from npu_async.analysis.explain.result import Timer
from npu_async.analysis.explain.timers import timer_of
from npu_async.analysis.explain.tracking import ProcessTracker
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.timing.recording import Recorder
from npu_async.timing.track import SETTING_UP, Track

_LASTING = frozenset({*SETTING_UP, inputs.DestroyGroup})


class Counts:
    """Counts what the triggers of a process's faults count."""

    def __init__(self, launches: int = 0, collectives: int = 0, steps: int = 0) -> None:
        self.launches, self.collectives, self.steps = launches, collectives, steps

    def see(self, event: Event) -> None:
        match event:
            case inputs.Launches():
                self.launches += event.count
            case inputs.LaunchCall():
                self.launches += 1
            case inputs.Collective():
                self.collectives += 1
            case inputs.KernelStep():
                self.steps += 1

    def copy(self) -> "Counts":
        return Counts(self.launches, self.collectives, self.steps)


class Stretch:
    """Holds a process's calls from its start, or a restart of its device, until its next error."""

    def __init__(self, process: "FollowedProcess", setting_up: list[Event], counts: Counts) -> None:
        self.process = process
        self.counts_before = counts
        self.has_connected = False  # before its first collective had completed
        self._recorder = Recorder()
        for event in setting_up:
            self._recorder.feed(event)
        self.feed = self._recorder.feed

    @property
    def track(self) -> Track:
        [track] = self._recorder.recording.tracks.values()
        return track


class FollowedProcess:
    """Is fed one process's events, and cuts its calls into stretches that can be played alone."""

    def __init__(self, run: RunStart, start: inputs.ProcessStart) -> None:
        self.rank = start.rank or 0
        self.has_ended = False
        self.is_down = False  # from an error or a stop until a restart
        self.is_recording = True
        self._tracker = ProcessTracker(self.rank, run.settings, Meetings())
        self._tracker.see(start)
        self._setting_up: list[Event] = [run, start]
        self._counts = Counts()
        self.stretch = Stretch(self, self._setting_up, Counts())

    def rename(self, start: inputs.ProcessStart) -> None:
        """Take the rank that the process has turned out to be."""
        self.rank = start.rank or 0
        self._setting_up.append(start)
        self.stretch.feed(start)

    def feed(self, event: Event) -> None:
        self._counts.see(event)
        if type(event) in _LASTING:
            self._setting_up.append(event)
            self._tracker.see(event)
        elif isinstance(event, derived.CommCreated):
            # A communicator draws a stream, on which the numbers of all later ones depend.
            draw = inputs.NewStream("normal", rank=event.rank, attempt=event.attempt)
            draw.device = event.device
            self._setting_up.append(draw)
        if self.is_recording and not self.is_down and not isinstance(event, inputs.RecoveryCall):
            self.stretch.feed(event)

    def restart(self) -> None:
        """Begin a new stretch, in which the process has only its groups, streams and settings."""
        self.is_down = False
        self.stretch = Stretch(self, self._setting_up, self._counts.copy())

    def timer_behind(self, timeout: Event) -> Timer:
        return timer_of(self._tracker.snapshot(), timeout)
