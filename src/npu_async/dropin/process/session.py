"""A real process's part in the job, from its first use of a device until it exits."""

import contextlib
import copy
import ctypes
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import NoReturn, Protocol

from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.state.registry import Registry
from npu_async.device.downloads import Downloads
from npu_async.dropin import environment
from npu_async.dropin.clock.library import real_time
from npu_async.dropin.clock.shared import SharedClock
from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.own_role import own_origin
from npu_async.dropin.process.accesses import Accesses
from npu_async.dropin.process.activity import ActivityWatch
from npu_async.dropin.process.bridge import Bridge, Pacer
from npu_async.dropin.process.coordinator_client import CoordinatorClient, SharedPlan
from npu_async.dropin.process.core_thread import CoreThread
from npu_async.dropin.process.direct.futex import Futex
from npu_async.dropin.process.direct.meetings import DirectMeetings
from npu_async.dropin.process.fabric_client import FabricClient
from npu_async.dropin.process.graphs import Graphs
from npu_async.dropin.process.groups import Groups
from npu_async.dropin.process.holders import Holders
from npu_async.dropin.process.ipc import Ipc
from npu_async.dropin.process.landings import Landings
from npu_async.dropin.process.launches import Launches
from npu_async.dropin.process.memory import Memory
from npu_async.dropin.process.native_order import NativeOrder
from npu_async.dropin.process.op_times import OpTimer
from npu_async.dropin.process.overruns import Overruns
from npu_async.dropin.process.own_waits import OwnWaits
from npu_async.dropin.process.planes.link import JobLink
from npu_async.dropin.process.planes.routing import RoutingPlane
from npu_async.dropin.process.planes.shapes import ShapesPlane
from npu_async.dropin.process.planning import PlanningHolders
from npu_async.dropin.process.reports import Reporter
from npu_async.dropin.process.rest import Rest
from npu_async.dropin.process.saturating import Saturating
from npu_async.dropin.process.status import StatusWatch
from npu_async.dropin.process.streams import Streams
from npu_async.dropin.shapes.contents import ContentsByShapes
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import GuestLoop
from npu_async.events import inputs
from npu_async.events.derived import RankDied
from npu_async.events.journal import Journal
from npu_async.events.tracebacks import program_end
from npu_async.faults.fault import Fault, any_is_a_failure
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job import Job
from npu_async.runtime.program_hooks import ProgramHooks
from npu_async.runtime.training import Located
from npu_async.settings.environment import read_settings


class Training(Protocol):
    """What a session needs of the watch on a script's models."""

    @property
    def registry(self) -> Registry: ...
    def tensors(self) -> Iterable[Located]: ...
    def after_restart(self) -> None: ...
    def before_replay(self, graph: int) -> None: ...
    def at_end(self) -> None: ...


