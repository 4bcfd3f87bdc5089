"""The first pass over a log: what has to be known before anything is drawn."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from npu_async.analysis.report.blame import Blame
from npu_async.analysis.report.error_lines import ErrorLines
from npu_async.analysis.report.seats import Seats
from npu_async.analysis.report.tracks import Tracks
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.reader import LogReader
from npu_async.events.roles import AsOneWorld
from npu_async.settings.limits import MAX_PROCESS_IDS

MAX_ARROWS = 300_000
_MAX_LANDMARKS = 100
_OPS = derived.KernelEnded | derived.WorkEnded | inputs.Launches
_SYMPTOMS = derived.DeviceFailed | derived.RankDied | derived.CommMismatch | derived.WatchdogTimeout


def _has_arrow(event: Event) -> bool:
    """Return whether an arrow leads to an event from its logged cause.

    Healthy events have none, since an arrow from every call to its op would hide the others.
    """
    if event._routine or event.cause is None:
        return False
    return event.cause < event.seq and (event.latency_ns or 0) >= 0


class Survey:
    """Reads a log on creation. Its ranks, and those of the events that it gives, are seats.

    It shows each event to `observe` too, and as one of a single world to `predict`.
    """

    def __init__(
        self,
        path: Path,
        predict: Callable[[Event], None],
        observe: Callable[[Event], None] | None = None,
    ) -> None:
        self.path = path
        self.seats = Seats(path)
        self.start: RunStart
        self.events = 0
        self.end_ns = 0
        self.is_whole = False
        self.ops: Counter[int] = Counter()  # by rank; every rank has an entry
        self.faulted: dict[int, None] = {}  # these two are sets of ranks, earliest first
        self.troubled: dict[int, None] = {}
        self.landmarks: list[int] = []  # the positions of faults and of each first of a kind
        self.effects: Counter[int] = Counter()  # how many arrows leave each `seq`
        self.arrows = 0  # including those past the limit
        self.blamed: dict[int, int] = {}  # by `seq`: where its arrow starts, if not at its cause
        self.error_lines = ErrorLines()
        self._kinds: set[type[Event]] = set()
        self._blames: defaultdict[int, Blame] = defaultdict(self._new_blame)  # by world
        for event in self.seats.settled(self._read(predict)):
            self._note_blame(event)
            self._note(seated := self.seats.seated(event))
            if observe is not None:
                observe(seated)

    def again(self) -> Iterator[Event]:
        """Read the same events once more, even if the run has written others since."""
        events = itertools.islice(LogReader(self.path), self.events)
        return map(self.seats.seated, self.seats.settled(events))

    def arrow_from(self, event: Event) -> int | None:
        """Return the `seq` at which the arrow to this event starts, if it has one."""
        return self.blamed.get(event.seq, event.cause if _has_arrow(event) else None)

    def tracks(self) -> Tracks:
        """Return what turns the events of the second pass into items."""
        return Tracks(self.effects, self.blamed, self.error_lines.by_seq)

    def _read(self, predict: Callable[[Event], None]) -> Iterator[Event]:
        """Yield the log's events, and refuse one that could not be drawn."""
        reader, as_one_world = LogReader(self.path), AsOneWorld()
        for event in reader:
            if event.t_ns >= 2**63 or not 0 <= (event.rank or 0) < MAX_PROCESS_IDS:
                raise reader.error("`t_ns` or `rank` is out of range")
            predict(as_one_world.view(event))
            yield event

    def _new_blame(self) -> Blame:
        blame = Blame()
        if self.events:  # A later world needs the job's settings too.
            blame.see(self.start)
        return blame

    def _note_blame(self, event: Event) -> None:
        """Note which act of its own world an event has waited for, if that is not its cause."""
        if (act := self._blames[event.world].see(event)) and len(self.blamed) < MAX_ARROWS:
            self.blamed[event.seq] = act.seq

    def _note(self, event: Event) -> None:
        """Count an event, and look for its arrow and its source line."""
        self.end_ns = max(self.end_ns, event.t_ns)
        if event.rank is not None:
            self.ops[event.rank] += 1 if isinstance(event, _OPS) else 0
        self.error_lines.see(event)
        if not event._routine:
            self._note_rare(event)
        self.events += 1

    def _note_rare(self, event: Event) -> None:
        """Note the ranks, the landmark and the arrow of an event that is not routine."""
        is_fault = isinstance(event, derived.FaultInjected)
        if isinstance(event, RunStart):
            self.start = event
        elif isinstance(event, derived.RunEnd):
            self.is_whole = True
        elif event.rank is not None and (is_fault or isinstance(event, _SYMPTOMS)):
            ranks = self.faulted if is_fault else self.troubled
            ranks[event.rank] = None
        if (is_fault and len(self.landmarks) < _MAX_LANDMARKS) or type(event) not in self._kinds:
            self._kinds.add(type(event))
            self.landmarks.append(self.events)
        if (origin := self.arrow_from(event)) is not None:
            self.arrows += 1
            if self.arrows <= MAX_ARROWS:
                self.effects[origin] += 1
