"""What the emulated processes within one real process share: all of a job, or one rank of it."""

from collections.abc import Callable

from npu_async.device.ops import Kernel
from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine
from npu_async.events.derived import FaultInjected
from npu_async.events.inputs import ProcessStart
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages
from npu_async.faults.plan import Armed, FaultPlan
from npu_async.hccl.fabric import BaseFabric, OutageBegan
from npu_async.runtime.process import Process
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import SECOND
from npu_async.settings.visible import visible_devices


class _FaultTimer(Actor):
    def __init__(self, engine: Engine, process_of: Callable[[int], Process | None]) -> None:
        super().__init__(engine, "fault timer")
        self._process_of = process_of

    def handle(self, message: object) -> None:
        assert isinstance(message, Armed)
        process = self._process_of(message.fault.rank)
        if process is not None and process.ended is None:
            process.injector.on_time(message)


class JobContext:
    """The engine, log, fabric and fault plan that a process works with."""

    def __init__(self, journal: Journal, fabric: BaseFabric, plan: FaultPlan, seed: int) -> None:
        self.engine = fabric.engine
        self.journal = journal
        self.outages: Outages = {}
        self.fabric = fabric
        self.topology = fabric.topology
        self.plan = plan
        self.seed = seed
        self.latest: dict[int, Process] = {}  # by rank
        self.running: Kernel | None = None
        # In a replay, by fault: what it hit. Only a live run knows which tensors are alive.
        self.recorded_faults: dict[int, FaultInjected] | None = None
        # Labels a process's tensors, where that is put off until a fault needs them.
        self.label_tensors: Callable[[], None] = lambda: None
        self._fault_timer = _FaultTimer(self.engine, self.latest.get)

    def report_outage(self, rank: int) -> None:
        self.fabric.send(OutageBegan(rank))

    def set_timer(self, armed: Armed) -> None:
        if armed.fault.at is not None:
            self._fault_timer.send_at(round(armed.fault.at * SECOND), armed)

    def start_process(self, start: ProcessStart, renamed: Process | None = None) -> Process:
        """A real process, whose threads block, joins the job or learns its true rank."""
        rank, attempt = start.rank or 0, start.attempt or 0
        process = renamed
        if process is None:
            settings = read_settings(start.env)
            visible = visible_devices(settings.visible_devices, len(self.topology.visible))
            physical_devices = [(start.node, physical) for physical in visible.physical_ids]
            process = Process(self, rank, attempt, start.device or 0, settings, physical_devices)
        else:
            if self.latest.get(process.log.rank) is process:
                del self.latest[process.log.rank]
            process.log.rank, process.log.attempt = rank, attempt
        self.latest[rank] = process
        predecessor = self.outages.get(rank)
        process.log.emit(start, predecessor)
        if predecessor is not None:
            process.log.chain = start
            process.log.back_in_service()
        for armed in self.plan.waiting.get(rank, ()):
            self.set_timer(armed)
        return process