class Session:
    """Builds a process's core, runs it on a thread of its own, and ends it.

    It implements `CoreHooks`. The program's threads may use what is public. Nothing runs on the
    core's thread until the session is whole.
    """

    def __init__(
        self,
        start: inputs.ProcessStart,
        physical_ids: tuple[int, ...],
        training: Training,
        store: str | None,
    ) -> None:
        self._start, self._training = start, training
        self._end: inputs.ProgramEnd | None = None
        self._was_interrupted = False
        self._is_exiting = False
        self._coordinator = coordinator = CoordinatorClient()
        self._origin = own_origin()
        welcome = coordinator.hello(start.rank or 0, self._origin, store)
        self._clock = SharedClock.of_this_node()
        self.has_faults = any_is_a_failure(map(Fault.parse, welcome.faults))
        self.send = coordinator.send  # for the core's thread only

        with real_time():  # which is what the core's thread keeps
            futex = Futex()
            self._loop = loop = self._new_loop(welcome, futex)
            engine = Engine(self._crash, origin=0, loop=loop)
            # Faults act through the communicator's task, and by shapes few ranks are real.
            may_meet = not welcome.faults and not welcome.settings.shapes_only
            self._direct = direct = DirectMeetings(engine, futex, may_meet)
            link = JobLink(
                coordinator.connection, welcome.process_id, coordinator.send, loop.submit, direct
            )
            self._plane = ShapesPlane() if welcome.settings.shapes_only else RoutingPlane(link)
            order = NativeOrder(read_settings(start.env))
            self._job, self._fabric = self._new_job(engine, welcome, link, order)
            self.process = self._job.start_process(_as_attempt(start, welcome))
            self.process.host.rank_id = environment.rank_id()

            self._core = core = CoreThread(loop, self.process)
            self._rest = rest = Rest(core)
            self._landings = (
                Landings(core, rest, welcome.fired, coordinator.send) if self.has_faults else None
            )
            activity = ActivityWatch(core, self._plane, rest, self._clock)
            self._status = StatusWatch(core, activity, rest)

        pacer: Pacer | None = self._landings
        if pacer is not None and welcome.settings.shapes_only:
            pacer = OwnWaits(core, pacer)
        self.bridge = bridge = Bridge(core, pacer, self._explain_refusal)
        self.call = bridge.call
        self.downloads = downloads = Downloads()
        self.launches = Launches(bridge, self._landings)
        self.overruns = Overruns(bridge, self.launches)
        self.saturating = Saturating(bridge, self.launches)
        self.op_times = OpTimer(bridge)
        self.accesses = Accesses(bridge, order)
        self.streams = Streams(bridge, downloads)
        kind = PlanningHolders if welcome.settings.is_a_plan else Holders
        self.holders = kind(bridge, training.registry)
        self.memory = Memory(bridge, downloads, coordinator, self.holders.renew_threshold)
        self.groups = Groups(
            bridge, self.streams.awaited, downloads, self.be_rank, self.holders.note_call
        )
        self.graphs = Graphs(
            bridge, self.launches, self.streams, self.groups, self.accesses, training.before_replay
        )
        self.ipc = Ipc(bridge, start.node, physical_ids)
        known_outage = welcome.outages.get(start.rank or 0)
        self._reporter = Reporter(coordinator, core, self._status, self.memory, known_outage)

        coordinator.listen(loop, self._hear)
        core.start()
        native.connect(self)

    def be_rank(self, rank: int, store: str | None = None) -> None:
        """Take this rank, in the world of those that share the `store`.

        A process may have used a device before it could know either. One that is given no store
        has only now begun to run, and so learns its name too.
        """
        if store is None:
            self._origin = own_origin()

        def rename() -> None:
            log = self.process.log
            welcome = self._coordinator.hello(rank, self._origin, store)
            if (welcome.world, welcome.role, rank) != (log.world, log.role, log.rank):
                _note_outages(self._job, welcome)
                start = _as_attempt(self._start, welcome)
                start.rank, start.was, start.was_in_world = rank, (log.rank, log.attempt), log.world
                self._job.start_process(start, self.process)

        self.bridge.do(rename)

    def end_program(self, error: BaseException | None) -> None:
        """Log how the program's main thread has ended, unless that has been logged."""
        if self._end is None:
            self._was_interrupted = isinstance(error, KeyboardInterrupt)
            self._end = program_end(error)
            with contextlib.suppress(RuntimeError, KeyboardInterrupt):
                self.call(self._end)

    def close(self) -> None:
        """Do what torch_npu's exit hook does, then leave the job and end the core's thread."""
        self.end_program(None)
        error = self._end.error if self._end else None
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            if not self._was_interrupted:
                self._synchronize_at_exit()
            if error is None:
                self._training.at_end()
                self.holders.at_end()
        self.graphs.close()
        self.bridge.do(self._begin_exit)
        self.call(inputs.ProcessExit())
        self.bridge.do(self._reporter.say_goodbye)
        self._core.close()
        self._loop.resume_collector()
        self._coordinator.connection.close()
        self._plane.close()
        self._loop.close()

    def disown(self) -> None:
        """Let go of the parent's part in the job, in a forked child."""
        self._loop.resume_collector()
        self._coordinator.connection.disown()

    def _new_loop(self, welcome: wire.Welcome, futex: Futex) -> GuestLoop:
        """Return a loop that is on the job's time."""
        loop = GuestLoop(
            origin=welcome.origin or time.monotonic_ns() - (welcome.t_ns - welcome.skipped),
            on_settled=lambda: self._guarded(self._settled),
            on_waking=lambda: self._guarded(self._catch_up),
            skipped=welcome.skipped,
            skipped_on_node=lambda: self._clock.skipped if self._clock else 0,
            wakeup=futex,
        )
        loop.set_exception_handler(lambda _, context: self._crash(context.get("exception")))
        return loop

    def _new_job(
        self, engine: Engine, welcome: wire.Welcome, link: JobLink, order: NativeOrder
    ) -> tuple[Job, FabricClient]:
        """Return the job as this process sees it, with no process in it yet, and its fabric."""
        journal = Journal(engine.now, self._coordinator, (), engine.fail, order.feed)
        journal.number_as_process(welcome.process_id)
        journal.set_wall_origin(self._loop.origin)
        damage = DamageFlow(ContentsByShapes() if welcome.settings.shapes_only else None)
        topology = open_ended(welcome.settings)
        fabric = FabricClient(engine, topology, link, self._plane, damage, self.has_faults)
        plan = SharedPlan(welcome.faults, self._coordinator.connection)
        hooks = ProgramHooks(
            find_tensors=lambda rank: self._training.tensors(),
            on_restart=lambda rank: self._training.after_restart(),
            on_death=lambda rank: self._die_unless_exiting(),
        )
        job = Job(welcome.settings, welcome.seed, journal, fabric, plan, damage, hooks)
        _note_outages(job, welcome)
        return job, fabric

    def _explain_refusal(self, stream: int) -> None:
        self.holders.explain_refusal(stream)

    def _synchronize_at_exit(self) -> None:
        """Wait for the devices, and warn of an error that the program has not seen."""
        if unseen := self.call(inputs.Synchronize(at_exit=True)):
            error = self.process.device.error
            print(f"NPU warning: {unseen}\n{error.cann_text if error else ''}", file=sys.stderr)

    # The methods below run on the core's thread.

    def _begin_exit(self) -> None:
        self._is_exiting = True

    def _guarded(self, action: Callable[[], None]) -> None:
        """Run an action, and end the job if it raises."""
        try:
            action()
        except Exception as error:
            self._crash(error)

    def _catch_up(self) -> None:
        """Close the gate, and tell the core of all that has passed it while the core slept."""
        harvest = native.harvest()
        if (harvest.blocks or harvest.passed) and self.process.ended is None:
            self.memory.apply(harvest.blocks)
            self.launches.count(harvest.passed)
        if harvest.times and self.process.ended is None:
            self.op_times.log(harvest.times)
        for handle in harvest.dropped_handles:
            self.streams.forget(handle)
            self.graphs.forget(handle)
        self._direct.look()

    def _hear(self, message: wire.FromCoordinator) -> None:
        """Pass a message of the coordinator to the part that it is for."""
        match message:
            case wire.Skipping():
                self._direct.call_off_all()
                self._status.log_threads()
                self._coordinator.hurry()
            case wire.Skip(skipped):
                if self._clock:  # or the program could see a timeout before its own clock does
                    self._clock.await_advance(skipped)
                self._loop.skipped = skipped
                self._coordinator.hurry()
            case wire.AtRest():
                self._rest.hear(message)
            case wire.Outage():
                _note_outage(self._job, message)
            case wire.OthersHold():
                self.memory.hear(message)
            case wire.AskUsage():
                self._coordinator.send(self.memory.usage())
            case _:
                self._fabric.hear(message)

    def _settled(self) -> None:
        """Report, open the gate and wake the callers whose requests are over, in that order."""
        callers = self._core.take_finished()
        if self._landings is not None:
            self._landings.on_settled()
        self._reporter.report_if_due(is_before_a_return=bool(callers))
        self.memory.renew_allowances()
        if callers or not self._core.is_waited_in:  # or else another thread's op will ask
            self.launches.open_gate()
        for caller in callers:
            caller.release()

    def _die_unless_exiting(self) -> None:
        """End the real process, now that the core's has died."""
        if not self._is_exiting:
            assert isinstance(self.process.ended, RankDied)
            self._reporter.say_goodbye()
            _die_by_signal(self.process.ended)

    def _crash(self, error: BaseException | None) -> NoReturn:
        self._coordinator.give_up(error, self._loop.now_ns)


