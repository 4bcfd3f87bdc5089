"""The async API's entry point."""

import asyncio
import contextlib
import contextvars
import functools
import hashlib
import math
import os
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, final

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from structlog.typing import Processor
from typing_extensions import Self

from npu_async.api.checks import ClusterChecks, raise_corruption
from npu_async.api.garbage import GarbagePacer
from npu_async.api.rank import Rank
from npu_async.api.rank_client import RankClient, StorageRecord
from npu_async.api.rpc_meeting import RpcMeeting
from npu_async.api.run import Run, summarise
from npu_async.api.setup import run_settings
from npu_async.api.stuck import stuck_report
from npu_async.api.tasks import RankTasks, owning_tasks
from npu_async.api.torch_state import Rng
from npu_async.checks.races import RaceDetector
from npu_async.engine.loop import VirtualLoop
from npu_async.errors import InputError, RunError, StuckError, repeatable_text
from npu_async.events.base import Event
from npu_async.events.checks import known_checks
from npu_async.events.inputs import Respawn, RunAbort, RunClose
from npu_async.events.log import EventLog, read_log
from npu_async.events.schema import EVENT_TYPES, types_named
from npu_async.events.scratch import ScratchSink
from npu_async.events.sinks import Both, FileSink, Sink
from npu_async.faults.fault import Fault, as_fault, as_faults
from npu_async.faults.plan import FaultPlan, arming
from npu_async.faults.trial import Trial
from npu_async.runtime.job import Job
from npu_async.runtime.process import Process
from npu_async.runtime.program_hooks import ProgramHooks
from npu_async.settings.chips import DEFAULT_CHIP
from npu_async.settings.environment import DEFAULT_GROUP_TIMEOUT
from npu_async.settings.limits import SECOND, check_seed, seconds_to_ns

T = TypeVar("T")


