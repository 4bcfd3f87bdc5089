"""The core's fabric, with stand-ins for the communicators and works of other processes."""

import itertools
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from typing import cast

import msgspec

from npu_async.checks.damage.collectives import spread
from npu_async.dropin.job import wire
from npu_async.dropin.job.inline import inline_results
from npu_async.dropin.job.members import Member
from npu_async.engine.engine import Engine
from npu_async.events.base import RunSettings
from npu_async.events.journal import Journal
from npu_async.hccl.comm import (
    Break,
    Comm,
    Connect,
    Disconnect,
    LinkDown,
    Message,
    ReportDesync,
    Resume,
    Suspend,
)
from npu_async.hccl.communicator import Communicator
from npu_async.hccl.fabric import DeleteKeys, DumpSignal, Fabric
from npu_async.hccl.lowering import lower
from npu_async.hccl.topology import open_ended
from npu_async.hccl.work import BaseWork, Join, Leave
from npu_async.hccl.work_update import Positions, Refusal, WorkUpdate
from npu_async.settings.environment import read_settings

_ToCommunicator = Join | Leave | Suspend | Resume | Break | ReportDesync
_Message = Connect | Disconnect | DeleteKeys | LinkDown | DumpSignal | _ToCommunicator


class _Comm(Comm):
    """Stands in for one process's end of a communicator, whose group and device are not needed."""

    def __init__(self, fabric: Fabric, member: Member, identity: wire.CommId) -> None:
        super().__init__(
            fabric,
            member.log,
            group="",
            name=identity.name,
            ranks=identity.ranks,
            device=0,
            physical_device=identity.physical_device,
            needs_fixed_port=identity.needs_fixed_port,
            retry=identity.retry,
        )
        self.member = member
        self.number = identity.number
        self.memory = identity.memory  # which it offers to the others
        self.has_meeting_memory = False
        self.told: wire.Attendance | None = None  # the latest that its process was sent


class _Work(BaseWork):
    """Stands in for a work that has joined from another process."""

    __slots__ = ("joining", "member")

    def __init__(self, comm: _Comm, joining: wire.Joining) -> None:
        part = joining.part
        plan = lower(part.call, part.group_size, part.group_rank)
        super().__init__(comm.member.log, part.call, plan, joining.peers)
        self.comm = comm
        self.member = comm.member
        self.joining = joining


class _Decoder:
    """Decodes one process's messages, and makes the stand-ins for what they name."""

    def __init__(self, fabric: Fabric, member: Member) -> None:
        self.comms: dict[int, _Comm] = {}  # by number
        self.decode = msgspec.msgpack.Decoder(_Message, dec_hook=self._stand_in).decode
        self._fabric = fabric
        self._member = member

    def _stand_in(self, kind: type, fields: object) -> _Comm | _Work:
        if kind is BaseWork:
            joining = msgspec.convert(fields, wire.Joining)
            return _Work(self.comms[joining.comm], joining)
        identity = msgspec.convert(fields, wire.CommId)
        if identity.number not in self.comms:
            self.comms[identity.number] = _Comm(self._fabric, self._member, identity)
        return self.comms[identity.number]


