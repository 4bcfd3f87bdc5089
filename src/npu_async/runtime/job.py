"""The core of a run: its processes, driven only by input events. It has no user code in it."""

from collections.abc import Callable, Iterable, Sequence

from structlog.typing import Processor

from npu_async.checks.damage.flow import DamageFlow
from npu_async.device.allocator_config import read_config
from npu_async.engine.actor import Actor
from npu_async.engine.engine import HOST_LAG, Engine
from npu_async.errors import Failure, InputError
from npu_async.events.base import Event, RunSettings, run_start
from npu_async.events.derived import Notice, RunEnd
from npu_async.events.inputs import FaultArmed, Input, ProcessStart, Respawn, RunAbort, RunClose
from npu_async.events.journal import Journal
from npu_async.events.sinks import Sink
from npu_async.faults.fault import Fault, time_of
from npu_async.faults.plan import Armed, FaultPlan
from npu_async.hccl.fabric import BaseFabric
from npu_async.hccl.group import WORLD
from npu_async.hccl.plane import LocalPlane
from npu_async.hccl.topology import Topology
from npu_async.runtime.calls import HANDLERS
from npu_async.runtime.job_context import JobContext
from npu_async.runtime.local_fabric import LocalFabric
from npu_async.runtime.process import Process
from npu_async.runtime.program_hooks import NO_PROGRAM, ProgramHooks
from npu_async.settings.chips import find_chip
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import MAX_RANKS, SECOND
from npu_async.settings.variables.reading import notes_on
from npu_async.settings.visible import visible_devices

# Long enough for the last messages of a shutdown to arrive.
WIND_DOWN = 2 * HOST_LAG


def check_rank_count(ranks: object) -> None:
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MAX_RANKS}, not {ranks!r}")


class _FaultTimer(Actor):
    """Fires the faults that are due at a given time."""

    def __init__(self, engine: Engine, processes: Callable[[], Iterable[Process]]) -> None:
        super().__init__(engine, "fault timer")
        self._processes = processes

    def handle(self, message: object) -> None:
        assert isinstance(message, Armed)
        for process in tuple(self._processes()):
            if process.log.rank == message.fault.rank and process.ended is None:
                process.injector.on_time(message)


