"""Follows the bytes that each process's tensors take, and keeps the step that peaked highest."""

from dataclasses import dataclass, field

from npu_async.events import derived, inputs
from npu_async.events.base import Event
from npu_async.events.memory import MemoryPeaks, MemoryRanOut

_MAX_POINTS = 512
_MAX_CHANGES = 1 << 17  # No run logs a longer batch.


@dataclass(slots=True)
class Curve:
    """Holds the most that was live in each stretch of a step's allocations and frees."""

    step: int  # how many optimizer steps had begun before it
    points: list[int]
    stretch: int = 1  # changes for each point
    changes: int = 0
    refused: int | None = None  # the most bytes that a refused request would have made live

    def add(self, live: int) -> None:
        """Note the bytes after a change, and halve the points when they become too many."""
        if self.changes % self.stretch:
            self.points[-1] = max(self.points[-1], live)
        else:
            if len(self.points) > _MAX_POINTS:
                first, *rest = self.points
                self.points = [first, *map(max, rest[::2], rest[1::2])]
                self.stretch *= 2
            self.points.append(live)
        self.changes += 1

    @property
    def height(self) -> int:
        return max(self.refused or 0, *self.points)


@dataclass(slots=True)
class DeviceCurves:
    """Follows one process on one device."""

    rank: int
    device: int
    current: Curve
    highest: Curve | None = None  # of the steps that are over
    limit: int | None = None
    live: int = 0
    sizes: dict[int, int] = field(default_factory=dict)  # by block
    asked: inputs.Allocate | None = None  # The next event may say that it was refused.

    def best(self) -> Curve:
        """Return the step with the highest peak, and of equal ones the longest."""
        self.settle()
        curves = filter(None, (self.current, self.highest))
        return max(curves, key=lambda curve: (curve.height, curve.changes))

    def begin_step(self) -> None:
        self.highest = self.best()
        self.current = Curve(self.current.step + 1, [self.live])

    def settle(self) -> None:
        """Count the last request, which was not refused."""
        if (asked := self.asked) is not None:
            self.asked = None
            self.allocate(asked.block, asked.nbytes)

    def allocate(self, block: int, nbytes: int) -> None:
        self.sizes[block] = nbytes = min(max(nbytes, 0), 1 << 62)
        self.live += nbytes
        self.current.add(self.live)

    def free(self, block: int) -> None:
        self.live -= self.sizes.pop(block, 0)
        self.current.add(self.live)

    def run_batch(self, batch: inputs.BlockBatch) -> None:
        next_block = batch.first_block
        for change in batch.changes * min(batch.repeats, _MAX_CHANGES // (len(batch.changes) or 1)):
            if change < 0:
                self.free(next_block + change)
            elif change < len(batch.requests):
                self.allocate(next_block, batch.requests[change].nbytes)
                next_block += 1


_FOLLOWED = frozenset(
    {
        inputs.Allocate,
        inputs.Free,
        inputs.BlockBatch,
        inputs.KernelStep,
        inputs.ProcessStart,
        derived.HostRaised,
        MemoryRanOut,
        MemoryPeaks,
    }
)


class MemoryCurves:
    """Is fed a log's events. Its memory grows with the live blocks, and not with the log."""

    def __init__(self) -> None:
        self._processes: dict[tuple[int | None, int | None], dict[int, DeviceCurves]] = {}

    def feed(self, event: Event) -> None:
        if type(event) not in _FOLLOWED or event.rank is None:
            return
        match event:
            case inputs.ProcessStart(was=was):
                if was in self._processes:
                    renamed = self._processes[event.rank, event.attempt] = self._processes.pop(was)
                    for curves in renamed.values():
                        curves.rank = event.rank
            case inputs.KernelStep():
                for curves in self._processes.get((event.rank, event.attempt), {}).values():
                    curves.begin_step()
            case MemoryPeaks():
                for peak in event.peaks:
                    self._curves(event, peak.memory.device).limit = peak.limit
            case _:
                self._on_device(self._curves(event, event.device or 0), event)

    def highest_of_each_rank(self) -> list[DeviceCurves]:
        """Return the process and device with the highest peak of each rank that has used memory."""
        found = (curves for devices in self._processes.values() for curves in devices.values())
        by_height = sorted(found, key=lambda curves: curves.best().height)
        return list({curves.rank: curves for curves in by_height if curves.best().height}.values())

    def _curves(self, event: Event, device: int) -> DeviceCurves:
        devices = self._processes.setdefault((event.rank, event.attempt), {})
        if device not in devices:
            devices[device] = DeviceCurves(event.rank or 0, device, Curve(0, [0]))
        return devices[device]

    @staticmethod
    def _on_device(curves: DeviceCurves, event: Event) -> None:
        if isinstance(event, derived.HostRaised) and curves.asked and event.call == "allocate":
            curves.asked = None
        curves.settle()
        match event:
            case inputs.Allocate():
                curves.asked = event
            case inputs.Free():
                curves.free(event.block)
            case inputs.BlockBatch():
                curves.run_batch(event)
            case MemoryRanOut():
                wanted = curves.live + min(event.requested, 1 << 62)
                curves.current.refused = max(curves.current.refused or 0, wanted)
                curves.limit = event.memory.limit