class FabricServer(Fabric):
    """Serves the job's processes on the coordinator's thread, and answers by their outboxes."""

    def __init__(self, engine: Engine, journal: Journal, run: RunSettings) -> None:
        algorithms = read_settings(run.env).algorithms
        super().__init__(engine, journal, open_ended(run), algorithms, is_instant=run.shapes_only)
        self._decoders: dict[Member, _Decoder] = {}
        self._connecting: dict[_Comm, None] = {}
        self._transfer_numbers = itertools.count(1)
        self._arrivals: defaultdict[int, dict[Member, int]] = defaultdict(dict)  # ops, by transfer

    def take(self, member: Member, encoded: wire.Encoded) -> Message:
        """Decode a process's message and return it. It is queued, so that all keep their order."""
        if member not in self._decoders:
            self._decoders[member] = _Decoder(self, member)
        message: Message = self._decoders[member].decode(encoded.data)
        match message:
            case Connect(_Comm() as comm):
                self._connecting[comm] = None
            case Disconnect(comm):
                comm.destroyed = True
        self.deliver(message)
        return message

    def hang_up(self, member: Member) -> None:
        """Disconnect a process that has gone from the communicators that it still had."""
        decoder = self._decoders.pop(member, None)
        if decoder is None:
            return
        for comm in decoder.comms.values():
            if not comm.destroyed:
                comm.destroyed = True
                self.deliver(Disconnect(comm, forget_key=True))
                for other in _ends_of(comm).values():
                    if other.has_meeting_memory and not other.destroyed:
                        other.member.outbox.append(wire.MemberGone(other.number))

    def report_attendance(self, in_full: bool) -> None:
        """Tell the ranks that are connecting who is missing, so that they can say if they give up.

        Unless `in_full`, only those are told who have heard nothing yet.
        """
        for comm in tuple(self._connecting):
            if comm.destroyed:
                del self._connecting[comm]
            elif (shared := comm.found.value) is not None and (in_full or comm.told is None):
                absent = [] if shared.is_complete else list(shared.absent(comm.ranks))
                attendance = wire.Attendance(comm.number, shared.is_complete, absent)
                if attendance != comm.told:
                    comm.told = attendance
                    comm.member.outbox.append(attendance)

    def note_arrival(self, member: Member, arrived: wire.Arrived) -> None:
        """Count a rank in at a transfer's second meeting, and let all go on once it is the last."""
        waiting = self._arrivals[arrived.transfer]
        waiting[member] = arrived.op
        if len(waiting) == arrived.ranks:
            for waiter, op in self._arrivals.pop(arrived.transfer).items():
                waiter.outbox.append(wire.AllArrived(op))

    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None:
        assert isinstance(comm, _Comm)
        self._connecting.pop(comm, None)
        comm.member.outbox.append(wire.Attendance(comm.number, is_complete=True, absent=[]))
        memory = None if refusal else _common_memory(comm)
        comm.has_meeting_memory = memory is not None
        comm.member.outbox.append(wire.Connected(comm.number, refusal, nodes, memory))

    def tell(self, work: BaseWork, update: WorkUpdate) -> None:
        assert isinstance(work, _Work)
        work.member.outbox.append(wire.Tell(work.call.op, update))

    def move(self, works: Sequence[BaseWork], message: Positions | None) -> None:
        sides = cast("Sequence[_Work]", works)  # all of them were made by a `_Decoder`
        if len(sides) < (len(sides[0].comm.ranks) if message is None else 2):
            self._move_folded(sides, message)
            return
        joinings, plans = [side.joining for side in sides], [side.plan for side in sides]
        if any(joining.marks for joining in joinings):
            _send_marks(sides, message)
        number = next(self._transfer_numbers)
        results = inline_results(joinings, plans, message)
        if results is None:
            _send_offers(sides, message, number)
            return
        for index, own_results in results.items():
            side = sides[index]  # it needs to know nothing of the others
            side.member.outbox.append(wire.Matched(side.call.op, number, [None], [own_results]))

    def _move_folded(self, sides: Sequence[_Work], message: Positions | None) -> None:
        """Tell the real sides of a transfer of each other. Each adds the played ones itself."""
        first, fold = sides[0], self.topology.fold
        assert fold is not None
        if message is not None and first.plan.primitives[message.sent].kind == "send":
            return
        if message is not None and first.joining.marks:
            _send_marks([first, first], message, played={0})
        elif any(side.joining.marks for side in sides):
            by_rank = {side.log.rank: side for side in sides}
            played = {place for place, rank in enumerate(first.comm.ranks) if rank not in by_rank}
            _send_marks([by_rank[rank] for rank in fold.models_in(first.comm.ranks)], None, played)
        number = next(self._transfer_numbers)
        parts = [side.joining.part for side in sides]
        offers = [side.joining.offer for side in sides]
        for own in sides:
            own.member.outbox.append(
                wire.MatchedFolded(own.call.op, number, parts, offers, message)
            )


def _ends_of(comm: _Comm) -> Mapping[int, _Comm]:
    """Return each rank's end of the communicator that this one has connected to, if it has."""
    communicator = comm.found.value
    if not isinstance(communicator, Communicator):
        return {}
    return cast("Mapping[int, _Comm]", communicator.members)


def _common_memory(comm: _Comm) -> wire.OpenFile | None:
    """Return the memory of a communicator's first rank, if all of its ranks are on one machine."""
    ends = _ends_of(comm)
    first = ends.get(comm.ranks[0])
    if first is None or first.memory is None or len(ends) < len(comm.ranks):
        return None
    is_on_one_machine = all(end.member.machine == first.member.machine for end in ends.values())
    return first.memory if is_on_one_machine else None


def _send_marks(
    sides: Sequence[_Work], message: Positions | None, played: Container[int] = ()
) -> None:
    """Tell each side which of its elements the transfer leaves damaged.

    At the `played` places stands a rank's model, and what such a rank sends is not damaged.
    """
    calls, plans = [side.call for side in sides], [side.plan for side in sides]
    before = [{} if place in played else side.joining.marks for place, side in enumerate(sides)]
    for place, marks in enumerate(spread(calls, plans, before, message)):
        if place not in played:
            sides[place].member.outbox.append(wire.Marks(sides[place].call.op, marks))


def _send_offers(sides: Sequence[_Work], message: Positions | None, number: int) -> None:
    """Tell each side what all have offered, so that their data planes can do the rest."""
    offers = [side.joining.offer for side in sides]
    is_on_one_machine = len({side.member.machine for side in sides}) == 1
    for own in dict.fromkeys(sides):  # a batch may send to itself
        parts = [None if side is own else side.joining.part for side in sides]
        matched = wire.Matched(own.call.op, number, parts, offers, message, is_on_one_machine)
        own.member.outbox.append(matched)
