"""What runs on the coordinator's loop: the job's parts, and the way of each message to them."""

import math
import socket
import time

import anyio
import msgspec

from npu_async.checks.damage.messages import DamageLeft
from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.failures import Failures
from npu_async.dropin.job.limit_log import LimitLog
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.nodes import Nodes
from npu_async.dropin.job.problem import FirstProblem
from npu_async.dropin.job.questions import Questions
from npu_async.dropin.job.refolding import Refolding
from npu_async.dropin.job.reports import Reports
from npu_async.dropin.job.rest import JobRest
from npu_async.dropin.job.roster import Roster
from npu_async.dropin.job.server import Peer, Server
from npu_async.dropin.job.skipping import Skipper
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.job.state_checks import StateChecks
from npu_async.engine.engine import Engine
from npu_async.engine.paced_loop import PacedLoop
from npu_async.errors import InputError
from npu_async.events.base import run_start
from npu_async.events.derived import Notice, RunEnd, StandInRead
from npu_async.events.inputs import RunAbort, RunClose
from npu_async.events.journal import Journal
from npu_async.faults.fault import any_is_a_failure
from npu_async.faults.plan import arming

_ROUND_SECONDS = 0.1  # between two rounds of what is too costly to do whenever the loop settles


class JobService:
    """Hands each message to the part that it concerns, and sends the answers once all has settled.

    It is made and used on the coordinator's loop.
    """

    def __init__(
        self, spec: JobSpec, loop: PacedLoop, merger: Merger, problem: FirstProblem
    ) -> None:
        self._spec = spec
        self._loop = loop
        self._merger = merger
        self._problem = problem
        self._engine = engine = Engine(problem.note, origin=0)
        self._journal = journal = Journal(engine.now, merger, (), engine.fail)
        journal.number_as_process(0)
        self.server = Server(self._receive)
        self.members = members = Members(spec.settings.fold)
        self.refolding = refolding = Refolding(spec, journal)
        self.limit_log = limit_log = LimitLog(spec.limits, journal)
        self._nodes = nodes = Nodes()
        self._questions = Questions(members)
        self._state_checks = StateChecks(spec.unchecked)
        self._fabric = fabric = FabricServer(engine, journal, spec.settings)
        self.roster = Roster(spec, loop, journal, members, fabric)
        self._failures = Failures(journal, self.roster.worlds)
        self._reports = Reports(
            merger, members, self.roster, fabric, self._state_checks, limit_log, refolding
        )
        self._skipper = Skipper(spec.limits, loop, journal, members, nodes, limit_log)
        self._rest = JobRest(loop, members, nodes, self._skipper, limit_log)
        self._serving = anyio.CancelScope()
        self._awaiting_stacks: list[Peer] = []
        self._next_round = 0.0
        self._has_log_ended = False

    async def serve(self, listener: socket.socket) -> None:
        """Begin the log, and serve the job's connections until `stop`."""
        spec, engine, problem = self._spec, self._engine, self._problem
        self._journal.emit(run_start(spec.seed, spec.settings, spec.limits))
        for fault in spec.faults:
            self._journal.emit(arming(fault))
        with self._serving:
            try:
                await self.server.serve(listener)
            except Exception as error:
                problem.note(error)
                await anyio.sleep_forever()
        await engine.close()

    def on_settled(self) -> None:
        """Act on all that has come in since the loop last settled, until the log has ended."""
        if not self._has_log_ended:
            self._problem.guard(self._act_once_settled)

    def end_log(self, abort: str | None, status: int) -> None:
        """Remove the processes that are left, judge the job's state, and write the last events."""
        self._has_log_ended = True
        self._skipper.end_skip()
        if abort is not None:
            self._journal.emit(RunAbort(abort))
        for member in self.members:
            self.roster.remove(member)
        is_checked = any_is_a_failure(self._spec.faults)
        checks = self._state_checks.conclude(not status) if is_checked else {}
        self._journal.emit(RunClose(status, checks.pop(0, None), checks))
        self._journal.emit(RunEnd(self.unfired()))
        self._merger.write_until(math.inf)

    def stop(self) -> None:
        self._serving.cancel()

    def unfired(self) -> tuple[str, ...]:
        """Return the faults that no process has injected."""
        faults = enumerate(self._spec.faults)
        return tuple(str(fault) for number, fault in faults if number not in self._reports.fired)

    def _receive(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        """Queue a message. A member's report waits until this clock has passed the member's."""
        report = message.report if isinstance(message, wire.Goodbye) else message
        is_member = peer in self.members.live  # no one else may move the clock
        not_before = report.t_ns + 1 if isinstance(report, wire.Report) and is_member else 0
        self._loop.submit(lambda: self._problem.guard(self._dispatch, peer, message), not_before)

    def _dispatch(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        """Act on a peer's message, or with None on the end of its connection."""
        member = self.members.live.get(peer)
        match message:
            case None if member:
                self.roster.remove(member)
            case wire.Report() if member:
                try:
                    self._reports.read(member, message)
                except (msgspec.DecodeError, ValueError):
                    peer.close()
            case wire.Goodbye() if member:
                self._let_leave(member, message)
            case wire.Hello():
                peer.send(self.roster.welcome(peer, message, list(self._questions.claimed)))
            case wire.AskOthers(device) if member:
                peer.send(self.members.others_on(member, device))
            case wire.StateNews(DamageLeft() as news, world):  # from a forked child
                self._state_checks.of(world).note_exits(news)
                peer.send(None)
            case wire.AskSettings():
                peer.send(self._spec.settings)
            case wire.Note(rank, text, origin):
                world = 0 if origin is None else self.roster.worlds.of_a_helper(origin).number
                self._journal.emit(Notice(text, rank=rank, world=world))
                peer.send(None)
            case wire.ReadStandIn(rank, source, within):
                self._journal.emit(StandInRead(source, within, rank=rank))
                peer.send(None)
            case wire.Exited():
                self._failures.note_exit(message)
                peer.send(None)
            case wire.Raised():
                self._failures.note_exception(message)
                peer.send(None)
            case wire.FoldNodes() | wire.Refold() | wire.Unfoldable():
                self.refolding.hear(message)
            case wire.TimedOut():
                self._nodes.ask_for_stacks()
                self._awaiting_stacks.append(peer)
            case wire.KeepsTime(node):
                self._nodes.admit(peer, node, self._loop.skipped)
            case wire.EndJob(why) if member or peer in self._nodes:
                self._problem.note(InputError(why))
            case _ if peer in self._nodes:
                self._hear_timekeeper(peer, message)
            case _:
                self._questions.answer(peer, message)

    def _let_leave(self, member: Member, goodbye: wire.Goodbye) -> None:
        self._reports.read(member, goodbye.report)
        member.has_ended = True
        self.roster.remove(member)
        if goodbye.awaits_rest and self._reports.fired:
            self._rest.let_leave_at_rest(member.peer, member.log)
        else:
            member.peer.send(None)

    def _hear_timekeeper(self, peer: Peer, message: wire.ToCoordinator | None) -> None:
        if isinstance(message, wire.Stood):
            near = (member for member in self.members if member.host == self._nodes.host(peer))
            self._failures.note_stacks(near, message.processes)
        if isinstance(message, wire.Look | wire.Stood):
            self._nodes.hear(peer, message)
        elif message is None:
            self._nodes.remove(peer)

    def _act_once_settled(self) -> None:
        """Decide whether the job is at rest, and send each member what has gathered for it."""
        is_round = time.monotonic() >= self._next_round
        self._fabric.report_attendance(in_full=is_round)
        if self._awaiting_stacks and not self._nodes.are_busy:
            self._awaiting_stacks.pop().send(None)
        if not self._awaiting_stacks:
            claimed = self._questions.claimed
            is_disturbed = bool(self.roster.has_outages or claimed - self._reports.fired)
            self._rest.update(is_disturbed, list(claimed))
        for member in self.members:
            if member.outbox:
                member.send_letter(self._loop.now_ns)
        if is_round:
            self._next_round = time.monotonic() + _ROUND_SECONDS
            self._give_up_on_silent_nodes()
            self._write_log()

    def _give_up_on_silent_nodes(self) -> None:
        for member in self.members:
            if member.is_out_of_reach:
                self.limit_log.note("node_silence", "it counts as lost", member.log)
                self._nodes.give_up_on(member)
                member.peer.close()

    def _write_log(self) -> None:
        """Write the events that are older than any that a process may still send."""
        skip = self._skipper.skip
        clocks = [member.t_ns for member in self.members if member.is_fresh]
        clocks.append(skip.t_ns if skip else self._loop.now_ns)
        self._merger.write_until(min(clocks))
