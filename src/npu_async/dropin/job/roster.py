"""How processes join the job and leave it, and which ranks are out of service meanwhile."""

import itertools
import time
from collections import Counter

from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.members import Member, Members
from npu_async.dropin.job.server import Peer
from npu_async.dropin.job.spec import JobSpec
from npu_async.engine.paced_loop import PacedLoop, clock_identity
from npu_async.events.base import Event
from npu_async.events.derived import DeviceReleased, RankDied
from npu_async.events.inputs import FabricHeard, ProcessLost
from npu_async.events.journal import Journal
from npu_async.events.rank_log import Outages, RankLog
from npu_async.hccl.fabric import OutageBegan
from npu_async.runtime.job import WIND_DOWN

NOT_STARTED = 1 << 62  # the origin of the job's clock, until a device is first used


class Roster:
    """Admits and removes the job's members, and tells each of the others' outages."""

    def __init__(
        self,
        spec: JobSpec,
        loop: PacedLoop,
        journal: Journal,
        members: Members,
        fabric: FabricServer,
    ) -> None:
        self.outages: Outages = {}
        self.is_dismissed = False  # The launcher sets this, before it kills a job that is done.
        self._spec = spec
        self._loop = loop
        self._journal = journal
        self._members = members
        self._fabric = fabric
        self._process_ids = itertools.count(1)
        self._attempts: Counter[int] = Counter()  # by rank

    def welcome(self, peer: Peer, hello: wire.Hello, claimed_faults: list[int]) -> wire.Welcome:
        """Admit a process as its rank's next attempt, and return what it must know of the job."""
        loop, spec = self._loop, self._spec
        if loop.origin == NOT_STARTED:
            loop.origin = time.monotonic_ns()
            self._journal.set_wall_origin(loop.origin)
        member = self._admit(peer, hello)
        return wire.Welcome(
            process_id=member.process_id,
            attempt=member.log.attempt,
            t_ns=loop.now_ns,
            origin=None if member.is_remote else loop.origin,
            skipped=loop.skipped,
            settings=spec.settings,
            seed=spec.seed,
            faults=list(map(str, spec.faults)),
            outages=self.outages,
            fired=claimed_faults,
        )

    def remove(self, member: Member) -> None:
        """Take a process out of the job. Unless its end was a normal one, it counts as lost."""
        self._members.remove(member)
        self.log_heard(member, self._loop.now_ns + WIND_DOWN)  # its last messages are implied
        self._fabric.hang_up(member)
        if member.has_ended:
            return
        rank, attempt = member.log.rank, member.log.attempt
        if self.is_dismissed or (member.status is not None and member.status.may_end):
            self._journal.emit(DeviceReleased(rank=rank, attempt=attempt))
            return
        gone = self._journal.emit(ProcessLost(rank=rank, attempt=attempt))
        died = RankDied("lost", RankDied.LOST, rank=rank, attempt=attempt)
        outage = self._journal.emit(died, gone)._reference()
        if not self._members.has_successor(member):
            self.spread_outage(member, rank, outage)

    def spread_outage(self, sender: Member, rank: int, event: Event | None) -> None:
        """Tell the fabric and the other members of a rank's outage, or with None of its end."""
        if event is None:
            self.outages.pop(rank, None)
        else:
            self.outages[rank] = event
            self._fabric.deliver(OutageBegan(rank))
        for member in self._members:
            if member is not sender:
                member.outbox.append(wire.Outage(rank, event))

    def log_heard(self, member: Member, sent_ns: int) -> None:
        """Log that the fabric now has what a process sent until then, which a replay needs."""
        self._journal.emit(FabricHeard(sent_ns, rank=member.log.rank, attempt=member.log.attempt))

    def _admit(self, peer: Peer, hello: wire.Hello) -> Member:
        attempt = self._attempts[hello.rank]
        self._attempts[hello.rank] += 1
        self._members.welcomed[hello.rank] = time.monotonic()
        log = RankLog(self._journal, self.outages, hello.rank, attempt, 0, lambda _: None)
        if member := self._members.live.get(peer):  # it has learnt its true rank
            member.log = log
            return member
        member = self._members.live[peer] = Member(
            peer=peer,
            process_id=next(self._process_ids),
            log=log,
            is_remote=hello.clock != clock_identity(),
            node=hello.node,
            machine=hello.machine,
            pid=hello.pid,
            t_ns=self._loop.now_ns,
        )
        return member
