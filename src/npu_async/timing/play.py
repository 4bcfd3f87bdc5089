"""A recorded job's processes on one core, with no program and no tensors."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

from msgspec.structs import replace

from npu_async.checks.damage.flow import DamageFlow
from npu_async.engine.engine import Engine
from npu_async.events import inputs
from npu_async.events.base import Event
from npu_async.events.journal import E, Journal
from npu_async.events.sinks import MemorySink
from npu_async.faults.plan import FaultPlan
from npu_async.hccl.communicator import Communicator
from npu_async.hccl.fabric import Fabric
from npu_async.hccl.topology import open_ended
from npu_async.hccl.work import BaseWork, Work
from npu_async.hccl.work_update import Positions
from npu_async.runtime.job import Job
from npu_async.runtime.no_files import write_no_files
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import MAX_RANKS
from npu_async.timing.host import RecordedHost
from npu_async.timing.recording import JobRecording
from npu_async.timing.timeline import Interval, Label, Lane, Timeline, union
from npu_async.timing.track import Track


class Play:
    """Holds the core on which tracks are played. Make it on a virtual loop, and close it there.

    `on_event` is given the core's events, but for the routine ones. A steady job has made its
    communicators long ago, and for that there is `connects_at_once`.
    """

    def __init__(
        self,
        recording: JobRecording,
        on_event: Callable[[Event], None],
        on_crash: Callable[[BaseException], object],
        connects_at_once: bool = False,
    ) -> None:
        # The play has no tensors, so its allocator could only refuse something by mistake.
        settings = replace(recording.settings, is_a_plan=True)
        self.engine = engine = Engine(on_crash)
        journal = _UnwrittenJournal(engine, on_event)
        algorithms = read_settings(settings.env).algorithms
        self._fabric = _WatchedFabric(engine, journal, open_ended(settings), algorithms)
        if connects_at_once:
            self._fabric.communicator_type = _ConnectedAtOnce
        plan = FaultPlan(MAX_RANKS)
        self.job = Job(settings, recording.seed, journal, self._fabric, plan, DamageFlow())
        self._nodes: dict[str, str] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def arm(self, fault: inputs.FaultArmed) -> None:
        """Add a fault. Do so before the processes start."""
        self.job.plan.arm(fault)

    def start(self, track: Track) -> RecordedHost:
        """Start a track's process, and return the host that is to make its calls."""
        # A node's own name is that of the machine, which must not decide anything.
        node = self._nodes.setdefault(track.start.node, f"node {len(self._nodes)}")
        process = self.job.start_process(replace(track.start, node=node, cause=None))
        write_no_files(process)
        host = RecordedHost(track, process)
        self._fabric.timelines[process.log] = host.timeline
        return host

    def follow(self, calls: Coroutine[None, None, None]) -> None:
        """Make a host's calls in a task, which is cancelled when the play is closed."""
        self._tasks.append(asyncio.create_task(calls))

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.engine.close()


class _ConnectedAtOnce(Communicator):
    connect_time = 0


class _UnwrittenJournal(Journal):
    """Numbers events and writes none."""

    def __init__(self, engine: Engine, on_event: Callable[[Event], None]) -> None:
        super().__init__(engine.now, MemorySink(), (), engine.fail)
        self._on_event = on_event

    def emit(self, event: E, cause: Event | None = None) -> E:
        event.seq, event.t_ns = self._next_seq, self._now()
        self._next_seq += 1
        if not event._routine:
            if cause is not None:
                event.cause, event.latency_ns = cause.seq, event.t_ns - cause.t_ns
            self._on_event(event)
        return event


class _WatchedFabric(Fabric):
    """Moves no bytes, and notes for each work when it waited and when its data travelled."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.timelines: dict[object, Timeline] = {}  # by the log of each process
        self._transfers: dict[Work, list[Interval]] = {}  # of works that have more to come
        self._labels: dict[tuple[object, ...], tuple[Label, Label]] = {}

    def move(self, works: Sequence[BaseWork], message: Positions | None) -> None:
        """Note a transfer that has ended. It began when the last of its works came."""
        own = cast("Sequence[Work]", works)
        transfer = max(map(_start_of, own)), self.engine.now()
        for work in own:
            if len(work.peers) <= 1:
                self._note(work, [transfer])
                continue
            self._transfers.setdefault(work, []).append(transfer)
            if len(self._transfers[work]) == len(work.peers):
                self._note(work, union(self._transfers.pop(work)))

    def _note(self, work: Work, transfers: list[Interval]) -> None:
        """Add a work's spans to its stream's lane."""
        assert work.worker is not None
        lane = Lane("communication", work.device.index, work.worker.stream_id)
        spans, since = self.timelines[work.log][lane], _start_of(work)
        waiting, transferring = self._labels_of(work)
        for start, end in transfers:
            spans.add(since, start, waiting)
            spans.add(start, end, transferring)
            since = end

    def _labels_of(self, work: Work) -> tuple[Label, Label]:
        """Return the labels of a work's wait and of its transfer."""
        key = work.comm, work.name, work.call.source, work.peers
        if key not in self._labels:
            ranks = tuple(sorted({work.log.rank, *work.peers})) if work.peers else work.comm.ranks
            label = Label(
                "transfer",
                work.name,
                work.call.group,
                work.call.source,
                crosses_servers=self.topology.spread(ranks).servers > 1,
                is_all_to_all=work.plan.primitives[0].kind == "alltoall" and len(ranks) > 1,
            )
            self._labels[key] = label._replace(activity="waiting"), label
        return self._labels[key]


def _start_of(work: Work) -> int:
    assert work.started is not None
    return work.started.t_ns
