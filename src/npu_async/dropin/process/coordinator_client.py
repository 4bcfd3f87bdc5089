"""A process's connection to the coordinator. Its events and messages are sent in batches."""

import os
import time
from collections.abc import Callable

from npu_async.dropin.environment import NODE
from npu_async.dropin.job import post, wire
from npu_async.events.base import Event
from npu_async.faults.fault import Fault
from npu_async.faults.plan import Armed, FaultPlan, arming
from npu_async.settings.limits import MAX_RANKS

_REPORT_SECONDS = 0.09  # a little under the loop's longest sleep


class CoordinatorClient:
    """The journal's sink in a real process. After `hello`, only the core's thread uses it."""

    def __init__(self, address: post.Address) -> None:
        self.post = post.Post(address)
        self.process_id = self.post.store.add("process_ids", 1)
        self.heard = 0
        self._events: list[Event] = []
        self._messages: list[wire.ToCoordinator] = []
        self._report_at = 0.0

    def hello(self, rank: int) -> tuple[wire.Welcome, int]:
        """The coordinator's answer, and the origin of the job's clock on this machine's."""
        machine = post.this_machine()
        hello = wire.Hello(rank, os.environ.get(NODE, ""), machine, os.getpid())
        self.post.send(post.COORDINATOR, wire.Report(self.process_id, 0, [], [hello]))
        letter = self.post.take(f"welcome/{self.process_id}", wire.Letter)
        [welcome] = letter.messages
        assert isinstance(welcome, wire.Welcome)
        if welcome.machine == machine:
            return welcome, welcome.origin
        return welcome, time.monotonic_ns() - (letter.t_ns - welcome.skipped)

    def info(self, event: Event, extra: object) -> None:
        self._events.append(event)
        if not event._routine:
            self.hurry()

    def send(self, message: wire.ToCoordinator) -> None:
        self._messages.append(message)
        self.hurry()

    def hurry(self) -> None:
        self._report_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._report_at

    def report(self, now: int) -> None:
        events, messages = self._events, self._messages
        self._events, self._messages = [], []
        self.post.send(post.COORDINATOR, wire.Report(self.process_id, now, events, messages))
        self._report_at = time.monotonic() + _REPORT_SECONDS


class SharedPlan(FaultPlan):
    """A fault fires in the first process to claim it in the store, and in no later attempt."""

    def __init__(self, specs: list[str], coordinator: CoordinatorClient) -> None:
        super().__init__(MAX_RANKS)
        self._store = coordinator.post.store
        for spec in specs:
            self.arm(arming(Fault.parse(spec)))

    def claim(self, rank: int, is_due: Callable[[Armed], bool]) -> list[Armed]:
        due = super().claim(rank, is_due)
        return [armed for armed in due if self._store.add(f"fault/{armed.number}", 1) == 1]
