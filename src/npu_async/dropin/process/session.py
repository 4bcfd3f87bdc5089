"""The core inside one real process, from its first use of a device until it exits."""

import contextlib
import copy
import ctypes
import os
import resource
import signal
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
from torch.distributed import DistError

from npu_async.device.host import Pending
from npu_async.dropin.job import post, wire
from npu_async.dropin.process.bridge import Bridge, Request
from npu_async.dropin.process.coordinator_client import CoordinatorClient, SharedPlan
from npu_async.dropin.process.fabric_client import FabricClient
from npu_async.dropin.process.gloo_transport import GlooTransport
from npu_async.dropin.process.usage import device_uses
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import PacedLoop
from npu_async.errors import InputError, say
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.events.derived import RankDied
from npu_async.events.journal import Journal
from npu_async.events.source import calling_line
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job_context import JobContext
from npu_async.runtime.process import Process

_BRIEF_SECONDS = 0.1  # a wait that is not worth describing


class Session:
    """Owns the core's thread in a real process.

    The program's threads may use `call`, `be_rank`, `close` and `bridge`. All else, and
    `process` above all, belongs to the core's thread.
    """

    process: Process
    context: JobContext

    def __init__(self, address: post.Address, start: inputs.ProcessStart, rank_id: int) -> None:
        self.coordinator = coordinator = CoordinatorClient(address)
        welcome, origin = coordinator.hello(start.rank or 0)
        self.checks_races = welcome.settings.check_races
        self.loop = loop = PacedLoop(origin, keeps_collector_away=True)
        loop.skipped = welcome.skipped
        loop.set_exception_handler(lambda _, context: self._crash(context.get("exception")))
        self.bridge = Bridge(loop)
        # Between these two the program's ops run unseen, so the core must not move.
        self.stop_free_run: Callable[[], None] = lambda: None
        self.allow_free_run: Callable[[], None] = lambda: None
        self._start = start
        self._has_left = False
        self._unread: deque[bytes] = deque()
        self._open_next = self._open_letter  # bound once: see _on_letter
        self._transport = GlooTransport(address, coordinator.process_id, loop.submit)
        self._told_outage: Event | None = None
        loop.submit(lambda: self._begin(welcome, rank_id))
        self.bridge.thread.start()
        self.bridge.do(lambda: None)
        coordinator.post.listen(f"to/{coordinator.process_id}", self._on_letter, self._crash)

    def call(
        self, call: inputs.Call, payload: Any = None, before: Callable[[], None] | None = None
    ) -> Any:
        """Make a call from one of the program's threads, and block for as long as it does."""
        held: list[Pending] = []
        if call.has_source and call.source is None:
            call.source = calling_line()

        def begin(request: Request) -> None:
            if before is not None:
                before()
            host = self.process.host
            host.last_held = None
            request.value = self.process.call(call, payload)
            blocks = isinstance(request.value, Pending)
            pending: Pending | None = request.value if blocks else host.last_held
            if pending is None:
                return
            held.append(pending)

            def is_over() -> bool:
                if pending.done:
                    request.error, pending.error = pending.error, None
                    request.value = pending.value if blocks else request.value
                return pending.done

            request.is_over = is_over

        def abandon() -> None:
            for pending in held:
                self.process.call(inputs.Abandon(call.seq), pending)

        return self.bridge.ask(begin, abandon)

    def be_rank(self, rank: int) -> None:
        """For a process that had used a device before it could know its rank."""

        def rename() -> None:
            log = self.process.log
            if rank != log.rank:
                welcome, _ = self.coordinator.hello(rank)
                start = copy.copy(self._start)
                start.rank, start.attempt, start.was = (
                    rank,
                    welcome.attempt,
                    (log.rank, log.attempt),
                )
                self.context.start_process(start, self.process)

        self.bridge.do(rename)

    def close(self, error: str | None, source: str | None) -> None:
        """torch_npu's exit hook."""
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            with contextlib.suppress(RuntimeError):
                self.call(inputs.ProgramEnd(error, source=source))
            if error is None or not error.startswith("KeyboardInterrupt"):
                self.call(inputs.Synchronize(at_exit=True))
        self.bridge.do(lambda: setattr(self.process, "on_death", None))
        self.call(inputs.ProcessExit())
        self.bridge.do(self._say_goodbye)
        self.bridge.closed = True
        self.loop.submit(lambda: self.loop.create_task(self._stop()))
        self.bridge.thread.join()
        self.loop.resume_collector()
        self.coordinator.post.stop_listening()
        self._transport.close()
        self.loop.close()

    async def _stop(self) -> None:
        await self.context.engine.close()
        self.loop.stop()

    def _begin(self, welcome: wire.Welcome, rank_id: int) -> None:
        coordinator, engine = self.coordinator, Engine(origin=0)
        engine.on_crash = lambda: self._crash(engine.crash)
        journal = Journal(engine.now, coordinator, (), engine.fail)
        journal.number_as_process(coordinator.process_id)
        journal.set_wall_origin(self.loop.origin)
        topology = open_ended(welcome.settings)
        self._fabric = FabricClient(
            engine, topology, coordinator.process_id, self._transport, coordinator.send
        )
        self.context = JobContext(
            journal, self._fabric, SharedPlan(welcome.faults, coordinator), welcome.seed
        )
        for rank, event in welcome.outages.items():
            self._hear(wire.Outage(rank, event))
        self._told_outage = self.context.outages.get(self._start.rank or 0)
        start = copy.copy(self._start)
        start.attempt = welcome.attempt
        self.process = self.context.start_process(start)
        self.process.host.rank_id = rank_id
        self.process.on_death = self._die
        self.loop.on_waking = lambda: self._guarded(self.stop_free_run)
        self.loop.on_settled = lambda: self._guarded(self._settled)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._crash(error)

    def _on_letter(self, data: bytes) -> None:
        """Makes no object that could start the collector, as a finalizer may await a letter."""
        self._unread.append(data)
        self.loop.submit(self._open_next)

    def _open_letter(self) -> None:
        letter = msgspec.msgpack.decode(self._unread.popleft(), type=wire.Letter)

        def read() -> None:
            self.coordinator.heard += 1
            for message in letter.messages:
                self._hear(message)

        self.loop.submit(read, letter.t_ns + 1)

    def _hear(self, message: wire.FromCoordinator) -> None:
        journal = self.context.journal
        match message:
            case wire.Skip(skipped):
                self.loop.skipped = skipped
                self.coordinator.hurry()
            case wire.Outage(rank, None):
                self.context.outages.pop(rank, None)
            case wire.Outage(rank, Event() as event):
                journal.number_after(event)
                self.context.outages[rank] = event
            case wire.AskUsage(mailbox):
                self.coordinator.post.send(mailbox, device_uses(self.process))
            case _ if isinstance(message, wire.FromFabric | wire.DumpSignal):
                self._fabric.hear(message)

    def _settled(self) -> None:
        finished = self.bridge.take_finished()
        if not self._has_left:
            self._report()
        self.allow_free_run()
        for request in finished:
            request.over.release()

    def _tell_of_outage(self) -> None:
        rank = self.process.log.rank
        outage = self.context.outages.get(rank)
        if outage is not self._told_outage:
            self._told_outage = outage
            self.coordinator.send(wire.Outage(rank, outage and outage._reference()))

    def _report(self) -> None:
        coordinator, rank = self.coordinator, self.process.log.rank
        self._tell_of_outage()
        if coordinator.is_due:
            blocked = None if self._transport.is_moving else self.bridge.blocked_for()
            waits = self.process.waits() if blocked and blocked > _BRIEF_SECONDS else []
            waits = [f"rank {rank}: {wait}" for wait in waits[:1]]
            coordinator.send(
                wire.Status(coordinator.heard, blocked, self.loop.next_deadline(), waits)
            )
            coordinator.report(self.loop.now_ns)

    def _say_goodbye(self) -> None:
        """In one report with its last events, or a signal in between would log a second death."""
        self._tell_of_outage()
        self.coordinator.send(wire.Goodbye())
        self.coordinator.report(self.loop.now_ns)
        self.coordinator.post.flush()
        self._has_left = True

    def _die(self) -> NoReturn:
        """Uncatchably, as on hardware."""
        died = self.process.ended
        assert isinstance(died, RankDied)
        self._say_goodbye()
        number = signal.SIGKILL
        if died.reason == "watchdog":
            number = signal.SIGABRT
            why = "To keep bad data from spreading, we are taking the entire process down."
            os.write(2, f"{why}\n{died.text}\n".encode())
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.CDLL(None).signal(number, None)  # Python's own call is for the main thread
        signal.raise_signal(number)
        os._exit(128 + number)

    def _crash(self, error: BaseException | None) -> NoReturn:
        """The job is gone, a fault cannot be applied, or the emulator has a bug."""
        if isinstance(error, DistError):
            say(f"the job at {self.coordinator.post.address} has ended")
            os._exit(1)
        text = str(error)
        if not isinstance(error, InputError):
            text = f"the emulator failed:\n{''.join(traceback.format_exception(error))}"
        with contextlib.suppress(Exception):
            self.coordinator.send(wire.Abort(text))
            self.coordinator.report(self.loop.now_ns)
            self.coordinator.post.flush()
            self.coordinator.post.store.wait(["ended"])  # it ends the job, and says why
        os._exit(2)
