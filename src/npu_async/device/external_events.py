"""The flags in device memory by which a graph and the streams outside it wait for each other."""

from collections import deque

from npu_async.device.ops import Op
from npu_async.events.derived import Notice


class Unrecorded(Op):
    """Stands for the next record of an external event, which the host has yet to issue."""

    __slots__ = ()

    def title(self) -> str:
        return "an ExternalEvent that nothing has recorded"

    def note_overdue(self) -> None:
        source = getattr(self.request, "source", None)
        self.log.emit(Notice(f"the wait at {source} is for {self.title()}"), self.request)


class ExternalFlag:
    """A record sets it, and a wait takes it down again. Either may be issued first."""

    def __init__(self) -> None:
        self.is_waited = False  # torch_npu's note that the host has issued a wait since a record
        self.spare_record: Op | None = None
        self._waits: deque[Unrecorded] = deque()

    def add_wait(self, wait: Unrecorded) -> None:
        self._waits.append(wait)

    def take_wait(self) -> Unrecorded | None:
        """Return the oldest wait that needs a record. A fault or a stop may have ended others."""
        while self._waits:
            if not (wait := self._waits.popleft()).done:
                return wait
        return None
