"""The core's fabric, with stand-ins for the communicators and works of other processes."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from npu_async.checks.damage.collectives import spread
from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member
from npu_async.engine.engine import Engine
from npu_async.events.journal import Journal
from npu_async.hccl import transfer
from npu_async.hccl.comm import (
    Break,
    Comm,
    Connect,
    Disconnect,
    LinkDown,
    ReportDesync,
    Resume,
    Suspend,
)
from npu_async.hccl.fabric import DeleteKeys, DumpSignal, Fabric
from npu_async.hccl.lowering import lower
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import Join, Leave, Work
from npu_async.hccl.work_update import Refusal, WorkUpdate

_ToCommunicator = Join | Leave | Suspend | Resume | Break | ReportDesync
_Message = Connect | Disconnect | DeleteKeys | LinkDown | DumpSignal | _ToCommunicator


class _Comm(Comm):
    member: Member
    number: int
    told: wire.Meeting | None = None


class _Work(Work):
    __slots__ = ("member", "part")
    member: Member
    part: wire.Part


class FabricServer(Fabric):
    """A task on the coordinator's thread. It answers through each member's outbox."""

    _sender: Member  # of the message that is being decoded

    def __init__(
        self, engine: Engine, journal: Journal, topology: Topology, algorithms: Mapping[int, str]
    ) -> None:
        super().__init__(engine, journal, topology, algorithms)
        self._comms: defaultdict[Member, dict[int, _Comm]] = defaultdict(dict)
        self._connecting: dict[_Comm, None] = {}
        self._transfers = itertools.count(1)
        self._arrivals: defaultdict[int, list[tuple[Member, int]]] = defaultdict(list)
        self._decode = msgspec.msgpack.Decoder(_Message, dec_hook=self._stand_in).decode

    def take(self, member: Member, encoded: wire.Encoded) -> Any:
        """Through this task's own queue, so that a process's messages keep their order."""
        self._sender = member
        match message := self._decode(encoded.data):
            case Join(comm, work):
                work.comm = comm
            case Disconnect(_Comm() as comm):
                comm.destroyed = True
        self.deliver(message)
        return message

    def hang_up(self, member: Member) -> None:
        for comm in self._comms.pop(member, {}).values():
            if not comm.destroyed:
                comm.destroyed = True
                self.deliver(Disconnect(comm, forget_key=True))

    def report_meetings(self, in_full: bool) -> None:
        """So that a rank which gives up on connecting can say who was missing."""
        for comm in tuple(self._connecting):
            if comm.destroyed:
                del self._connecting[comm]
            elif (shared := comm.found.value) is not None and (in_full or comm.told is None):
                absent = [] if shared.is_complete else list(shared.absent(comm.ranks))
                meeting = wire.Meeting(comm.number, shared.is_complete, absent)
                if meeting != comm.told:
                    comm.told = meeting
                    comm.member.outbox.append(meeting)

    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None:
        assert isinstance(comm, _Comm)
        self._connecting.pop(comm, None)
        comm.member.outbox.append(wire.Meeting(comm.number, True, []))
        comm.member.outbox.append(wire.Connected(comm.number, refusal, nodes))

    def tell(self, work: Work, update: WorkUpdate) -> None:
        assert isinstance(work, _Work)
        work.member.outbox.append(wire.Tell(work.call.op, update))

    def move(self, works: Sequence[Work], message: tuple[int, int] | None) -> None:
        sides = [work for work in works if isinstance(work, _Work)]
        if any(side.part.marks for side in sides):
            self._move_marks(sides, message)
        if message is not None:
            self._move_message(sides[0], sides[1], *message)
        elif all(side.part.data is not None for side in sides):
            given = [(side.call, side.part.factor, side.part.data or []) for side in sides]
            results = transfer.move_bytes([side.plan for side in sides], given)
            for side, tensors in zip(sides, results, strict=True):
                side.member.outbox.append(wire.Write(side.call.op, tensors))
        else:
            is_on_one_machine = len({side.member.machine for side in sides}) == 1
            number, parts = next(self._transfers), {e.member.process_id: e.part for e in sides}
            for side in sides:
                order = wire.Combine(side.call.op, number, parts, is_on_one_machine)
                side.member.outbox.append(order)

    def note_arrival(self, member: Member, arrived: wire.Arrived) -> None:
        waiting = self._arrivals[arrived.transfer]
        waiting.append((member, arrived.op))
        if len(waiting) == arrived.ranks:
            for each, op in self._arrivals.pop(arrived.transfer):
                each.outbox.append(wire.AllArrived(op))

    @staticmethod
    def _move_marks(sides: list[_Work], message: tuple[int, int] | None) -> None:
        calls, plans = [side.call for side in sides], [side.plan for side in sides]
        results = spread(calls, plans, [side.part.marks for side in sides], message)
        for side, marks in zip(sides, results, strict=True):
            side.member.outbox.append(wire.Marks(side.call.op, marks))

    def _move_message(self, sender: _Work, receiver: _Work, sent: int, received: int) -> None:
        if sender.part.data is not None:
            tensors = {received: bytearray(sender.part.data[sent])}
            receiver.member.outbox.append(wire.Write(receiver.call.op, tensors))
            return
        order = next(self._transfers), sender.member.process_id, receiver.member.process_id
        for side in dict.fromkeys((sender, receiver)):
            side.member.outbox.append(wire.Deliver(side.call.op, *order, sent, received))

    def _stand_in(self, kind: type, fields: object) -> _Comm | _Work:
        member = self._sender
        if kind is Work:
            part = msgspec.convert(fields, wire.Part)
            plan = lower(part.call, part.size, part.index)
            work = _Work(member.log, part.call, plan, None, part.index)
            work.member, work.part, work.peers = member, part, part.peers
            return work
        named, known = msgspec.convert(fields, wire.CommId), self._comms[member]
        if named.number not in known:
            comm = known[named.number] = _Comm(self, member.log, "", named.name, named.ranks)
            comm.needs_fixed_port = named.needs_fixed_port
            comm.member, comm.number = member, named.number
            comm.physical_device, self._connecting[comm] = named.physical_device, None
        return known[named.number]