class Job(JobContext):
    """Starts and holds the processes that share a loop: every rank, or a real process's own."""

    def __init__(
        self,
        run: RunSettings,
        seed: int,
        journal: Journal,
        fabric: BaseFabric,
        plan: FaultPlan,
        damage: DamageFlow,
        program: ProgramHooks = NO_PROGRAM,
    ) -> None:
        super().__init__(run, seed, journal, fabric, plan, damage, program)
        self.latest: dict[int, Process] = {}  # by rank, of the async API
        self._real: list[Process] = []  # the newest first
        self._settings = read_settings(run.env)
        self._fault_timer = _FaultTimer(self.engine, lambda: self._real or self.processes)

    @classmethod
    def with_every_rank(
        cls,
        run: RunSettings,
        seed: int,
        sink: Sink,
        processors: Sequence[Processor] = (),
        listener: Callable[[Event], None] | None = None,
        program: ProgramHooks = NO_PROGRAM,
        on_crash: Callable[[BaseException], object] = lambda error: None,
    ) -> "Job":
        """Start a job whose ranks all live in this process, for the async API or its replay."""
        check_rank_count(run.ranks)
        settings = read_settings(run.env)
        try:
            read_config(*settings.allocator)
        except Failure as failure:
            raise InputError(f"PYTORCH_NPU_ALLOC_CONF: {failure.text}") from None
        mask = settings.visible_devices
        topology = Topology(run.ranks, find_chip(run.chip), mask, run.rank_table)
        engine = Engine(on_crash)
        journal = Journal(engine.now, sink, processors, engine.fail, listener)
        damage = DamageFlow()
        fabric = LocalFabric(engine, journal, topology, settings.algorithms, LocalPlane(), damage)
        job = cls(run, seed, journal, fabric, FaultPlan(run.ranks), damage, program)
        job._note_surprises(journal.emit(run_start(seed, run)))
        for rank in range(run.ranks):
            job._spawn(rank, 0)
        return job

    @property
    def processes(self) -> Iterable[Process]:
        """The latest process of each rank, in rank order."""
        return self.latest.values()

    def apply(self, event: Input) -> None:
        """Carry out an input that belongs to no program."""
        match event:
            case FaultArmed():
                if Fault.parse(event.spec).role is not None:
                    why = "the ranks of a Cluster have no roles; those are for torch_npu scripts"
                    raise InputError(f"fault '{event.spec}': {why}")
                armed = self.plan.arm(event)
                self.journal.emit(event)
                self._set_timer(armed)
            case Respawn(rank=int(rank)):
                self._respawn(rank, event)
            case RunAbort(reason):
                self.journal.emit(event)
                for process in self.processes:
                    process.die("aborted", reason.partition("\n")[0], event)
            case RunClose():
                self.journal.emit(event)
                for process in self.processes:
                    process.finalize(event)
            case _:
                raise InputError(f"{event.event} needs a rank")

    async def wind_down(self) -> None:
        """End every task and then the log, once `RunClose` has been applied."""
        try:
            await self.engine.sleep_until(self.engine.now() + WIND_DOWN)
        finally:
            await self.engine.close()
            self.journal.emit(RunEnd(tuple(map(str, self.plan.unfired()))))

    def start_process(self, start: ProcessStart, renamed: Process | None = None) -> Process:
        """Add a real process, whose threads block, to the job, or give `renamed` its true rank."""
        rank, attempt = start.rank or 0, start.attempt or 0
        process = renamed
        if process is None:
            settings = read_settings(start.env)
            visible = visible_devices(settings.visible_devices, len(self.topology.visible))
            devices = [(start.node, physical) for physical in visible.physical_ids]
            process = Process(self, HANDLERS, rank, attempt, start.device or 0, settings, devices)
            self._real.insert(0, process)
        log = process.log
        log.rank, log.attempt, log.world, log.role = rank, attempt, start.world, start.role
        log.outages = self.outages[start.world]
        predecessor = log.outages.get(rank)
        process.log.emit(start, predecessor)
        if predecessor is not None:
            process.log.chain = start
            process.log.back_in_service()
        for armed in self.plan.waiting.get(rank, ()):
            self._set_timer(armed)
        return process

    def _set_timer(self, armed: Armed) -> None:
        """Schedule a fault, if it is due at a time."""
        if (seconds := time_of(armed.fault)) is not None:
            self._fault_timer.send_at(round(seconds * SECOND), armed)

    def _spawn(self, rank: int, attempt: int) -> Process:
        """Start a rank's emulated process, with its world group."""
        device = self.topology.device_index(rank)
        process = self.latest[rank] = Process(self, HANDLERS, rank, attempt, device, self._settings)
        if (table := self.run.rank_table) is not None:
            process.backend.use_rank_table(table.has_host_ips)
        process.groups.new(WORLD, range(self.run.ranks), self.run.timeout_ns)
        return process

    def _respawn(self, rank: int, event: Respawn) -> None:
        """End a rank's process, and start the next attempt in its place."""
        old = self.latest[rank]
        event.attempt = old.log.attempt + 1
        self.journal.emit(event, old.ended)
        old.die("replaced", "replaced by a new process", event)
        new = self._spawn(rank, event.attempt)
        new.log.chain = event
        new.log.back_in_service()

    def _note_surprises(self, start: Event) -> None:
        """Log a notice for each setting that has not had the effect that it asks for."""
        notes = list(notes_on(self.run.env))
        if self.topology.mask_problem:
            ids = ",".join(map(str, self.topology.visible))
            notes.append(
                f"ASCEND_RT_VISIBLE_DEVICES gives only {ids}: {self.topology.mask_problem}"
            )
        if self.run.rank_table_problem:
            notes.append(f"falling back to root info: {self.run.rank_table_problem}")
        for note in notes:
            self.journal.emit(Notice(note), start)
