"""What a job's processes share."""

from collections import defaultdict

from npu_async.checks.damage.flow import DamageFlow
from npu_async.device.ops import Kernel
from npu_async.events.base import RunSettings
from npu_async.events.derived import FaultInjected
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages
from npu_async.faults.plan import FaultPlan
from npu_async.hccl.fabric import BaseFabric, OutageBegan
from npu_async.runtime.program_hooks import ProgramHooks
from npu_async.runtime.slow_ranks import SlowRanks


class JobContext:
    """A job as each of its processes sees it: without the other processes."""

    def __init__(
        self,
        run: RunSettings,
        seed: int,
        journal: Journal,
        fabric: BaseFabric,
        plan: FaultPlan,
        damage: DamageFlow,
        program: ProgramHooks,
    ) -> None:
        self.run = run
        self.seed = seed
        self.journal = journal
        self.fabric = fabric
        self.plan = plan
        self.engine = fabric.engine
        self.topology = fabric.topology
        self.outages: defaultdict[int, Outages] = defaultdict(dict)  # by world
        self.slow_ranks = SlowRanks()
        self.damage = damage
        self.program = program
        self.running: Kernel | None = None
        # In a replay, by fault: what it hit. Only a live run knows which tensors are alive.
        self.recorded_faults: dict[int, FaultInjected] | None = None

    def report_outage(self, rank: int) -> None:
        """Tell the fabric that a rank's outage has begun."""
        self.fabric.send(OutageBegan(rank))