@final
class Cluster:
    """A job of emulated ranks in this process. Use it with `async with`.

    `env` overrides the torch_npu and HCCL variables of the real environment. `timeout` is the world
    group's, in seconds. Without `log`, a file to write, events are kept up to a limit. With
    `check_races`, the log has what every op reads and writes.
    """

    def __init__(
        self,
        ranks: int = 8,
        *,
        seed: int = 0,
        faults: Iterable[Fault | str] = (),
        log: str | os.PathLike[str] | None = None,
        chip: str = DEFAULT_CHIP,
        env: Mapping[str, object] | None = None,
        timeout: float | timedelta = DEFAULT_GROUP_TIMEOUT,
        processors: Sequence[Processor] = (),
        check_races: bool = False,
        unchecked: Iterable[str] = (),
    ) -> None:
        check_seed(seed)
        self._settings = run_settings(ranks, chip, timeout, env or {})
        self._faults = as_faults(faults)
        plan = FaultPlan(ranks)  # refuse bad faults before the log file is touched
        for fault in self._faults:
            plan.arm(arming(fault))
        self._seed = seed
        self._unchecked = known_checks(unchecked)
        self._checks: ClusterChecks | None = None
        self._checks_races = bool(check_races)
        self._detector: RaceDetector | None = None
        self._races_raised = 0
        self._trial: Trial | None = None
        self._log_path = None if log is None else Path(log)
        self._processors = tuple(processors)
        self._sink: FileSink | ScratchSink = ScratchSink()
        self._subscribers: dict[MemoryObjectSendStream[Any], frozenset[type[Event]]] = {}
        self._storage_records: dict[int, StorageRecord] = {}
        self._pacer = GarbagePacer(ranks)
        self._rpc_meeting = RpcMeeting(ranks)
        self._cleanup = contextlib.ExitStack()
        self._job: Job | None = None
        self._closed = False
        self._ranks: list[Rank] = []
        self._replaced: list[Rank] = []
        self._run: Run | None = None
        self._fatal_raised = False

    async def __aenter__(self) -> Self:
        if self._job is not None:
            raise RuntimeError("a cluster can be entered only once")
        loop = asyncio.get_running_loop()
        clock = "virtual" if isinstance(loop, VirtualLoop) else "real"
        with contextlib.ExitStack() as cleanup:
            if self._log_path is not None:
                self._sink = cleanup.enter_context(contextlib.closing(FileSink(self._log_path)))
            sink = self._join_trial(cleanup)
            settings = msgspec.structs.replace(
                self._settings, clock=clock, check_races=self._checks_races
            )
            self._detector = RaceDetector(settings.env, self._checks_races)
            cleanup.enter_context(self._pacer.in_charge())
            cleanup.enter_context(owning_tasks(loop))
            job = self._job = Job.with_every_rank(
                settings,
                self._seed,
                sink,
                self._processors,
                self._listener(),
                self._program_hooks(),
                on_crash=lambda error: loop.call_soon(self._abort_on_crash),
            )
            cleanup.enter_context(job.engine.watching(self._on_stuck))
            self._ranks = [self._new_rank(process) for process in job.processes]
            self._checks = ClusterChecks(
                job, self._ranks, self._unchecked, self._trial_wanting_a_result
            )
            cleanup.callback(self._checks.close)
            for fault in self._faults:
                job.apply(arming(fault))
                self._checks.prepare_for(fault)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        job = self._open_job()
        everyone = (*self._replaced, *self._ranks)
        with self._cleanup, anyio.CancelScope(shield=True):
            self._closed = True
            is_unexplained = kind is not None and job.engine.crash is None
            assert self._checks is not None
            checks = self._checks.conclude(has_ended_well=kind is None and job.engine.crash is None)
            job.apply(RunClose(int(is_unexplained), checks))
            for rank in everyone:
                rank._client.tasks.kill()
                rank._tracker.release()
            await job.wind_down()
            while any(rank._client.tasks.tasks for rank in everyone):
                await asyncio.sleep(0)
            for subscriber in self._subscribers:
                subscriber.close()
        if kind is None or kind is asyncio.CancelledError or issubclass(kind, Exception):
            self._raise_fatal()
        if kind is None and (trial := self._trial_wanting_a_result):
            for rank in self._ranks:
                trial.record_parameters(rank.index, rank._tracker.parameters)
        if kind is None and job.engine.crash is None:
            self._raise_races(())
            raise_corruption(checks)
            self._report_unfired(job, everyone)

    @property
    def ranks(self) -> Sequence[Rank]:
        """Each rank's latest process."""
        self._started_job()
        return tuple(self._ranks)

    @property
    def now(self) -> float:
        """Emulated seconds since the cluster was entered."""
        return self._started_job().engine.now() / SECOND

    @property
    def log(self) -> EventLog:
        """The events so far. With a log file, this reads the file."""
        if isinstance(self._sink, ScratchSink):
            return self._sink.log()
        self._sink.flush()
        return read_log(self._sink.path)

    def subscribe(self, *names: str) -> MemoryObjectReceiveStream[Any]:
        """Return a stream of the events with these names from now on, or of all if none is named.

        Use it as `with cluster.subscribe(...) as events`.
        """
        kinds = types_named(names or EVENT_TYPES)
        send, receive = anyio.create_memory_object_stream[Any](math.inf)
        self._subscribers[send] = kinds
        if self._job is not None:
            self._job.journal.set_listener(self._listener())
        if self._closed:
            send.close()
        return receive

    def inject(self, fault: Fault | str) -> None:
        """Add a fault while the cluster runs. With `at=0` it strikes now."""
        job, checked = self._open_job(), as_fault(fault)
        job.apply(arming(checked))
        assert self._checks is not None
        # The bare loop does this, since a rank's task would take torch's modes away as it yields.
        job.engine.loop.call_soon(self._checks.prepare_for, checked, context=contextvars.Context())

    async def run(
        self,
        program: Callable[..., Awaitable[T]],
        *args: Any,
        return_exceptions: bool = False,
        time_limit: float = 86_400,
    ) -> list[T]:
        """Run `program(rank, *args)` on every rank, and return the results by rank.

        A rank that fails does not end the others. Once all have ended, failures raise one
        `RunError`, or with `return_exceptions` stand in the list. A run that cannot go on, or is
        not over after `time_limit` emulated seconds, raises `StuckError`.
        """
        job = self._open_job()
        if self._run is not None:
            raise RuntimeError("the cluster is already running a program")
        late = f"it has lasted its time_limit of {time_limit} emulated seconds"
        limit = job.engine.call_at_limit(
            seconds_to_ns("time_limit", time_limit), functools.partial(self._on_stuck, late)
        )
        run = self._run = Run(lambda rank: program(rank, *args), len(self._ranks))
        try:
            for rank in self._ranks:
                run.start(rank)
            await run.wait()
        finally:
            limit.cancel()
            self._run = None
            if run.running and not self._closed:
                job.apply(RunAbort("the run was cancelled"))
        self._raise_fatal()
        if not return_exceptions and (error := run.error()):
            raise error
        self._raise_races(run.results)
        if trial := self._trial_wanting_a_result:
            trial.record_returned("ranks", run.results)
        if run.unseen_errors:
            text = "ranks returned without synchronising, and so missed a device error:"
            warnings.warn(text + summarise(run.unseen_errors), stacklevel=2)
        return run.results

    def respawn(self, rank: int) -> Rank:
        """Replace a rank's process, dead or not, and start the current run's program on it."""
        job = self._open_job()
        if type(rank) is not int or not 0 <= rank < len(self._ranks):
            raise ValueError(f"no rank {rank!r} among ranks 0 to {len(self._ranks) - 1}")
        job.apply(Respawn(rank=rank))
        self._replaced.append(self._ranks[rank])
        new = self._ranks[rank] = self._new_rank(job.latest[rank])
        if self._run is not None:
            self._run.start(new)
        return new

    @property
    def _trial_wanting_a_result(self) -> Trial | None:
        return self._trial if self._trial and self._trial.plan.wants_result else None

    def _join_trial(self, cleanup: contextlib.ExitStack) -> Sink:
        """Take the faults of `npu-async run` or `explore`, if this is a script's first cluster.

        Return the sink to log to, which then also writes the trial's copy of the log.
        """
        trial = Trial.current()
        self._checks_races |= trial is not None and trial.plan.check_races
        if trial is None or (faults := trial.claim(self._settings.ranks)) is None:
            return self._sink
        self._trial = trial
        self._unchecked += trial.plan.unchecked
        self._faults = [*self._faults, *faults]
        copy = cleanup.enter_context(contextlib.closing(FileSink(trial.cluster_log)))
        return Both(self._sink, copy)

    def _raise_races(self, results: Sequence[Any]) -> None:
        """Raise `RunError` for the races that have been found since the last call."""
        assert self._detector is not None
        for rank in (*self._replaced, *self._ranks):
            for race in rank._client.race_watch.take_races():
                self._detector.feed(race)
        races = self._detector.races[self._races_raised :]
        self._races_raised += len(races)
        if races:
            lines = summarise([(race.rank, race.text) for race in races])
            raise RunError(f"the program has a race:{lines}", results)

    def _started_job(self) -> Job:
        if self._job is None:
            raise RuntimeError("the cluster has not started: use `async with Cluster(...)`")
        return self._job

    def _open_job(self) -> Job:
        """Return the job, or raise if the cluster cannot be called now."""
        job = self._started_job()
        if self._closed:
            raise RuntimeError("the cluster is closed")
        if job.running is not None:
            raise RuntimeError("a launched function cannot call the cluster")
        return job

    def _new_rank(self, process: Process) -> Rank:
        """Return the `Rank` of a process, with a seed of its own for each rank and attempt."""
        identity = f"{self._seed}:{process.log.rank}:{process.log.attempt}".encode()
        digest = hashlib.blake2b(identity, digest_size=7).digest()
        tasks = RankTasks(Rng(int.from_bytes(digest, "big")))
        return Rank(
            RankClient(process, tasks, self._storage_records, self._pacer),
            self._rpc_meeting,
        )

    def _program_hooks(self) -> ProgramHooks:
        """Return the callbacks by which the core reaches each rank's latest program."""
        return ProgramHooks(
            find_tensors=lambda rank: self._ranks[rank]._tracker.find_tensors(),
            on_fault=lambda: self._started_checks().note_fault(),
            on_restart=lambda rank: self._started_checks().after_restart(self._ranks[rank]),
            on_death=lambda rank: self._ranks[rank]._client.tasks.kill(),
        )

    def _started_checks(self) -> ClusterChecks:
        assert self._checks is not None
        return self._checks

    def _listener(self) -> Callable[[Event], None] | None:
        """Return what the journal should call with each event, or None if no one listens."""
        return self._publish if self._subscribers or self._checks_races else None

    def _publish(self, event: Event) -> None:
        """Pass an event to the race detector and to the subscribers that want it."""
        if self._checks_races and self._detector is not None:
            self._detector.feed(event)
        if not self._subscribers:
            return
        for subscriber, kinds in tuple(self._subscribers.items()):
            if type(event) in kinds:
                try:
                    subscriber.send_nowait(event)
                except anyio.BrokenResourceError:
                    del self._subscribers[subscriber]
                    subscriber.close()

    def _on_stuck(self, reason: str) -> bool:
        """End the run as stuck if any of this cluster's ranks waits, and return whether one did."""
        job = self._started_job()
        running = self._run.running if self._run else {}
        if not running and not any(process.host.waits() for process in job.processes):
            return False
        job.engine.fail(StuckError(stuck_report(reason, self._ranks, running)))
        self._abort_on_crash()
        return True

    def _abort_on_crash(self) -> None:
        """End every rank, after an error that belongs to none of them."""
        job = self._started_job()
        if not self._closed and any(rank.alive for rank in self._ranks):
            crash = job.engine.crash or StuckError()
            job.apply(RunAbort(repeatable_text(crash), is_stuck=isinstance(crash, StuckError)))

    def _raise_fatal(self) -> None:
        """Raise the error that belongs to no rank, once: from `run`, or else on leaving."""
        crash = self._started_job().engine.crash
        if crash is not None and not self._fatal_raised:
            self._fatal_raised = True
            raise crash

    @staticmethod
    def _report_unfired(job: Job, everyone: Sequence[Rank]) -> None:
        """Warn of faults that never fired, or raise if one counted steps that no one tracks."""
        stepping = {rank.index for rank in everyone if rank._tracker.counts_steps}
        unfired = job.plan.unfired()
        for fault in unfired:
            if fault.step is not None and fault.rank not in stepping:
                raise InputError(
                    f"fault '{fault}' counts optimizer steps, but rank {fault.rank} never called "
                    "rank.track(model, optimizer)"
                )
        if unfired:
            warnings.warn(f"faults that never fired: {'; '.join(map(str, unfired))}", stacklevel=3)
