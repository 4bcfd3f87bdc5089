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

from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.state.restores import StateCheck
from npu_async.dropin.clock.library import keep_real_time
from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.failures import Failures
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.nodes import Nodes
from npu_async.dropin.job.questions import Questions
from npu_async.dropin.job.rest import JobRest
from npu_async.dropin.job.server import Peer, Server
from npu_async.dropin.job.skipping import Skipping
from npu_async.dropin.job.spec import JobSpec
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import PacedLoop, clock_identity
from npu_async.errors import InputError
from npu_async.events.base import Event, run_start
from npu_async.events.derived import (
    DeviceReleased,
    FaultInjected,
    LimitReached,
    Notice,
    RankDied,
    RunEnd,
)
from npu_async.events.inputs import (
    Call,
    FabricHeard,
    NewGroup,
    ProcessLost,
    RunAbort,
    RunClose,
    Threads,
)
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages, RankLog
from npu_async.events.sinks import FileSink
from npu_async.faults.plan import arming
from npu_async.hccl.fabric import DumpSignal, OutageBegan
from npu_async.hccl.topology import open_ended
from npu_async.runtime.job import WIND_DOWN
from npu_async.settings.environment import read_settings

_ROUND_SECONDS = 0.1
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
        self._nodes = Nodes()
        self._awaiting_stacks: list[Peer] = []
        self._process_ids = itertools.count(1)
        self._attempts: Counter[int] = Counter()
        self._outages: Outages = {}
        self._state_check = StateCheck(spec.unchecked)
        self._fired: set[int] = set()
        self._next_round = 0.0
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
        if seconds and self.members.live and self.problem is None:
            decided = "the job ended while some of its processes still ran"
            self._loop.submit(lambda: self._guarded(self._note_limit, "others_end", decided))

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

        keep_real_time()
        with contextlib.closing(self._loop):
            self._loop.run_until_complete(serve())

    def _start(self) -> None:
        spec, engine = self._spec, Engine(origin=0)
        engine.on_crash = lambda: self._fail(engine.crash)
        self._engine = engine
        self._journal = Journal(engine.now, self.merger, (), engine.fail)
        self._journal.number_as_process(0)
        loop, members, nodes = self._loop, self.members, self._nodes
        self._failures = Failures(self._journal, members)
        self._skipping = Skipping(
            spec.limits, loop, self._journal, members, nodes, self._note_limit
        )
        self._rest = JobRest(loop, members, nodes, self._skipping, self._note_limit)
        algorithms = read_settings(spec.settings.env).algorithms
        self._fabric = FabricServer(engine, self._journal, open_ended(spec.settings), algorithms)
        self._journal.emit(run_start(spec.seed, spec.settings, spec.limits))
        for fault in spec.faults:
            self._journal.emit(arming(fault))
        self._loop.on_settled = lambda: self._guarded(self._settled)

    def _finish(self, abort: str | None, status: int) -> None:
        self._loop.on_settled = lambda: None
        self._skipping.end_skip()
        if abort is not None:
            self._journal.emit(RunAbort(abort))
        for member in self.members:
            self._remove(member)
        checks = self._state_check.conclude(not status) if self._spec.faults else None
        self._journal.emit(RunClose(status, checks))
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
                    self._rest.let_leave_at_rest(peer, member.log.rank)
                else:
                    peer.send(None)
            case wire.Hello():
                peer.send(self._welcome(peer, message))
            case wire.AskOthers(device) if member:
                peer.send(self.members.others(member, device))
            case wire.StateNews(DamageLeft() as news):  # from a forked child
                self._state_check.note_exits(news)
                peer.send(None)
            case wire.AskSettings():
                peer.send(self._spec.settings)
            case wire.Note(rank, text):
                self._journal.emit(Notice(text, rank=rank))
                peer.send(None)
            case wire.Exited():
                self._failures.note_exit(message)
                peer.send(None)
            case wire.Raised():
                self._failures.note_exception(message)
                peer.send(None)
            case wire.TimedOut():
                self._nodes.ask_for_stacks()
                self._awaiting_stacks.append(peer)
            case wire.KeepsTime(node):
                self._nodes.admit(peer, node, self._loop.skipped)
            case wire.EndJob(why) if member or peer in self._nodes:
                self._fail(InputError(why))
            case _ if peer in self._nodes:
                self._hear_timekeeper(peer, message)
            case _:
                self._questions.answer(peer, message)

    def _hear_timekeeper(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        if isinstance(message, wire.Stood):
            near = (member for member in self.members if member.host == self._nodes.host(peer))
            self._failures.note_stacks(near, message.processes)
        if isinstance(message, wire.Look | wire.Stood):
            self._nodes.hear(peer, message)
        elif message is None:
            self._nodes.remove(peer)

    def _read(self, member: Member, report: wire.Report) -> None:
        now = time.monotonic()
        for event in report.events:
            self.merger.info(event)
            if isinstance(event, Call) and type(event) is not Threads:
                member.last_call = now
            if type(event) is FaultInjected:
                self._fired.add(event.fault)
                self._state_check.note_fault()
            elif type(event) is NewGroup:
                self.members.join_group(member, event)
            elif type(event) in (DeviceReleased, RankDied):
                member.has_ended = True
        member.t_ns, member.last_heard, member.status = report.t_ns, now, None
        if any(type(message) is wire.Encoded for message in report.messages):
            self._heard(member, report.t_ns)
        for message in report.messages:
            match message:
                case wire.Status():
                    member.status = message
                case wire.Reached(limit, decided):
                    self._note_limit(limit, decided, member.log.rank)
                case wire.StateNews(news):
                    self._state_check.see(member.log.rank, member.log.attempt, news)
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
            hello.pid,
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
        if self._awaiting_stacks and not self._nodes.are_busy:
            self._awaiting_stacks.pop().send(None)
        if not self._awaiting_stacks:
            claimed = self._questions.claimed
            self._rest.update(bool(self._outages or claimed - self._fired), list(claimed))
        for member in self.members:
            if member.outbox:
                letter, member.outbox = wire.Letter(self._loop.now_ns, member.outbox), []
                member.letters += 1
                member.peer.send(letter, is_answer=False)
            if is_round and member.is_out_of_reach:
                self._note_limit("node_silence", "it counts as lost", member.log.rank)
                self._nodes.give_up_on(member)
                member.peer.close()
        if is_round:
            self._next_round = time.monotonic() + _ROUND_SECONDS
            clocks = (member.t_ns for member in self.members if member.is_fresh)
            skip = self._skipping.skip
            self.merger.write_until(min((skip.t_ns if skip else self._loop.now_ns, *clocks)))
