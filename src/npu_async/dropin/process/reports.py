"""Decides when a process reports to the coordinator, and what goes with its events."""

from npu_async.dropin.job import wire
from npu_async.dropin.process.coordinator_client import CoordinatorClient
from npu_async.dropin.process.core_thread import CoreThread
from npu_async.dropin.process.memory import Memory
from npu_async.dropin.process.status import StatusWatch
from npu_async.events.base import Event
from npu_async.events.derived import RankDied


class Reporter:
    """Sends a process's outage, memory, status and events. Only the core's thread may call it."""

    def __init__(
        self,
        coordinator: CoordinatorClient,
        core: CoreThread,
        status: StatusWatch,
        memory: Memory,
        known_outage: Event | None,
    ) -> None:
        """Start from `known_outage`, which an earlier process of this rank has left open."""
        self._coordinator, self._core = coordinator, core
        self._status, self._memory = status, memory
        self._process = core.process
        self._told_outage = known_outage

    def report_if_due(self, is_before_a_return: bool) -> None:
        """Send a report if its time has come, or if the job depends on a change."""
        coordinator = self._coordinator
        if coordinator.has_left:
            return
        self._tell_of_outage()
        if is_before_a_return or coordinator.is_due:
            self._memory.tell_of_change()
        if coordinator.is_due or self._status.is_urgent(coordinator.heard):
            coordinator.send(self._status.status(coordinator.heard))
            coordinator.connection.send(coordinator.take_report(self._core.loop.now_ns))

    def say_goodbye(self) -> None:
        """Send the last report, and wait until the coordinator lets the process leave."""
        self._tell_of_outage()
        # A program that is running would get on with its work while it should be dead.
        awaits_rest = isinstance(self._process.ended, RankDied) and self._core.is_waited_in
        self._coordinator.leave(self._core.loop.now_ns, awaits_rest)

    def _tell_of_outage(self) -> None:
        """Tell the job if this rank's outage has begun, ended or has a new latest event."""
        log = self._process.log
        outage = log.outages.get(log.rank)
        if outage is not self._told_outage:
            self._told_outage = outage
            reference = None if outage is None else outage._reference()
            self._coordinator.send(wire.Outage(log.rank, reference, log.world))
