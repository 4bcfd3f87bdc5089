"""The core's fabric, with stand-ins for the communicators and works of other processes."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member
from npu_async.engine.engine import Engine
from npu_async.events.journal import Journal
from npu_async.hccl import comm as comms
from npu_async.hccl import fabric, transfer
from npu_async.hccl.lowering import lower
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import Join, Leave, Work
from npu_async.hccl.work_update import Transferred, WorkUpdate


class _Comm(comms.Comm):
    member: Member
    number: int
    told: wire.Meeting | None = None


class _Work(Work):
    __slots__ = ("part",)
    comm: _Comm
    part: wire.Part


@dataclass
class _Line:
    comms: dict[int, _Comm] = field(default_factory=dict)
    works: dict[int, _Work] = field(default_factory=dict)


class FabricServer(fabric.Fabric):
    """A task on the coordinator's thread. It answers through each member's outbox."""

    def __init__(
        self, engine: Engine, journal: Journal, topology: Topology, algorithms: Mapping[int, str]
    ) -> None:
        super().__init__(engine, journal, topology, algorithms)
        self._lines: defaultdict[Member, _Line] = defaultdict(_Line)
        self._connecting: dict[_Comm, None] = {}
        self._transfers = itertools.count(1)

    def take(self, member: Member, message: wire.ToFabric) -> None:
        line, rank = self._lines[member], member.log.rank
        match message:
            case wire.Connect(number, key, by_root_info, group, name, ranks, physical_device):
                comm = line.comms[number] = _Comm(self, member.log, group, name, ranks, "create")
                comm.member, comm.number, comm.key, comm.physical_device = (
                    member,
                    number,
                    key,
                    physical_device,
                )
                self._connecting[comm] = None
                self.deliver(fabric.Connect(comm, key, by_root_info))
            case wire.Disconnect(number, forget_key):
                self._disconnect(line.comms.pop(number), forget_key)
            case wire.DeleteKeys(keys):
                self.deliver(fabric.DeleteKeys(rank, tuple(keys)))
            case wire.LinkDown(peer, duration, event):
                self.deliver(fabric.LinkDown(rank, peer, duration, event))
            case wire.Join(number, part, peers) if number in line.comms:
                plan = lower(part.call, part.size, part.index)
                work = line.works[part.call.op] = _Work(
                    member.log, part.call, plan, None, part.index
                )
                work.comm, work.part, work.peers = line.comms[number], part, peers
                self._pass_on(work.comm, Join(work))
            case wire.Leave(_, op) if op in line.works:
                work = line.works.pop(op)
                self._pass_on(work.comm, Leave(work))
            case wire.Suspend(number, cause):
                self._pass_on(line.comms[number], comms.Suspend(rank, cause))
            case wire.Resume(number):
                self._pass_on(line.comms[number], comms.Resume(rank))
            case wire.Break(number):
                self._pass_on(line.comms[number], comms.Break(rank))

    def hang_up(self, member: Member) -> None:
        for comm in self._lines.pop(member, _Line()).comms.values():
            self._disconnect(comm, forget_key=True)

    def report_meetings(self) -> None:
        """So that a rank which gives up on connecting can say who was missing."""
        for comm in self._connecting:
            if (shared := comm.communicator) is not None:
                absent = [] if shared.is_complete else list(shared.absent(comm.ranks))
                meeting = wire.Meeting(comm.number, shared.is_complete, absent)
                if meeting != comm.told:
                    comm.told = meeting
                    comm.member.outbox.append(meeting)

    def welcome(self, comm: comms.Comm, refusal: str | None) -> None:
        assert isinstance(comm, _Comm)
        self.report_meetings()
        self._connecting.pop(comm, None)
        comm.member.outbox.append(wire.Connected(comm.number, refusal))

    def tell(self, work: Work, update: WorkUpdate) -> None:
        assert isinstance(work, _Work)
        member = work.comm.member
        member.outbox.append(wire.Tell(work.call.op, update))
        if isinstance(update, Transferred) and member in self._lines:
            self._lines[member].works.pop(work.call.op, None)

    def move(self, works: Sequence[Work], message: tuple[int, int] | None) -> None:
        number = next(self._transfers)
        sides = [work for work in works if isinstance(work, _Work)]
        if message is not None:
            sender, receiver = (side.part for side in sides)
            data = None if sender.data is None else sender.data[message[0]]
            order = wire.Deliver(number, sender.process_id, receiver.process_id, data, *message)
            for side in dict.fromkeys(sides):
                side.comm.member.outbox.append(wire.Move(side.call.op, order))
            return
        for target, work in enumerate(sides):
            parts = [
                side.part
                if side.part.data is None or transfer.flows(side.plan.primitives[0], source, target)
                else msgspec.structs.replace(side.part, data=[])
                for source, side in enumerate(sides)
            ]
            work.comm.member.outbox.append(wire.Move(work.call.op, wire.Combine(number, parts)))

    def _disconnect(self, comm: _Comm, forget_key: bool) -> None:
        self._connecting.pop(comm, None)
        self.deliver(comms.Disconnect(comm, forget_key))

    def _pass_on(self, comm: _Comm, message: object) -> None:
        """Through this task's own queue, so that a process's messages keep their order."""
        self.deliver((comm, message))

    def handle(self, message: object) -> None:
        if not isinstance(message, tuple):
            super().handle(message)
        elif message[0].communicator is not None:
            message[0].communicator.send(message[1])
