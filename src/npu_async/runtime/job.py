"""The core of a run: its processes, driven only by input events. It has no user code in it."""

from collections.abc import Callable, Iterable, Sequence

from structlog.typing import Processor

from npu_async.engine.engine import HOST_LAG, Engine
from npu_async.errors import InputError
from npu_async.events.base import FORMAT, Event, RunSettings, RunStart
from npu_async.events.derived import Notice, RunEnd
from npu_async.events.inputs import FaultArmed, Input, Respawn, RunAbort, RunClose
from npu_async.events.journal import Journal
from npu_async.events.sinks import Sink
from npu_async.faults.plan import FaultPlan
from npu_async.hccl.connect import WORLD
from npu_async.hccl.fabric import Fabric
from npu_async.hccl.topology import Topology
from npu_async.runtime.job_context import JobContext
from npu_async.runtime.process import Process
from npu_async.settings.chips import find_chip
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import MAX_RANKS

# Long enough for the last messages of a shutdown to arrive.
WIND_DOWN = 2 * HOST_LAG


def check_rank_count(ranks: object) -> None:
    if type(ranks) is not int or not 1 <= ranks <= MAX_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MAX_RANKS}, not {ranks!r}")


class Job(JobContext):
    """A context that holds every rank, as the async API and its replay need."""

    def __init__(
        self,
        run: RunSettings,
        seed: int,
        sink: Sink,
        processors: Sequence[Processor] = (),
        listener: Callable[[Event], None] | None = None,
    ) -> None:
        check_rank_count(run.ranks)
        self.run = run
        self.settings = read_settings(run.env)
        mask = self.settings.visible_devices
        topology = Topology(run.ranks, find_chip(run.chip), mask, run.rank_table)
        engine = Engine()
        journal = Journal(engine.now, sink, processors, engine.fail)
        journal.listener = listener
        fabric = Fabric(engine, journal, topology, self.settings.algorithms)
        super().__init__(journal, fabric, FaultPlan(run.ranks), seed)
        start = self.journal.emit(RunStart(FORMAT, seed, run))
        self._note_surprises(start)
        for rank in range(run.ranks):
            self._spawn(rank, 0)

    @property
    def processes(self) -> Iterable[Process]:
        """In rank order."""
        return self.latest.values()

    def apply(self, event: Input) -> None:
        """Carry out an input that belongs to no program."""
        match event:
            case FaultArmed():
                armed = self.plan.arm(event)
                self.journal.emit(event)
                self.set_timer(armed)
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
        """After `RunClose`: end every task, then the log."""
        try:
            await self.engine.sleep_until(self.engine.now() + WIND_DOWN)
        finally:
            await self.engine.close()
            self.journal.emit(RunEnd(tuple(map(str, self.plan.unfired()))))

    def _spawn(self, rank: int, attempt: int) -> Process:
        device = self.topology.device_index(rank)
        process = self.latest[rank] = Process(self, rank, attempt, device, self.settings)
        process.backend.has_rank_table = self.run.rank_table is not None
        process.backend.new_group(WORLD, range(self.run.ranks), self.run.timeout_ns)
        return process

    def _respawn(self, rank: int, event: Respawn) -> None:
        old = self.latest[rank]
        event.attempt = old.log.attempt + 1
        self.journal.emit(event, old.ended)
        old.die("replaced", "replaced by a new process", event)
        new = self._spawn(rank, event.attempt)
        new.log.chain = event
        new.log.back_in_service()

    def _note_surprises(self, start: Event) -> None:
        notes = []
        if self.topology.mask_problem:
            ids = ",".join(map(str, self.topology.visible))
            notes.append(
                f"ASCEND_RT_VISIBLE_DEVICES gives only {ids}: {self.topology.mask_problem}"
            )
        if self.run.rank_table_problem:
            notes.append(f"falling back to root info: {self.run.rank_table_problem}")
        for note in notes:
            self.journal.emit(Notice(note), start)
