"""A real process's part in the job, from its first use of a device until it exits."""

import contextlib
import copy
import ctypes
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import NoReturn

from npu_async.checks.damage.flow import DamageFlow
from npu_async.device.downloads import Downloads
from npu_async.dropin import environment
from npu_async.dropin.clock.library import real_time
from npu_async.dropin.clock.shared import SharedClock
from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.accesses import Accesses
from npu_async.dropin.process.activity import ActivityWatch
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.coordinator_client import CoordinatorClient, SharedPlan
from npu_async.dropin.process.fabric_client import FabricClient
from npu_async.dropin.process.groups import Groups
from npu_async.dropin.process.ipc import Ipc
from npu_async.dropin.process.landings import Landings
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.memory import Memory
from npu_async.dropin.process.planes.link import JobLink
from npu_async.dropin.process.planes.routing import RoutingPlane
from npu_async.dropin.process.rest import Rest
from npu_async.dropin.process.status import StatusWatch
from npu_async.dropin.process.streams import Streams
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import GuestLoop
from npu_async.errors import InputError, say
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.events.derived import RankDied
from npu_async.events.journal import Journal
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job import Job
from npu_async.runtime.training import Located


class Session:
    """Starts and ends the core's thread, and holds the objects that serve the native hooks.

    The program's threads may use what is public. The rest runs on the core's thread.
    """

    def __init__(
        self,
        start: inputs.ProcessStart,
        physical_ids: tuple[int, ...],
        find_tensors: Callable[[], Iterable[Located]],
    ) -> None:
        self._start = start
        self._has_left = False
        self._end: inputs.ProgramEnd | None = None
        self._coordinator = coordinator = CoordinatorClient()
        welcome = coordinator.hello(start.rank or 0)
        self._clock = clock = SharedClock.of_this_node()
        with real_time():
            origin = welcome.origin or time.monotonic_ns() - (welcome.t_ns - welcome.skipped)
            self._loop = loop = GuestLoop(origin, lambda: clock.skipped if clock else 0)
        loop.skipped = welcome.skipped
        loop.set_exception_handler(lambda _, context: self._crash(context.get("exception")))
        self._link = JobLink(
            coordinator.connection, welcome.process_id, coordinator.send, loop.submit
        )
        self._plane = RoutingPlane(self._link)
        self.bridge = Bridge(loop, coordinator.send)
        self.call = self.bridge.call
        self.send = coordinator.send  # on the core's thread
        loop.submit(lambda: self._begin(welcome, physical_ids))
        coordinator.listen(loop, self._hear, self._on_job_end)
        self.bridge.thread.start()
        self.bridge.do(lambda: setattr(self.process, "find_tensors", find_tensors))
        native.connect(self)

    def be_rank(self, rank: int) -> None:
        """For a process that had used a device before it could know its rank."""

        def rename() -> None:
            log = self.process.log
            if rank != log.rank:
                start = copy.copy(self._start)
                start.rank, start.was = rank, (log.rank, log.attempt)
                start.attempt = self._coordinator.hello(rank).attempt
                self._job.start_process(start, self.process)

        self.bridge.do(rename)

    def end_program(self, error: str | None, source: str | None) -> None:
        """Log how the program's main thread has ended, unless that has been logged."""
        if self._end is None:
            self._end = inputs.ProgramEnd(error, source=source)
            with contextlib.suppress(RuntimeError, KeyboardInterrupt):
                self.call(self._end)

    def close(self, on_success: Callable[[], None]) -> None:
        """torch_npu's exit hook."""
        self.end_program(None, None)
        error = self._end.error if self._end else None
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            if error is None or not error.startswith("KeyboardInterrupt"):
                self._synchronize_at_exit()
            if error is None:
                on_success()
        self.bridge.do(lambda: setattr(self.process, "on_death", None))
        self.call(inputs.ProcessExit())
        self.bridge.do(self._say_goodbye)
        self.bridge.closed = True
        self._loop.submit(lambda: self._loop.create_task(self._stop()))
        self.bridge.thread.join()
        self._loop.resume_collector()
        self._coordinator.connection.close()
        self._plane.close()
        self._loop.close()

    def _synchronize_at_exit(self) -> None:
        if unseen := self.call(inputs.Synchronize(at_exit=True)):
            error = self.process.device.error
            print(f"NPU warning: {unseen}\n{error.cann_text if error else ''}", file=sys.stderr)

    def disown(self) -> None:
        """In a forked child."""
        self._loop.resume_collector()
        self._coordinator.connection.disown()

    async def _stop(self) -> None:
        await self._job.engine.close()
        self._loop.stop()

    def _begin(self, welcome: wire.Welcome, physical_ids: tuple[int, ...]) -> None:
        coordinator, engine, bridge = self._coordinator, Engine(origin=0), self.bridge
        engine.on_crash = lambda: self._crash(engine.crash)
        journal = Journal(engine.now, coordinator, (), engine.fail)
        journal.number_as_process(welcome.process_id)
        journal.set_wall_origin(self._loop.origin)
        topology = open_ended(welcome.settings)
        damage = DamageFlow()
        self._fabric = FabricClient(engine, topology, self._link, self._plane, damage)
        plan = SharedPlan(welcome.faults, coordinator.connection)
        self._job = Job(welcome.settings, welcome.seed, journal, self._fabric, plan, damage)
        for rank, event in welcome.outages.items():
            self._hear(wire.Outage(rank, event))
        self._told_outage: Event | None = self._job.outages.get(self._start.rank or 0)
        start = copy.copy(self._start)
        start.attempt = welcome.attempt
        self.process = bridge.process = self._job.start_process(start)
        self.process.host.rank_id = environment.rank_id()
        self.process.on_death = self._die
        self.downloads = Downloads()
        self.has_faults = bool(welcome.faults)
        self._rest = Rest(bridge)
        self._landings = Landings(bridge, self._rest, welcome.fired) if self.has_faults else None
        bridge.pacer = self._landings
        activity = ActivityWatch(bridge, self._plane, self._rest, self._clock)
        self._status = StatusWatch(bridge, activity, self._rest)
        self.launches = Launches(bridge, self._landings)
        self.accesses = Accesses(bridge)
        self.streams = Streams(bridge, self.downloads)
        self.memory = Memory(bridge, self.downloads, coordinator)
        self.groups = Groups(bridge, self.streams.marks, self.downloads, self.be_rank)
        self.ipc = Ipc(bridge, start.node, physical_ids)
        # While the core sleeps, ops pass the gate. It counts them on waking, before all else.
        self._loop.on_settled = lambda: self._guarded(self._settled)
        self._loop.on_waking = lambda: self._guarded(self._catch_up)

    def _guarded(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._crash(error)

    def _catch_up(self) -> None:
        harvest = native.harvest()
        if (harvest.notes or harvest.passed) and self.process.ended is None:
            self.memory.apply(harvest.notes)
            self.launches.count(harvest.passed)
        for handle in harvest.dropped_handles:
            self.streams.forget(handle)

    def _hear(self, message: wire.FromCoordinator) -> None:
        match message:
            case wire.Skipping():
                self._status.log_threads()
                self._coordinator.hurry()
            case wire.Skip(skipped):
                self._loop.skipped = skipped
                self._coordinator.hurry()
            case wire.AtRest():
                self._rest.hear(message)
            case wire.Outage(rank, event):
                if event is None:
                    self._job.outages.pop(rank, None)
                else:
                    self._job.journal.number_after(event)
                    self._job.outages[rank] = event
            case wire.OthersHold():
                self.memory.hear(message)
            case wire.AskUsage():
                self._coordinator.send(self.memory.usage())
            case _:
                self._fabric.hear(message)

    def _settled(self) -> None:
        finished = self.bridge.take_finished()
        if self._landings is not None:
            self._landings.on_settled()
        if not self._has_left:
            self._report(is_before_a_return=bool(finished))
        if finished or not self.bridge.is_waited_in:  # or else another thread's op will ask
            self.launches.open_gate()
        for request in finished:
            request.over.release()

    def _tell_of_outage(self) -> None:
        rank = self.process.log.rank
        outage = self._job.outages.get(rank)
        if outage is not self._told_outage:
            self._told_outage = outage
            self._coordinator.send(wire.Outage(rank, outage and outage._reference()))

    def _report(self, is_before_a_return: bool) -> None:
        coordinator = self._coordinator
        self._tell_of_outage()
        if is_before_a_return or coordinator.is_due:
            self.memory.tell_of_change()
        if coordinator.is_due or self._status.is_urgent(coordinator.heard):
            coordinator.send(self._status.status(coordinator.heard))
            coordinator.connection.send(coordinator.take_report(self._loop.now_ns))

    def _say_goodbye(self) -> None:
        self._tell_of_outage()
        self._has_left = True
        report = self._coordinator.take_report(self._loop.now_ns)
        # A program that is running would get on with its work while it should be dead.
        awaits_rest = isinstance(self.process.ended, RankDied) and self.bridge.is_waited_in
        self._coordinator.connection.ask(wire.Goodbye(report, awaits_rest))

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

    def _on_job_end(self) -> None:
        if not self._has_left:
            self._crash(ConnectionError())

    def _crash(self, error: BaseException | None) -> NoReturn:
        """The job is gone, a fault cannot be applied, or the emulator has a bug."""
        connection, self._has_left = self._coordinator.connection, True
        if isinstance(error, ConnectionError):
            say(f"the job at {connection.address} has ended")
            os._exit(1)
        text = str(error)
        if not isinstance(error, InputError):
            text = f"the emulator failed:\n{''.join(traceback.format_exception(error))}"
        with contextlib.suppress(Exception):
            connection.send(self._coordinator.take_report(self._loop.now_ns))
            connection.ask(wire.EndJob(text))  # the coordinator says why
        os._exit(2)
