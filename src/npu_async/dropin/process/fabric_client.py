"""The fabric of a real process: it passes messages to the coordinator, and applies the answers."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from npu_async.checks.damage.flow import DamageFlow
from npu_async.checks.damage.fresh import Source
from npu_async.dropin.job import wire
from npu_async.dropin.process.planes.link import JobLink
from npu_async.dropin.process.played import plan_of, with_played_sides
from npu_async.engine.engine import Engine
from npu_async.events.inputs import FabricMet
from npu_async.hccl.comm import Comm, Disconnect, Message, ToCommunicator
from npu_async.hccl.fabric import BaseFabric, DumpSignal
from npu_async.hccl.plane import DataPlane, RemoteWork, Transfer, buffers_of
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import Join, Leave, Work
from npu_async.hccl.work_update import Transferred


class _RemoteCommunicator:
    """Stands in for a communicator's task, which runs in the coordinator."""

    def __init__(self, fabric: BaseFabric, attendance: wire.Attendance) -> None:
        self.send = fabric.send
        self.has_timed_out = False
        self.update(attendance)

    def update(self, attendance: wire.Attendance) -> None:
        self.is_complete = attendance.is_complete
        self._absent = attendance.absent

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        return (rank for rank in ranks if rank in self._absent)


class FabricClient(BaseFabric):
    """Runs on the core's thread. It leaves bytes to its data plane, and carries marks itself."""

    is_paced = True

    def __init__(
        self,
        engine: Engine,
        topology: Topology,
        link: JobLink,
        plane: DataPlane[wire.Offer],
        damage: DamageFlow,
        has_faults: bool,
    ) -> None:
        super().__init__(engine, topology)
        self._has_faults = has_faults
        self._link = link
        self._plane = plane
        self._damage = damage
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._identity).encode
        self._numbers: dict[Comm, int] = {}
        self._comms: list[Comm] = []  # by number
        self._works: dict[int, Work] = {}  # by op, those that the coordinator may still speak of

    def handle(self, message: object) -> None:
        if isinstance(message, Join):
            assert isinstance(message.work, Work)
            self._join(message.work)
            return
        # Whatever else a rank tells a communicator, only its task knows what follows from that.
        if isinstance(message, ToCommunicator | Disconnect):
            self._link.direct.end_meetings(message.comm)
        match message:
            case Leave(_, op):
                self._works.pop(op, None)
                self._link.forget(op)
            case Disconnect(comm):
                self._link.direct.release(comm)
                self._plane.release(comm)
        if isinstance(message, Message):
            self._link.send(wire.Encoded(self._encode(message)))

    def join_communicator(self, work: Work, offer: wire.Offer) -> None:
        """Send a work's `Join` to the coordinator."""
        self._works[work.call.op] = work
        joining: Any = self._joining(work, offer)  # It takes the work's place on the wire.
        self._link.send(wire.Encoded(self._encode(Join(work.comm, joining))))

    def complete_directly(self, work: Work, offers: list[wire.Offer]) -> None:
        """Complete a collective whose ranks have met in shared memory, all with the same call."""
        work.log.emit(FabricMet(work.call.op))
        other = RemoteWork(work.call, work.plan, float(buffers_of(work).factor), process_id=0)
        sides: list[Work | RemoteWork] = [other] * work.group_size
        sides[work.group_rank] = work
        self._complete(work, Transfer(sides, offers, None, is_direct=True))
        self.tell(work, Transferred())

    def hear(self, message: wire.FromFabric) -> None:
        """Apply what the coordinator's fabric has sent."""
        match message:
            case wire.Encoded(data):
                self.signal_dump(msgspec.msgpack.decode(data, type=DumpSignal))
            case wire.Attendance(number):
                found = self._comms[number].found
                if isinstance(found.value, _RemoteCommunicator):
                    found.value.update(message)
                else:
                    found.give(_RemoteCommunicator(self, message))
            case wire.Connected(number, refusal, nodes, memory):
                self._link.direct.use_memory(self._comms[number], memory)
                self.topology.place(nodes)
                self._comms[number].connected.give(refusal)
            case wire.MemberGone(number):
                self._link.direct.end_meetings(self._comms[number])
            case wire.AllArrived(op):
                self._link.all_have_arrived(op)
            case _ if (work := self._works.get(message.op)) and not work.done:
                self._apply_to_work(work, message)

    def _join(self, work: Work) -> None:
        if work.done:
            return
        if self.ends_at_once(work, self._has_faults):
            self._complete_alone(work)
        else:
            self._link.direct.join(work, self._plane.offer(work), self)

    def _complete(self, work: Work, transfer: Transfer[wire.Offer]) -> None:
        if written := self._plane.complete(transfer):
            work.wait_for_bytes(written)

    def _complete_alone(self, work: Work) -> None:
        """Complete a collective whose other ranks are all played from this one."""
        joining = self._joining(work, self._plane.offer(work))
        met = wire.MatchedFolded(work.call.op, 0, [joining.part], [joining.offer], None)
        self._apply_to_work(work, met)
        self.tell(work, Transferred())

    def _apply_to_work(
        self, work: Work, message: wire.Marks | wire.Matched | wire.MatchedFolded | wire.Tell
    ) -> None:
        match message:
            case wire.MatchedFolded():
                assert self.topology.fold is not None
                self._apply_to_work(work, with_played_sides(message, work, self.topology.fold))
            case wire.Matched():
                if self._damage.contents.is_by_shapes:
                    self._pass_stamps_on(work, message)
                self._complete(work, _transfer_of(work, message))
            case wire.Tell(op, update):
                if isinstance(update, Transferred):
                    del self._works[op]
                self.tell(work, update)
            case wire.Marks(_, marks):
                self._damage.deliver(buffers_of(work), marks, work.log.rank)

    def _pass_stamps_on(self, work: Work, matched: wire.Matched) -> None:
        """Give what a transfer writes here the stamp and the source of what was sent."""
        if isinstance(matched.offers[0], wire.Results):  # All of its tensors have known values.
            return
        stamps, buffers = self._damage.stamps, buffers_of(work)
        sent = [stamps.sent_by(buffers) if part is None else part.stamp for part in matched.sides]
        fresh = self._damage.fresh
        sources = [part.source if part else fresh.sent_by(buffers) for part in matched.sides]
        if matched.message is None:
            stamps.note_collective(buffers, work.plan.primitives[0], work.group_rank, sent)
            fresh.note_collective(buffers, work.plan.primitives[0], work.group_rank, sources)
        elif matched.sides[1] is None:
            received = [buffers.tensor_at(matched.message[1])]
            stamps.note_received(received, sent[0])
            fresh.note_written(received, Source(sources[0]))

    def _joining(self, work: Work, offer: wire.Offer) -> wire.Joining:
        buffers = buffers_of(work)
        factor, stamp = float(buffers.factor), self._damage.stamps.sent_by(buffers)
        part = wire.Part(
            self._link.process_id,
            work.call,
            work.group_rank,
            work.group_size,
            factor,
            stamp,
            int(self._damage.fresh.sent_by(buffers)),
        )
        marks = self._damage.carried_by(buffers)
        return wire.Joining(self._numbers[work.comm], part, work.peers, offer, marks)

    def _identity(self, comm: Comm) -> wire.CommId:
        """Return what takes the place of a comm in a message."""
        if comm in self._numbers:
            return wire.CommId(self._numbers[comm])
        number = self._numbers[comm] = len(self._comms)
        self._comms.append(comm)
        ranks, memory = tuple(comm.ranks), self._link.direct.new_memory(comm)
        return wire.CommId(
            number,
            comm.name,
            ranks,
            comm.physical_device,
            comm.needs_fixed_port,
            comm.retry,
            memory,
        )


def _transfer_of(work: Work, matched: wire.Matched) -> Transfer[wire.Offer]:
    parts = {id(part): part for part in matched.sides}  # Played ranks share their model's.
    works = {key: work if part is None else _remote_work(part, work) for key, part in parts.items()}
    sides = [works[id(part)] for part in matched.sides]
    return Transfer(
        sides, matched.offers, matched.message, matched.number, matched.is_on_one_machine
    )


def _remote_work(part: wire.Part, own: Work) -> RemoteWork:
    return RemoteWork(part.call, plan_of(part, own), part.factor, part.process_id)
