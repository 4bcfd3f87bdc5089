"""How processes join the job and leave it, and which ranks are out of service meanwhile."""

import itertools
import time

from npu_async.dropin.job import wire
from npu_async.dropin.job.fabric_server import FabricServer
from npu_async.dropin.job.members import Member, Members, World
from npu_async.dropin.job.server import Peer
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.job.worlds import Worlds
from npu_async.engine.paced_loop import PacedLoop, clock_identity
from npu_async.events.base import Event
from npu_async.events.derived import DeviceReleased, RankDied
from npu_async.events.inputs import FabricHeard, ProcessLost
from npu_async.events.journal import Journal
from npu_async.events.rank_log import RankLog
from npu_async.hccl.fabric import OutageBegan
from npu_async.runtime.job import WIND_DOWN

NOT_STARTED = 1 << 62  # the origin of the job's clock, until a device is first used


class Roster:
    """Admits and removes the job's members, and tells each of the outages in its world."""

    def __init__(
        self,
        spec: JobSpec,
        loop: PacedLoop,
        journal: Journal,
        members: Members,
        fabric: FabricServer,
    ) -> None:
        self.worlds = Worlds(is_folded=spec.settings.fold is not None)
        self.is_dismissed = False  # The launcher sets this, before it kills a job that is done.
        self._spec = spec
        self._loop = loop
        self._journal = journal
        self._members = members
        self._fabric = fabric
        self._process_ids = itertools.count(1)

    @property
    def has_outages(self) -> bool:
        return any(world.outages for world in self.worlds)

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
            world=member.world.number,
            role=member.world.roles[hello.origin.name],
            t_ns=loop.now_ns,
            origin=None if member.is_remote else loop.origin,
            skipped=loop.skipped,
            settings=spec.settings,
            seed=spec.seed,
            faults=list(map(str, spec.faults)),
            outages=member.world.outages,
            fired=claimed_faults,
        )

    def remove(self, member: Member) -> None:
        """Take a process out of the job. Unless its end was a normal one, it counts as lost."""
        self._members.remove(member)
        self.log_heard(member, self._loop.now_ns + WIND_DOWN)  # its last messages are implied
        self._fabric.hang_up(member)
        if member.has_ended:
            return
        if self.is_dismissed or (member.status is not None and member.status.may_end):
            self._emit_for(member, DeviceReleased())
            return
        gone = self._emit_for(member, ProcessLost())
        outage = self._emit_for(member, RankDied("lost", RankDied.LOST), gone)._reference()
        if not self._members.has_successor(member):
            self.spread_outage(member, member.log.rank, outage)

    def spread_outage(self, sender: Member, rank: int, event: Event | None) -> None:
        """Tell the fabric and the sender's world of a rank's outage, or with None of its end."""
        world = sender.world
        if event is None:
            world.outages.pop(rank, None)
        else:
            world.outages[rank], world.latest_outage = event, time.monotonic()
            self._fabric.deliver(OutageBegan(rank))
        for member in world.live_beside(sender):
            member.outbox.append(wire.Outage(rank, event, world.number))

    def log_heard(self, member: Member, sent_ns: int) -> None:
        """Log that the fabric now has what a process sent until then, which a replay needs."""
        self._emit_for(member, FabricHeard(sent_ns))

    def _emit_for(self, member: Member, event: Event, cause: Event | None = None) -> Event:
        """Log an event about a process, with no device, since the process has not logged it."""
        log = member.log
        event.rank, event.attempt, event.world = log.rank, log.attempt, log.world
        return self._journal.emit(event, cause)

    def _admit(self, peer: Peer, hello: wire.Hello) -> Member:
        """Return a process's member, which is known already if it has only learnt more."""
        member = self._members.live.get(peer)
        world = self.worlds.place(hello, member)
        if member is None:
            member = self._members.live[peer] = Member(
                peer=peer,
                process_id=next(self._process_ids),
                log=self._next_attempt(world, hello.rank),
                world=world,
                is_remote=hello.clock != clock_identity(),
                node=hello.origin.node,
                machine=hello.machine,
                origin=hello.origin,
                t_ns=self._loop.now_ns,
            )
        elif member.world is not world or member.log.rank != hello.rank:
            member.world, member.log = world, self._next_attempt(world, hello.rank)
        if member not in world.members:
            world.members.append(member)
        member.port, member.store = hello.port, hello.store or member.store
        return member

    def _next_attempt(self, world: World, rank: int) -> RankLog:
        attempt = world.attempts[rank]
        world.attempts[rank] += 1
        world.welcomed[rank] = time.monotonic()
        return RankLog(
            self._journal, world.outages, rank, attempt, 0, lambda _: None, world=world.number
        )
