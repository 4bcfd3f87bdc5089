"""The thread beside the job's store: it matches collectives, keeps the clock and writes the log."""

import contextlib
import math
import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable

import msgspec

from npu_async.dropin.job import post, wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.process_monitor import ROUND_SECONDS, ProcessMonitor, mailbox_of
from npu_async.dropin.job.spec import JobSpec
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import PacedLoop
from npu_async.errors import InputError, say
from npu_async.events.base import FORMAT, Event, RunStart
from npu_async.events.derived import (
    FailedEarly,
    FaultInjected,
    Notice,
    RankDied,
    RunEnd,
    TimeSkipped,
)
from npu_async.events.inputs import FabricHeard, ProcessLost, RunAbort, RunClose
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages, RankLog
from npu_async.events.sinks import FileSink
from npu_async.faults.plan import arming
from npu_async.hccl.fabric import OutageBegan
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job import WIND_DOWN
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import SECOND

SETTINGS_KEY = "settings"
_NOT_YET = 1 << 62  # the clock starts when a device is first used


class Coordinator:
    """One for each job, with a thread of its own.

    The launcher's thread may call the public methods. Reports arrive on the mailbox's thread,
    which only hands them over.
    """

    def __init__(
        self,
        spec: JobSpec,
        listener: socket.socket,
        file: FileSink | None,
        on_event: Callable[[Event], None] = lambda _: None,
    ) -> None:
        self.address = post.address_of(listener)
        self.merger = Merger(file, on_event)
        self.members = Members()
        self.problem: str | None = None  # that ends the job with status 2
        self.on_problem: Callable[[], None] = lambda: None
        self._spec = spec
        self._file = file
        self._store = post.serve(listener)
        self._store.set(SETTINGS_KEY, msgspec.json.encode(spec.settings).decode())
        self._post = post.Post(self.address)
        self._machine = post.this_machine()
        self._attempts: Counter[int] = Counter()
        self._outages: Outages = {}
        self._fired: set[int] = set()
        self._monitor = ProcessMonitor(self._post)
        self._next_round = 0.0
        self._told_of: str | None = None
        self._loop = PacedLoop(_NOT_YET)
        self._loop.submit(self._start)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="npu_async coordinator", daemon=True
        )
        self._thread.start()
        self._post.listen(post.COORDINATOR, self._on_report, self._fail)

    def wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.members.live and self.problem is None and time.monotonic() < deadline:
            time.sleep(0.02)

    def unfired(self) -> tuple[str, ...]:
        faults = enumerate(self._spec.faults)
        return tuple(str(fault) for number, fault in faults if number not in self._fired)

    def close(self, abort: str | None = None, status: int = 0) -> None:
        """Take in what has been sent, and end the log."""
        self._store.add("sure", 0)
        self._post.stop_listening()
        self._loop.submit(lambda: self._guarded(self._finish, abort or self.problem, status))
        self._loop.submit(lambda: self._loop.create_task(self._stop()))
        self._thread.join()
        self._loop.close()
        if self._file is not None:
            with contextlib.suppress(OSError):  # a failed write has been reported
                self._file.close()

    async def _stop(self) -> None:
        await self._engine.close()
        self._loop.stop()

    def _start(self) -> None:
        spec, engine = self._spec, Engine(origin=0)
        engine.on_crash = lambda: self._fail(engine.crash)
        self._engine = engine
        self._journal = Journal(engine.now, self.merger, (), engine.fail)
        self._journal.number_as_process(0)
        algorithms = read_settings(spec.settings.env).algorithms
        self._fabric = FabricServer(engine, self._journal, open_ended(spec.settings), algorithms)
        self._journal.emit(RunStart(FORMAT, spec.seed, spec.settings))
        for fault in spec.faults:
            self._journal.emit(arming(fault))
        self._loop.on_settled = lambda: self._guarded(self._settled)

    def _finish(self, abort: str | None, status: int) -> None:
        self._loop.on_settled = lambda: None
        if abort is not None:
            self._journal.emit(RunAbort(abort))
        for member in self.members:
            self._remove(member, lost=True)
        self._journal.emit(RunClose(status))
        self._journal.emit(RunEnd(self.unfired()))
        self.merger.write_until(math.inf)

    def _guarded(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException | None) -> None:
        if self.problem is not None:
            return
        if isinstance(error, OSError):
            self.problem = f"cannot write the log {self._spec.log}: {error.strerror}"
        elif isinstance(error, InputError):
            self.problem = str(error)
        else:
            self.problem = (
                f"the job's coordinator failed:\n{''.join(traceback.format_exception(error))}"
            )
        self.on_problem()

    def _on_report(self, data: bytes) -> None:
        report = msgspec.msgpack.decode(data, type=wire.Report)
        self._loop.submit(lambda: self._guarded(self._read, report), report.t_ns + 1)

    def _read(self, report: wire.Report) -> None:
        for event in report.events:
            self.merger.info(event)
            if isinstance(event, FaultInjected):
                self._fired.add(event.fault)
        if member := self.members.live.get(report.process_id):
            member.t_ns, member.last_heard, member.status = report.t_ns, time.monotonic(), None
            if any(isinstance(message, wire.ToFabric) for message in report.messages):
                self._heard(member, report.t_ns)
        for message in report.messages:
            match message:
                case wire.Hello():
                    self._welcome(report.process_id, message)
                case wire.Note(rank, text):
                    self._journal.emit(Notice(text, rank=rank))
                case wire.Exited(rank, status, lived_seconds):
                    now = self.members.exited[rank] = time.monotonic()
                    if status and self.members.welcomed.get(rank, -math.inf) < now - lived_seconds:
                        self._journal.emit(FailedEarly(status, rank=rank))
                case wire.AskUsage(mailbox, node):
                    asked = [each for each in self.members if each.node == node]
                    self._post.send(mailbox, len(asked))
                    self._post.flush()  # so that it comes before any answer
                    for each in asked:
                        each.outbox.append(message)
                case wire.Abort(text):
                    self._fail(InputError(text))
                case _ if member is not None and member.left is None:
                    self._hear(member, message)

    def _hear(self, member: Member, message: wire.ToCoordinator) -> None:
        match message:
            case wire.Status():
                member.status = message
            case wire.Outage(rank, event):
                self._spread_outage(member, rank, event)
            case wire.InGroup():
                self.members.join_group(member, message)
            case wire.DumpSignal():
                for each in self.members:
                    each.outbox.append(message)
            case wire.Goodbye(lost):
                self._remove(member, lost)
            case _ if isinstance(message, wire.ToFabric):
                self._fabric.take(member, message)

    def _welcome(self, process_id: int, hello: wire.Hello) -> None:
        loop, spec = self._loop, self._spec
        if loop.origin == _NOT_YET:
            loop.origin = time.monotonic_ns()
            self._journal.set_wall_origin(loop.origin)
        attempt = self._attempts[hello.rank]
        self._attempts[hello.rank] += 1
        self.members.welcomed[hello.rank] = time.monotonic()
        for earlier in self.members:
            if earlier.log.rank == hello.rank:  # or its end might be logged after the recovery
                self._monitor.report_if_gone(earlier.process_id)
        log = RankLog(self._journal, self._outages, hello.rank, attempt, 0, lambda _: None)
        if process_id not in self.members.live:
            is_remote = hello.machine != self._machine
            self.members.live[process_id] = Member(
                process_id, log, is_remote, hello.node, t_ns=loop.now_ns
            )
            if is_remote:
                self._post.send(mailbox_of(hello.node, hello.machine), (process_id, hello.pid))
            else:
                self._monitor.watch(process_id, hello.pid)
        member = self.members.live[process_id]
        member.log = log
        faults, outages = list(map(str, spec.faults)), dict(self._outages)
        clock = (self._machine, loop.origin, loop.skipped)
        welcome = wire.Welcome(attempt, *clock, spec.settings, spec.seed, faults, outages)
        self._post.send(f"welcome/{process_id}", wire.Letter(loop.now_ns, [welcome]))

    def _spread_outage(self, sender: Member, rank: int, event: Event | None) -> None:
        if event is None:
            self._outages.pop(rank, None)
        else:
            self._outages[rank] = event
            self._fabric.deliver(OutageBegan(rank))
        for member in self.members:
            if member is not sender:
                member.outbox.append(wire.Outage(rank, event))

    def _heard(self, member: Member, sent_ns: int) -> None:
        self._journal.emit(FabricHeard(sent_ns, rank=member.log.rank, attempt=member.log.attempt))

    def _remove(self, member: Member, lost: bool) -> None:
        self.members.remove(member)
        self._heard(member, self._loop.now_ns + WIND_DOWN)  # its last messages are implied
        self._fabric.hang_up(member)
        if lost:
            rank, attempt = member.log.rank, member.log.attempt
            gone = self._journal.emit(ProcessLost(rank=rank, attempt=attempt))
            died = RankDied("lost", RankDied.LOST, rank=rank, attempt=attempt)
            outage = self._journal.emit(died, gone)._reference()
            if not self.members.is_succeeded(member):
                self._spread_outage(member, rank, outage)

    def _settled(self) -> None:
        self._fabric.report_meetings()
        self._skip_if_blocked()
        for member in self.members:
            if member.outbox:
                letter, member.outbox = wire.Letter(self._loop.now_ns, member.outbox), []
                member.letters += 1
                self._post.send(f"to/{member.process_id}", letter)
        if time.monotonic() >= self._next_round:
            self._next_round = time.monotonic() + ROUND_SECONDS
            self._look_for_the_lost()
            clocks = (member.t_ns for member in self.members if member.is_fresh)
            self.merger.write_until(min((self._loop.now_ns, *clocks)))

    def _look_for_the_lost(self) -> None:
        self._monitor.look()
        for member in self.members:
            if member.is_out_of_reach:
                self._post.send(
                    post.COORDINATOR, wire.Report(member.process_id, 0, [], [wire.Goodbye(True)])
                )

    def _skip_if_blocked(self) -> None:
        loop, seconds = self._loop, self._spec.skip_after
        blocked = None if seconds is None else self.members.all_blocked(seconds)
        if blocked is None:
            return
        deadlines = (loop.next_deadline(), *(status.deadline for status in blocked))
        due = min((deadline for deadline in deadlines if deadline is not None), default=None)
        if due is None:
            waits = "; ".join(dict.fromkeys(wait for status in blocked for wait in status.waits))
            if waits and waits != self._told_of:
                self._told_of = waits
                say(f"every rank is blocked and no timer is set, so this may never end: {waits}")
        elif (gap := due - loop.wall_ns()) > 0:
            self._journal.emit(TimeSkipped(gap))
            loop.skipped += gap
            for member in self.members:
                member.outbox.append(wire.Skip(loop.skipped))
            if gap > SECOND:
                say(
                    f"every rank was blocked for {seconds:g} s, so the clock skips "
                    f"{gap / SECOND:,.0f} s to the next timer (see --skip-after and --real-time)"
                )
