"""Reads the batches of events and messages that the job's processes send."""

import time

from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.limit_log import LimitLog
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.merge import Merger
from npu_async.dropin.job.refolding import Refolding
from npu_async.dropin.job.roster import Roster
from npu_async.dropin.job.state_checks import StateChecks
from npu_async.events.base import Event
from npu_async.events.derived import DeviceReleased, FaultInjected, RankDied
from npu_async.events.inputs import Call, NewGroup, Threads
from npu_async.faults.fault import SLOWDOWNS
from npu_async.hccl.fabric import DumpSignal


class Reports:
    """Passes a report's events on to the log, and its messages to the parts that they concern."""

    def __init__(
        self,
        merger: Merger,
        members: Members,
        roster: Roster,
        fabric: FabricServer,
        state_checks: StateChecks,
        limit_log: LimitLog,
        refolding: Refolding,
    ) -> None:
        self.fired: set[int] = set()  # the numbers of the faults that have been injected
        self._merger = merger
        self._members = members
        self._roster = roster
        self._fabric = fabric
        self._state_checks = state_checks
        self._limit_log = limit_log
        self._refolding = refolding

    def read(self, member: Member, report: wire.Report) -> None:
        member.t_ns = report.t_ns
        member.last_heard = time.monotonic()
        member.status = None
        for event in report.events:
            self._read_event(member, event)
        if any(type(message) is wire.Encoded for message in report.messages):
            self._roster.log_heard(member, report.t_ns)
        for message in report.messages:
            self._read_message(member, message)

    def _read_event(self, member: Member, event: Event) -> None:
        self._merger.info(event)
        self._refolding.see(event)
        if isinstance(event, Call) and type(event) is not Threads:
            member.last_call = member.last_heard
        if type(event) is FaultInjected:
            self.fired.add(event.fault)
            if event.kind not in SLOWDOWNS:
                self._state_checks.note_fault()
        elif type(event) is NewGroup:
            self._members.join_group(member, event)
        elif type(event) in (DeviceReleased, RankDied):
            member.has_ended = True

    def _read_message(self, member: Member, message: wire.FromProcess) -> None:
        match message:
            case wire.ProcessStatus():
                member.status = message
            case wire.Encoded():
                if type(self._fabric.take(member, message)) is DumpSignal:
                    for partner in member.world.live_beside(None):
                        partner.outbox.append(message)
            case wire.Arrived():
                self._fabric.note_arrival(member, message)
            case wire.Reached(limit, decided):
                self._limit_log.note(limit, decided, member.log)
            case wire.StateNews(news):
                log = member.log
                self._state_checks.of(log.world).see(log.rank, log.attempt, news)
            case wire.Outage(rank, outage, world) if world == member.world.number:
                self._roster.spread_outage(member, rank, outage)
            case wire.Holds(nbytes):
                self._members.note_holds(member, nbytes)
            case wire.Usage(uses) if member.usage_askers:
                member.usage_askers.pop(0).send(uses)
