"""One process's events, and the outages by which waits are blamed on a rank."""

from collections.abc import Callable
from dataclasses import dataclass

from npu_async.events.base import Event
from npu_async.events.derived import RankRecovered, WorkBlocked
from npu_async.events.journal import E, Journal
from npu_async.events.roles import Who, who_logged

# By rank, oldest first: the event that explains why it may keep its peers waiting.
Outages = dict[int, Event]


@dataclass(slots=True, eq=False, repr=False)
class RankLog:
    """Logs events as one process's, and links each step of a fault or recovery to the last."""

    journal: Journal
    outages: Outages  # its whole world's
    rank: int
    attempt: int
    device: int  # the one that it has used last
    _on_outage: Callable[[int], None]
    chain: Event | None = None  # the newest event of a fault or recovery in progress
    recovering: bool = False
    world: int = 0
    role: str | None = None  # Only a real process has one.

    @property
    def who(self) -> Who:
        return self.world, self.rank, self.attempt

    def emit(self, event: E, cause: Event | None = None) -> E:
        """Log an event as this process's, by default on its cause's device or else the latest."""
        event.rank = self.rank
        event.attempt = self.attempt
        event.world = self.world
        if event.device is None:
            if cause is not None and who_logged(cause) == self.who:
                event.device = cause.device
            if event.device is None:
                event.device = self.device
        return self.journal.emit(event, cause)

    def begin_outage(self, event: E, cause: Event | None = None) -> E:
        """Log something that may keep peers waiting, so that their waits are blamed on it."""
        self.chain = self.outages[self.rank] = self.emit(event, cause)
        self._on_outage(self.rank)
        return event

    def recovery_step(self, event: E, cause: Event | None = None) -> E:
        """Log a step of a recovery, by default as caused by the step before it."""
        # A rank with no symptom of its own is taken to be recovering from the job's oldest.
        cause = cause or self.chain or next(iter(self.outages.values()), None)
        self.chain = self.emit(event, cause)
        return event

    def back_in_service(self) -> None:
        """Stop blaming waits on this rank. Its next good collective is logged as its recovery."""
        self.outages.pop(self.rank, None)
        self.recovering = True

    def collective_completed(self, op: int, started: Event) -> None:
        """End the outage, unless it has had an event since the start other than this wait."""
        chain = self.chain
        if chain is None:
            return
        if started.seq < chain.seq and not (isinstance(chain, WorkBlocked) and chain.op == op):
            return
        if self.recovering:
            self.emit(RankRecovered(op), self.chain)
        self.outages.pop(self.rank, None)
        self.chain = None
        self.recovering = False
