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
from npu_async.dropin.process.mover import Mover
from npu_async.dropin.process.remote_fabric import RemoteFabric
from npu_async.dropin.process.uplink import SharedPlan, Uplink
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
from npu_async.runtime.process import Process
from npu_async.runtime.site import Site

_BRIEF_SECONDS = 0.1  # a wait that is not worth describing


class Session:
    process: Process
    site: Site

    def __init__(self, address: post.Address, start: inputs.ProcessStart, rank_id: int) -> None:
        self.uplink = uplink = Uplink(address)
        welcome, origin = uplink.hello(start.rank or 0)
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
        self._mover = Mover(address, uplink.source, loop.submit)
        self._told_trouble: Event | None = None
        loop.submit(lambda: self._begin(welcome, rank_id))
        self.bridge.thread.start()
        self.bridge.do(lambda: None)
        uplink.post.listen(f"to/{uplink.source}", self._on_letter, self._crash)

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
                welcome, _ = self.uplink.hello(rank)
                start = copy.copy(self._start)
                start.rank, start.attempt, start.was = (
                    rank,
                    welcome.attempt,
                    (log.rank, log.attempt),
                )
                self.site.start_process(start, self.process)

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
        self.uplink.post.stop_listening()
        self._mover.close()
        self.loop.close()

    async def _stop(self) -> None:
        await self.site.engine.close()
        self.loop.stop()

    def _begin(self, welcome: wire.Welcome, rank_id: int) -> None:
        uplink, engine = self.uplink, Engine(origin=0)
        engine.on_crash = lambda: self._crash(engine.crash)
        journal = Journal(engine.now, uplink, (), engine.fail)
        journal.be_one_of_many(uplink.source)
        journal.set_wall_origin(self.loop.origin)
        topology = open_ended(welcome.settings)
        self._fabric = RemoteFabric(engine, topology, uplink.source, self._mover, uplink.send)
        self.site = Site(journal, self._fabric, SharedPlan(welcome.faults, uplink), welcome.seed)
        for rank, event in welcome.troubles.items():
            self._hear(wire.Trouble(rank, event))
        self._told_trouble = journal.troubles.get(self._start.rank or 0)
        start = copy.copy(self._start)
        start.attempt = welcome.attempt
        self.process = self.site.start_process(start)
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
            self.uplink.heard += 1
            for message in letter.messages:
                self._hear(message)

        self.loop.submit(read, letter.t_ns + 1)

    def _hear(self, message: wire.FromHub) -> None:
        journal = self.site.journal
        match message:
            case wire.Skip(skipped):
                self.loop.skipped = skipped
                self.uplink.hurry()
            case wire.Trouble(rank, None):
                journal.troubles.pop(rank, None)
            case wire.Trouble(rank, Event() as event):
                journal.witness(event)
                journal.troubles[rank] = event
            case wire.AskUsage(mailbox):
                self.uplink.post.send(mailbox, device_uses(self.process))
            case _ if isinstance(message, wire.FromFabric | wire.DumpSignal):
                self._fabric.hear(message)

    def _settled(self) -> None:
        finished = self.bridge.take_finished()
        if not self._has_left:
            self._report()
        self.allow_free_run()
        for request in finished:
            request.over.release()

    def _tell_of_trouble(self) -> None:
        rank = self.process.log.rank
        trouble = self.site.journal.troubles.get(rank)
        if trouble is not self._told_trouble:
            self._told_trouble = trouble
            self.uplink.send(wire.Trouble(rank, trouble and trouble._reference()))

    def _report(self) -> None:
        uplink, rank = self.uplink, self.process.log.rank
        self._tell_of_trouble()
        if uplink.is_due:
            blocked = None if self._mover.is_moving else self.bridge.blocked_for()
            waits = self.process.waits() if blocked and blocked > _BRIEF_SECONDS else []
            waits = [f"rank {rank}: {wait}" for wait in waits[:1]]
            uplink.send(wire.Status(uplink.heard, blocked, self.loop.next_deadline(), waits))
            uplink.report(self.loop.now_ns)

    def _say_goodbye(self) -> None:
        """In one report with its last events, or a signal in between would log a second death."""
        self._tell_of_trouble()
        self.uplink.send(wire.Goodbye())
        self.uplink.report(self.loop.now_ns)
        self.uplink.post.make_sure()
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
            say(f"the job at {self.uplink.post.address} has ended")
            os._exit(1)
        text = str(error)
        if not isinstance(error, InputError):
            text = f"the emulator failed:\n{''.join(traceback.format_exception(error))}"
        with contextlib.suppress(Exception):
            self.uplink.send(wire.Abort(text))
            self.uplink.report(self.loop.now_ns)
            self.uplink.post.make_sure()
            self.uplink.post.store.wait(["ended"])  # the hub ends the job, and says why
        os._exit(2)
