"""`--nproc`: torch's elastic agent, whose workers are new Pythons, or forks that have torch."""

import logging
import os
import signal
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import psutil
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)

from npu_async.dropin import environment
from npu_async.dropin.job import wire
from npu_async.dropin.job.connection import LOOPBACK, tell_job
from npu_async.dropin.launcher import hash_seeds, new_rank, process_tree
from npu_async.dropin.launcher.preload import preload_for_ranks, skip_teardown_of_preloaded
from npu_async.dropin.launcher.program import Program
from npu_async.dropin.launcher.ranks import LoopbackRendezvous, placement_variables
from npu_async.dropin.name_lookup import reach_without_dns
from npu_async.errors import say
from npu_async.settings.real_time import LIMITS


class _Agent(SimpleElasticAgent):
    """Forks the ranks, and tells the job how each one ends.

    torch's own fork mode keeps finished ranks alive, and cannot let survivors go on.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        ranks: Sequence[int],
        program: Program,
        keep_survivors: bool,
        seeded: Sequence[int],
        seed: int,
    ) -> None:
        super().__init__(spec)
        self._ranks = ranks
        self.status = 0  # of the attempt's first failure
        self._began = 0.0
        self._host = os.getppid()
        self._program = program
        self._seeded, self._seed = seeded, seed
        self._keep_survivors = keep_survivors
        self._running: dict[int, psutil.Process] = {}  # by rank

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        spec, parent = worker_group.spec, os.getpid()
        restarts = spec.max_restarts - self._remaining_restarts
        if restarts:
            say(f"restarting the ranks ({restarts} of {spec.max_restarts})")
        self.status, self._began = 0, time.monotonic()
        fold = environment.fold()
        nodes, per_node = (fold.nodes, fold.per_node) if fold else (1, len(self._ranks))
        shared = {
            "ROLE_NAME": spec.role,
            "MASTER_ADDR": worker_group.master_addr,
            "MASTER_PORT": worker_group.master_port,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
            "TORCHELASTIC_RUN_ID": spec.rdzv_handler.get_run_id(),
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        if fold is not None:
            shared[environment.MOVED_PORT] = f"0:{worker_group.master_port}"
            shared["GLOO_SOCKET_IFNAME"] = "lo"
        # No rank starts until all are forked. The store's thread looks each new client's address
        # up, and a fork in the meantime would inherit a lock of libc that is never released.
        waiting_end, starting_end = os.pipe()
        for rank in self._ranks:
            if not (pid := os.fork()):
                process_tree.signal_on_death_of(parent, signal.SIGKILL)
                os.close(starting_end)
                os.read(waiting_end, 1)
                os.close(waiting_end)
                os.environ.update({key: str(value) for key, value in shared.items()})
                os.environ.update(placement_variables(rank, nodes, per_node))
                self._be_rank(rank, restarts, worker_group.master_port or 0)
            self._running[rank] = psutil.Process(pid)
        os.close(waiting_end)
        os.close(starting_end)
        return {place: self._running[rank].pid for place, rank in enumerate(self._ranks)}

    def _be_rank(self, rank: int, attempt: int, store_port: int) -> NoReturn:
        """Turn this fork into the program."""
        if not self._program.is_script:
            self._program.execute()
        if rank in self._seeded:
            new_rank.start(self._program, hash_seeds.of_rank(self._seed, rank, attempt))
        reach_without_dns(LOOPBACK, store_port)
        skip_teardown_of_preloaded()
        self._program.run_as_rank()

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        for rank, process in tuple(self._running.items()):
            pid, wait_status = os.waitpid(process.pid, os.WNOHANG)
            if pid:
                del self._running[rank]
                status = process_tree.exit_status(wait_status)
                origin = wire.Origin(environment.node(), (pid, os.getpid()))
                tell_job(wire.Exited(rank, status, time.monotonic() - self._began, origin))
                if status:
                    self.status = self.status or status
                    how = f"exited with status {status}"
                    if os.WIFSIGNALED(wait_status):
                        how = f"was ended by {signal.Signals(os.WTERMSIG(wait_status)).name}"
                    say(f"rank {rank} {how}")
        if self._running and (self._keep_survivors or not self.status):
            return RunResult(WorkerState.HEALTHY)
        return RunResult(WorkerState.FAILED if self.status else WorkerState.SUCCEEDED)

    def _stop_workers(self, worker_group: WorkerGroup, **_: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._running.clear()
        is_watched = os.getppid() == self._host  # or else no one could cut the wait short
        process_tree.end_descendants([], LIMITS.rank_exit if is_watched else 1)

    def _record_worker_events(self, result: RunResult) -> None:
        """Record nothing, since the events would go to a telemetry handler that no one reads."""


def run_ranks(
    program: Program,
    nproc: int,
    max_restarts: int,
    keep_survivors: bool,
    seed: int,
    may_share_hash_seed: bool,
) -> int:
    """Run the program as `nproc` ranks. Return the last attempt's first failing status, or 0.

    Those of a script's ranks that have hash seeds of their own get them from `seed`.
    """
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # all the ranks are on this machine
    logging.getLogger("torch.distributed.elastic.agent").setLevel(logging.ERROR)
    fold = environment.fold()
    ranks = range(nproc) if fold is None else fold.real
    seeded = ranks[: hash_seeds.count_with_own(len(ranks), may_share_hash_seed)]
    if program.is_script and len(seeded) < len(ranks):
        preload_for_ranks()
    spec = WorkerSpec(
        "default",
        len(ranks),
        LoopbackRendezvous(),
        entrypoint=program.words[0],
        max_restarts=max_restarts,
        monitor_interval=0.03,
    )
    agent = _Agent(spec, ranks, program, keep_survivors, seeded, seed)
    agent.run()
    return agent.status
