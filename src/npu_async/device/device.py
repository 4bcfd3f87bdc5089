"""The device task: launches what the host has queued, and holds the driver's error state."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import Struct

from npu_async.device.allocator import Allocator
from npu_async.device.bad_pages import BadPages
from npu_async.device.blocks import Block
from npu_async.device.driver_error import DriverError
from npu_async.device.external_events import ExternalFlag
from npu_async.device.graph import Held
from npu_async.device.held_addresses import HeldAddresses
from npu_async.device.host import Host, Interrupt
from npu_async.device.ops import Op, State
from npu_async.device.stream import Fail, Halt, Stream, StreamWorker
from npu_async.device.task_queue import QueueStatus, TaskQueue
from npu_async.engine.actor import Actor, Signal
from npu_async.errors import (
    BAD_ADDRESS_TEXT,
    FORCE_STOP,
    UCE,
    VECTOR_CORE,
    ErrCode,
    Failure,
    Module,
    force_stop_failure,
)
from npu_async.events.derived import DeviceFailed, Notice
from npu_async.settings.environment import Settings
from npu_async.settings.limits import MILLISECOND

ABORT_TIME = 10 * MILLISECOND
_POOLS = ("normal", "high", "sync", "graph")
_NEVER_REPAIRED = (
    "the page of an earlier UCE was never repaired, and so has faulted again; restart_device "
    "repairs one only if a call has raised over it, and check_uce_in_memory has not returned 1"
)
PhysicalDevice = tuple[str, int]  # a node and a physical id, where ranks choose their own devices


class Abort(Struct):
    """Tells a device to drop all its ops, for `stop_device`. `over` is set when it has."""

    error: DriverError
    over: Signal
    fails: bool


class Refuse(Struct):
    """Tells a device that the library refuses an op which has been launched already."""

    op: Op
    error: DriverError


class Release(Struct):
    """Tells a device that its process has ended."""

    error: DriverError


class _AbortOver(Struct):
    abort: Abort


class Device(Actor):
    """One device, as one process has opened it. The host calls it, and it runs as a task too."""

    def __init__(
        self, host: Host, settings: Settings, allocator: Allocator, may_begin: Callable[[Op], bool]
    ) -> None:
        super().__init__(host.engine, f"rank {host.log.rank} device")
        self.index = allocator.device_index
        self.allocator = allocator
        self.physical_device: PhysicalDevice | None = None
        self.log = host.log
        self.settings = settings
        self._give_faults_a_turn = may_begin
        self.queue = TaskQueue(host.log, self.index, settings.task_queue)
        self.error: DriverError | None = None
        self.stopped: DriverError | None = None  # the stop flag
        self.bad_pages = BadPages(allocator)
        self.op_timeout: int | None = None
        self.streams: dict[int, Stream] = {}
        self.workers: list[StreamWorker] = []  # those that a rebuild has replaced too
        self.foreign_events: dict[Op, None] = {}
        self.external_flags: defaultdict[int, ExternalFlag] = defaultdict(ExternalFlag)
        self._held: HeldAddresses | None = None
        self._host = host
        self._drawn = dict.fromkeys(_POOLS, 0)
        self._add_stream(0, sync_launch=False)

    # The host's side.

    @property
    def is_healthy(self) -> bool:
        """Whether the device has no error, is not stopped, and can launch what is queued."""
        queue = self.queue
        return not (self.error or self.stopped) and queue.is_open and queue.launcher_alive

    @property
    def utilization(self) -> int:
        """The load in percent, at this instant: a stream either has work or it has none."""
        has_work = any(stream.unfinished() for stream in self.streams.values())
        return 100 if has_work else 0

    def note_wait(self, is_of_the_host: bool) -> None:
        """Note a wait of the host or of a stream, by which the allocator tells a script's time."""
        if (lead := self.allocator.lead) is None:
            return
        if is_of_the_host:
            lead.note_host_wait()
        else:
            lead.note_stream_wait()

    def draw_stream(self, pool: str) -> Stream:
        """Return a pool's next stream. Pools go round, so it may have been handed out before."""
        size = self.settings.streams_per_pool
        stream_id = 1 + _POOLS.index(pool) * size + self._drawn[pool] % size
        self._drawn[pool] += 1
        return self.streams.get(stream_id) or self._add_stream(stream_id, pool == "sync")

    def rebuild_streams(self) -> int:
        """Give each stream that uses the task queue a new worker, and return their number.

        The old workers keep running whatever they still hold.
        """
        streams = [stream for stream in self.streams.values() if not stream.sync_launch]
        for stream in streams:
            stream.worker = self._add_worker(stream.id)
            stream.last = None
        return len(streams)

    def check(self, call: str) -> None:
        """Raise the direct form of the driver's error, if it has one."""
        if self.error is not None:
            raise self.failure(self.error, call)

    def failure(self, error: DriverError, call: str) -> Failure:
        """Return what a call raises over a driver error, and note that the process has seen it."""
        self._host.noticed.note(error)
        return error.direct_form(call)

    def admit(self, stream: Stream, name: str) -> bool:
        """Raise what a launch on this stream raises, or return whether it would be queued."""
        if self.queue.enabled and not stream.sync_launch:
            self.queue.check()
            return True
        if self.stopped is not None and stream.id == 0:
            raise force_stop_failure(self.stopped.event)
        self.check(name)
        return False

    def enqueue(self, op: Op, stream: Stream) -> None:
        """Issue an op on a stream, through the task queue unless the stream bypasses it."""
        queue = self.queue
        if op.is_replayed:
            if not self.is_healthy:
                op.end("dropped", self.engine.now(), self.error or self.stopped)
                return
            op.unqueued = True
        elif not self.admit(stream, op.name):
            if problem := op.launch_problem():
                raise Failure(problem, ErrCode.HCCL, Module.DIST, cause=self.log.chain)
            op.unqueued = True
        elif queue.status is QueueStatus.CAN_EXIT:
            op.end("dropped", self.engine.now())
            return
        elif queue.launcher_alive:
            queue.status = QueueStatus.RUN
        op.worker, op.event_timeout = stream.worker, self.settings.event_timeout
        op.op_timeout = self.op_timeout
        stream.last = op
        queue.add(op)
        self.send(op)

    def reach_foreign_event(self, event: Op) -> None:
        """Complete an op that stands for what happens elsewhere, unless a halt has ended it."""
        self.foreign_events.pop(event, None)
        if not event.done:
            event.end("completed", self.engine.now())

    def hold_address(self, block: Block) -> Held:
        """Begin to follow a block whose address a graph has been given."""
        if self._held is None:  # Each watcher slows the allocator down.
            self._held = HeldAddresses()
            self.allocator.watchers.append(self._held.watch)
        return self._held.hold(block)

    def _add_stream(self, stream_id: int, sync_launch: bool) -> Stream:
        stream = self.streams[stream_id] = Stream(
            stream_id, self._add_worker(stream_id), sync_launch
        )
        return stream

    def _add_worker(self, stream_id: int) -> StreamWorker:
        self.workers.append(StreamWorker(self, self.log.rank, stream_id, self._may_begin))
        return self.workers[-1]

    # The task's side.

    def _may_begin(self, op: Op) -> bool:
        """Return whether an op runs, now that its stream has reached it."""
        bad_tensor = op.overrun()
        if self.allocator.outside.unmapped and self.allocator.has_unmapped(op.blocks() or ()):
            bad_tensor = "a tensor whose memory has been unmapped"
        if bad_tensor is not None:
            text = f"EZ9999: {BAD_ADDRESS_TEXT}: {op.name} uses {bad_tensor}."
            self.send(Fail(VECTOR_CORE, text, op.request, reason="bad-address"))
            return False
        if self.bad_pages and op.number and (ranges := self.bad_pages.met_by(op.blocks())):
            notice = self.log.emit(Notice(_NEVER_REPAIRED, device=self.index), op.request)
            self.send(Fail(UCE, f"reason=[{UCE.reason}]", notice, ranges))
            return False
        return self._give_faults_a_turn(op)

    def handle(self, message: object) -> None:
        """Launch an op, or act on a fault, a refusal, a stop or the process's end."""
        match message:
            case Op():
                self._launch(message)
            case Fail():
                self._fail(message)
            case Refuse(op, error) if not op.done:
                self._refuse(op, error)
            case Abort(error, _, fails):
                if not fails:
                    self.error = error
                self._halt("aborted", error)
                self.send_after(ABORT_TIME, _AbortOver(message))
            case _AbortOver(abort):
                if self.error is abort.error:  # else a new fault has spoilt the abort
                    self.error = None
                abort.over.set()
            case Release(error):
                self._halt("aborted", error)
                for actor in (*self.workers, self):
                    actor.close()

    def _launch(self, op: Op) -> None:
        """Hand an op to its stream's worker, or drop it and close the queue if it cannot run."""
        queue, error = self.queue, self.error
        if not op.unqueued and not (queue.is_open and queue.launcher_alive):
            self._drop(op, queue.error)
        elif error is not None:
            self._host.send(Interrupt(lambda: self._host.noticed.note(error)))
            if not op.unqueued:
                queue.close_over(error, op.name)
            self._drop(op, error)
        elif not op.doomed and (problem := op.launch_problem()):
            if not op.unqueued:
                queue.close_untagged(op.name, problem, self.log.chain or op.request)
            self._drop(op, None)
        else:
            assert op.worker is not None
            op.launched = True
            op.worker.send(op)

    def _drop(self, op: Op, error: DriverError | None) -> None:
        op.end("dropped", self.engine.now(), error)

    def _fail(self, failure: Fail) -> None:
        """Enter the error state and halt every stream, unless an earlier error has done so."""
        code = failure.code
        text = " ".join(filter(None, (code.tag or code.reason, failure.cann_text)))
        event = self.log.begin_outage(
            DeviceFailed(code.number, text, failure.reason, device=self.index), failure.cause
        )
        self.bad_pages.add(failure.ranges)
        if self.error is None or self.error.code is FORCE_STOP:
            self.error = DriverError(code, failure.cann_text, event, failure.ranges)
            self._halt("failed", self.error)
        elif self.error.code is code:  # the driver reports the first error, but every address
            self.error.ranges += failure.ranges

    def _refuse(self, op: Op, error: DriverError) -> None:
        """Fail the device over an op that the library has refused after its launch."""
        if op.unqueued:
            self.error = error
        else:
            self.queue.close_untagged(op.name, error.cann_text, error.event)
        self._halt("failed", error)

    def _halt(self, state: State, error: DriverError) -> None:
        """End every op on every stream, and each wait for another process, in that state."""
        for worker in self.workers:
            worker.send(Halt(state, error))
        while self.foreign_events:
            event, _ = self.foreign_events.popitem()
            event.end(state, self.engine.now(), error)