def _as_attempt(start: inputs.ProcessStart, welcome: wire.Welcome) -> inputs.ProcessStart:
    """Return a copy of the event, with the attempt, world and role that the process is given."""
    numbered = copy.copy(start)
    numbered.attempt, numbered.world, numbered.role = welcome.attempt, welcome.world, welcome.role
    return numbered


def _note_outages(job: Job, welcome: wire.Welcome) -> None:
    """Take over the outages of the world that a process enters."""
    for rank, event in welcome.outages.items():
        _note_outage(job, wire.Outage(rank, event, welcome.world))


def _note_outage(job: Job, outage: wire.Outage) -> None:
    """Keep the latest event of another rank's outage, or forget an outage that is over."""
    if outage.event is None:
        job.outages[outage.world].pop(outage.rank, None)
    else:
        job.journal.number_after(outage.event)
        job.outages[outage.world][outage.rank] = outage.event


def _die_by_signal(died: RankDied) -> NoReturn:
    """End this process as on hardware, in a way that the program cannot catch."""
    number = signal.SIGKILL
    if died.reason == "watchdog":
        number = signal.SIGABRT
        why = "To keep bad data from spreading, we are taking the entire process down."
        os.write(2, f"{why}\n{died.text}\n".encode())
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).signal(number, None)  # Python's own call is for the main thread
    signal.raise_signal(number)
    os._exit(128 + number)
