"""Connects a process to the coordinator. Its events and messages are sent in batches."""

import contextlib
import os
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import NoReturn

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import Address, Connection
from npu_async.dropin.own_role import process_age
from npu_async.dropin.process.own_threads import own_thread
from npu_async.dropin.process.planes.memory import machine_identity
from npu_async.engine.paced_loop import PacedLoop, clock_identity
from npu_async.errors import InputError, say
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.faults.fault import Fault
from npu_async.faults.plan import Armed, FaultPlan, arming
from npu_async.settings.fold import Fold
from npu_async.settings.limits import MAX_RANKS

_REPORT_SECONDS = 0.09  # a little under the loop's longest sleep
# These are routine, but without them a rank that is killed next seems not to have come.
_NEEDED_AFTER_A_KILL = (inputs.NewGroup, inputs.Collective, inputs.ProgramEnd)


class CoordinatorClient:
    """Is the journal's sink in a real process. Once it listens, only the core's thread uses it."""

    def __init__(self) -> None:
        self.connection = Connection(Address.of_job())
        self.heard = 0  # how many letters it has read
        self.has_left = False
        self._events: list[Event] = []
        self._messages: list[wire.FromProcess] = []
        self._report_at = 0.0
        self._fold: Fold | None = None  # of a job with no faults, in which no rank is killed
        self._lone_groups: set[str | None] = set()  # whose other ranks are all played

    def hello(self, rank: int, origin: wire.Origin, store: str | None = None) -> wire.Welcome:
        """Join the job as this rank, and return what the coordinator says of the job."""
        hello = wire.Hello(
            rank,
            origin,
            clock_identity(),
            machine_identity(),
            age_seconds=process_age(),
            port=os.environ.get("MASTER_PORT"),
            store=store,
        )
        welcome: wire.Welcome = self.connection.ask(hello, wire.Welcome)
        self._fold = None if welcome.faults else welcome.settings.fold
        return welcome

    def listen(
        self,
        loop: PacedLoop,
        hear: Callable[[wire.FromCoordinator], None],
    ) -> None:
        """Pass each message of the coordinator to `hear`, on the loop and in the order of time.

        A letter is decoded on the core's thread, where that cannot start the garbage collector.
        """
        unread: deque[bytes] = deque()
        waiting: deque[wire.Letter] = deque()  # for this clock to reach their times
        decode = msgspec.msgpack.Decoder(wire.Letter).decode

        def on_letter(data: bytes) -> None:
            unread.append(data)
            loop.submit(open_next)

        def open_next() -> None:
            letter = decode(unread.popleft())
            if letter.t_ns < loop.now_ns and not waiting:
                read(letter)
            else:
                waiting.append(letter)
                loop.submit(lambda: read(waiting.popleft()), letter.t_ns + 1)

        def read(letter: wire.Letter) -> None:
            self.heard += 1
            for message in letter.messages:
                hear(message)

        def on_end() -> None:
            if not self.has_left:
                self.give_up(ConnectionError(), loop.now_ns)

        own_thread("connection", self.connection.reader(on_letter, on_end)).start()

    def info(self, event: Event, extra: object) -> None:
        """Keep a logged event for the next report. structlog calls it by this name."""
        self._events.append(event)
        if type(event) is inputs.NewGroup:
            self._note_group(event)
        elif type(event) is inputs.Collective and event.group in self._lone_groups:
            return
        if not event._routine or type(event) in _NEEDED_AFTER_A_KILL:
            self.hurry()

    def _note_group(self, call: inputs.NewGroup) -> None:
        """Note whether another real rank could wait for this one in a group."""
        if self._fold is not None and self._fold.has_one_real_in(call.ranks):
            self._lone_groups.add(call.group)
        else:
            self._lone_groups.discard(call.group)

    def send(self, message: wire.FromProcess) -> None:
        """Add a message to the next report, and make that due."""
        self._messages.append(message)
        self.hurry()

    def hurry(self) -> None:
        """Make the next report due now."""
        self._report_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._report_at

    def take_report(self, now: int) -> wire.Report:
        """Return the events and messages so far as a report, and start the next."""
        report = wire.Report(now, self._events, self._messages)
        self._events, self._messages = [], []
        self._report_at = time.monotonic() + _REPORT_SECONDS
        return report

    def leave(self, now: int, awaits_rest: bool) -> None:
        """Send the last report, and wait for the answer, which may wait for the job to rest."""
        self.has_left = True
        self.connection.ask(wire.Goodbye(self.take_report(now), awaits_rest))

    def give_up(self, error: BaseException | None, now: int) -> NoReturn:
        """Exit at once: the job is gone, a fault cannot be applied, or the emulator has a bug."""
        self.has_left = True
        if isinstance(error, ConnectionError):
            say(f"the job at {self.connection.address} has ended")
            os._exit(1)
        text = str(error)
        if not isinstance(error, InputError):
            text = f"the emulator failed:\n{''.join(traceback.format_exception(error))}"
        with contextlib.suppress(Exception):
            self.connection.send(self.take_report(now))
            self.connection.ask(wire.EndJob(text))  # the coordinator says why
        os._exit(2)


class SharedPlan(FaultPlan):
    """Lets a fault fire in the first process to claim it, and in no later attempt."""

    def __init__(self, specs: list[str], connection: Connection) -> None:
        super().__init__(MAX_RANKS)
        self._connection = connection
        for spec in specs:
            self.arm(arming(Fault.parse(spec)))

    def claim(self, rank: int, is_due: Callable[[Armed], bool]) -> list[Armed]:
        due = super().claim(rank, is_due)
        return [armed for armed in due if self._connection.ask(wire.Claim(armed.number), bool)]
