"""The job's own thread: it matches collectives, keeps the clock and writes the log."""

import contextlib
import itertools
import math
import os
import socket
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable

import anyio
import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.questions import Questions
from npu_async.dropin.job.rest import JobRest
from npu_async.dropin.job.server import Peer, Server
from npu_async.dropin.job.spec import JobSpec
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import PacedLoop, clock_identity
from npu_async.errors import InputError, say
from npu_async.events.base import FORMAT, Event, RunStart
from npu_async.events.derived import (
    DeviceReleased,
    FailedEarly,
    FaultInjected,
    LimitReached,
    Notice,
    RankDied,
    RankFailed,
    RunEnd,
    TimeSkipped,
)
from npu_async.events.inputs import FabricHeard, NewGroup, ProcessLost, RunAbort, RunClose
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages, RankLog
from npu_async.events.sinks import FileSink
from npu_async.faults.plan import arming
from npu_async.hccl.fabric import DumpSignal, OutageBegan
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job import WIND_DOWN
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import SECOND

_ROUND_SECONDS = 0.1
_SOON = SECOND // 20
_NOT_YET = 1 << 62  # the clock starts when a device is first used


class Coordinator:
    """One for each job, with a thread of its own.

    The launcher's thread may call the public methods. All else runs on its own loop.
    """

    def __init__(
        self,
        spec: JobSpec,
        listener: socket.socket,
        file: FileSink | None,
        on_event: Callable[[Event], None] = lambda _: None,
    ) -> None:
        self.merger = Merger(file, on_event)
        self.members = Members()
        self.problem: str | None = None  # that ends the job with status 2
        self.on_problem: Callable[[], None] = lambda: None
        self._spec = spec
        self._file = file
        self._server = Server(self._on_message)
        self._questions = Questions(self.members)
        self._rest = JobRest(self.members)
        self._process_ids = itertools.count(1)
        self._attempts: Counter[int] = Counter()
        self._outages: Outages = {}
        self._fired: set[int] = set()
        self._next_round = 0.0
        self._may_skip = False
        self._told_of: str | None = None
        self._loop = PacedLoop(_NOT_YET)
        self._thread = threading.Thread(
            target=self._run, args=(listener,), name="npu_async coordinator", daemon=True
        )
        self._thread.start()
        os.register_at_fork(after_in_child=self._server.disown)

    def wait_until_empty(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.members.live and self.problem is None and time.monotonic() < deadline:
            time.sleep(0.02)

    def unfired(self) -> tuple[str, ...]:
        faults = enumerate(self._spec.faults)
        return tuple(str(fault) for number, fault in faults if number not in self._fired)

    def close(self, abort: str | None = None, status: int = 0) -> None:
        """Take in what has been sent, and end the log."""
        deadline = time.monotonic() + self._spec.limits.last_messages
        while self._server.peers and time.monotonic() < deadline:
            time.sleep(0.005)
        self._loop.submit(lambda: self._guarded(self._finish, abort or self.problem, status))
        self._loop.submit(lambda: self._serving.cancel())
        self._thread.join()
        if self._file is not None:
            with contextlib.suppress(OSError):  # a failed write has been reported
                self._file.close()

    def _run(self, listener: socket.socket) -> None:
        async def serve() -> None:
            self._start()
            with anyio.CancelScope() as self._serving:
                try:
                    await self._server.serve(listener)
                except Exception as error:
                    self._fail(error)
                    await anyio.sleep_forever()
            await self._engine.close()

        with contextlib.closing(self._loop):
            self._loop.run_until_complete(serve())

    def _start(self) -> None:
        spec, engine = self._spec, Engine(origin=0)
        engine.on_crash = lambda: self._fail(engine.crash)
        self._engine = engine
        self._journal = Journal(engine.now, self.merger, (), engine.fail)
        self._journal.number_as_process(0)
        algorithms = read_settings(spec.settings.env).algorithms
        self._fabric = FabricServer(engine, self._journal, open_ended(spec.settings), algorithms)
        self._journal.emit(RunStart(FORMAT, spec.seed, spec.settings, spec.limits))
        for fault in spec.faults:
            self._journal.emit(arming(fault))
        self._loop.on_settled = lambda: self._guarded(self._settled)

    def _finish(self, abort: str | None, status: int) -> None:
        self._loop.on_settled = lambda: None
        if abort is not None:
            self._journal.emit(RunAbort(abort))
        for member in self.members:
            self._remove(member)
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
        if isinstance(error, OSError) and error.filename is not None:
            self.problem = f"cannot write the log {self._spec.log}: {error.strerror}"
        elif isinstance(error, InputError):
            self.problem = str(error)
        else:
            self.problem = (
                f"the job's coordinator failed:\n{''.join(traceback.format_exception(error))}"
            )
        self.on_problem()

    def _on_message(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        report = message.report if isinstance(message, wire.Goodbye) else message
        is_member = peer in self.members.live  # no one else may move the clock
        not_before = report.t_ns + 1 if isinstance(report, wire.Report) and is_member else 0
        self._loop.submit(lambda: self._guarded(self._take, peer, message), not_before)

    def _take(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        member = self.members.live.get(peer)
        match message:
            case None if member:
                self._remove(member)
            case wire.Report() if member:
                try:
                    self._read(member, message)
                except (msgspec.DecodeError, ValueError):
                    peer.close()
            case wire.Goodbye(report, awaits_rest) if member:
                self._read(member, report)
                member.has_ended = True
                self._remove(member)
                if awaits_rest and self._fired:
                    self._rest.let_leave_at_rest(peer)
                else:
                    peer.send(None)
            case wire.Hello():
                peer.send(self._welcome(peer, message))
            case wire.AskOthers(device) if member:
                peer.send(self.members.others(member, device))
            case wire.AskSettings():
                peer.send(self._spec.settings)
            case wire.Note(rank, text):
                self._journal.emit(Notice(text, rank=rank))
                peer.send(None)
            case wire.Exited():
                self._note_exit(message)
                peer.send(None)
            case wire.EndJob(why) if member:
                self._fail(InputError(why))
            case _:
                self._questions.answer(peer, message)

    def _note_exit(self, exited: wire.Exited) -> None:
        rank, now = exited.rank, time.monotonic()
        if exited.error is not None:
            if all(member.log.rank != rank for member in self.members):  # or it is a rank's child
                self._journal.emit(FailedEarly(1, exited.error, exited.source, rank=rank))
            return
        self.members.exited[rank] = now
        is_early = self.members.welcomed.get(rank, -math.inf) < now - exited.lived_seconds
        if exited.status:
            self._journal.emit((FailedEarly if is_early else RankFailed)(exited.status, rank=rank))

    def _read(self, member: Member, report: wire.Report) -> None:
        for event in report.events:
            self.merger.info(event)
            if type(event) is FaultInjected:
                self._fired.add(event.fault)
            elif type(event) is NewGroup:
                self.members.join_group(member, event)
            elif type(event) in (DeviceReleased, RankDied):
                member.has_ended = True
        member.t_ns, member.last_heard, member.status = report.t_ns, time.monotonic(), None
        if any(type(message) is wire.Encoded for message in report.messages):
            self._heard(member, report.t_ns)
        for message in report.messages:
            match message:
                case wire.Status():
                    member.status = message
                    self._may_skip |= (message.blocked_for or -1) >= (self._spec.skip_after or 0)
                case wire.Reached(limit, decided):
                    self._note_limit(limit, decided, member.log.rank)
                case wire.Arrived():
                    self._fabric.note_arrival(member, message)
                case wire.Outage(rank, outage):
                    self._spread_outage(member, rank, outage)
                case wire.Holds(nbytes):
                    self.members.note_holds(member, nbytes)
                case wire.Usage(uses) if member.usage_askers:
                    member.usage_askers.pop(0).send(uses)
                case wire.Encoded() if type(self._fabric.take(member, message)) is DumpSignal:
                    for each in self.members:
                        each.outbox.append(message)

    def _note_limit(self, limit: str, decided: str, rank: int | None = None) -> None:
        seconds = getattr(self._spec.limits, limit)
        self._journal.emit(LimitReached(limit, seconds, decided, rank=rank))

    def _welcome(self, peer: Peer, hello: wire.Hello) -> wire.Welcome:
        loop, spec = self._loop, self._spec
        if loop.origin == _NOT_YET:
            loop.origin = time.monotonic_ns()
            self._journal.set_wall_origin(loop.origin)
        attempt = self._attempts[hello.rank]
        self._attempts[hello.rank] += 1
        self.members.welcomed[hello.rank] = time.monotonic()
        log = RankLog(self._journal, self._outages, hello.rank, attempt, 0, lambda _: None)
        is_remote = hello.clock != clock_identity()
        member = self.members.live[peer] = self.members.live.get(peer) or Member(
            peer,
            next(self._process_ids),
            log,
            is_remote,
            hello.node,
            hello.machine,
            t_ns=loop.now_ns,
        )
        member.log = log
        origin = None if is_remote else loop.origin
        return wire.Welcome(
            member.process_id,
            attempt,
            loop.now_ns,
            origin,
            loop.skipped,
            spec.settings,
            spec.seed,
            list(map(str, spec.faults)),
            self._outages,
            list(self._questions.claimed),
            spec.skip_after,
        )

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

    def _remove(self, member: Member) -> None:
        self.members.remove(member)
        self._heard(member, self._loop.now_ns + WIND_DOWN)  # its last messages are implied
        self._fabric.hang_up(member)
        rank, attempt = member.log.rank, member.log.attempt
        if member.has_ended:
            return
        if member.status is not None and member.status.may_end:
            self._journal.emit(DeviceReleased(rank=rank, attempt=attempt))
        else:
            gone = self._journal.emit(ProcessLost(rank=rank, attempt=attempt))
            died = RankDied("lost", RankDied.LOST, rank=rank, attempt=attempt)
            outage = self._journal.emit(died, gone)._reference()
            if not self.members.has_successor(member):
                self._spread_outage(member, rank, outage)

    def _settled(self) -> None:
        is_round = time.monotonic() >= self._next_round
        self._fabric.report_meetings(in_full=is_round)
        if self._may_skip:
            self._may_skip = False
            self._skip_if_blocked()
        if self._spec.faults:
            claimed, due = self._questions.claimed, self._loop.next_deadline()
            is_busy = due is not None and due < self._loop.now_ns + _SOON
            self._rest.answer(is_busy, bool(self._outages or claimed - self._fired), list(claimed))
        for member in self.members:
            if member.outbox:
                letter, member.outbox = wire.Letter(self._loop.now_ns, member.outbox), []
                member.letters += 1
                member.peer.send(letter, is_answer=False)
            if is_round and member.is_out_of_reach:
                member.peer.close()
        if is_round:
            self._next_round = time.monotonic() + _ROUND_SECONDS
            clocks = (member.t_ns for member in self.members if member.is_fresh)
            self.merger.write_until(min((self._loop.now_ns, *clocks)))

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
