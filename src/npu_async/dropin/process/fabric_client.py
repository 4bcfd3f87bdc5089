"""The fabric of a real process: it passes messages to the coordinator, and applies the answers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

import msgspec

from npu_async.checks.damage.flow import DamageFlow
from npu_async.dropin.job import wire
from npu_async.dropin.process.gloo_transport import GlooTransport
from npu_async.dropin.process.memory_transport import MemoryTransport
from npu_async.engine.engine import Engine
from npu_async.hccl.comm import Comm, Disconnect, Message
from npu_async.hccl.fabric import BaseFabric, DumpSignal
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import Join, Leave, Work
from npu_async.hccl.work_update import Transferred

# Up to so many bytes of a rank's tensors travel with its call, through the coordinator.
_SMALL_COLLECTIVE = 1 << 15
_SMALL_MESSAGE = 1 << 18


class _Meeting:
    """Stands for a communicator's task, which runs in the coordinator."""

    def __init__(self, fabric: BaseFabric, meeting: wire.Meeting) -> None:
        self.send = fabric.send
        self.is_complete, self.missing = meeting.is_complete, meeting.absent
        self.has_timed_out = False

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        return (rank for rank in ranks if rank in self.missing)


class FabricClient(BaseFabric):
    """A task on the core's thread. `hear` takes what the coordinator sends."""

    def __init__(
        self,
        engine: Engine,
        topology: Topology,
        transport: GlooTransport,
        process_id: int,
        to_coordinator: Callable[[wire.FromProcess], None],
    ) -> None:
        super().__init__(engine, topology)
        self.damage = DamageFlow()
        self._transport = transport
        self._memory = MemoryTransport(process_id, to_coordinator)
        self._to_coordinator = to_coordinator
        self._encode = msgspec.msgpack.Encoder(enc_hook=self._for_the_wire).encode
        self._numbers: dict[Comm, int] = {}
        self._comms: list[Comm] = []  # by number
        self._works: dict[int, Work] = {}
        self._moving: Counter[int] = Counter()
        self._transferred: set[int] = set()  # as far as the coordinator is concerned

    def handle(self, message: object) -> None:
        match message:
            case Join(_, work) if work.done:
                return
            case Join(_, work):
                self._works[work.call.op] = work
            case Leave(_, op):
                self._forget(op)
            case Disconnect(comm):
                self._memory.release(comm)
        if isinstance(message, Message):
            self._to_coordinator(wire.Encoded(self._encode(message)))

    def hear(self, message: wire.FromFabric) -> None:
        match message:
            case wire.Encoded(data):
                self.signal_dump(msgspec.msgpack.decode(data, type=DumpSignal))
            case wire.Meeting(number, is_complete, absent):
                found = self._comms[number].found
                if isinstance(found.value, _Meeting):
                    found.value.is_complete, found.value.missing = is_complete, absent
                else:
                    found.give(_Meeting(self, message))
            case wire.Connected(number, refusal, nodes):
                self.topology.place(nodes)
                self._comms[number].connected.give(refusal)
            case _ if (work := self._works.get(message.op)) and not work.done:
                self._apply(work, message)

    def _apply(self, work: Work, message: wire.FromFabric) -> None:
        assert work.buffers is not None
        match message:
            case wire.Write(_, tensors):
                for index, data in tensors.items():
                    work.buffers.overwrite(index, data)
            case wire.Marks(_, marks):
                self.damage.deliver(work.buffers, marks, work.log.rank)
            case wire.Combine(op, is_on_one_machine=True):
                self._moving[op] += 1
                self._memory.move(work, message, lambda: self._moved(op, 1))
            case wire.AllArrived(op):
                self._memory.all_have_arrived(op)
            case wire.Combine(op) | wire.Deliver(op):
                self._moving[op] += 1
                self._transport.move(work, message, lambda: self._moved(op, 1))
            case wire.Tell(op, Transferred()):
                self._transferred.add(op)
                self._moved(op, 0)
            case wire.Tell(_, update):
                work.relay(update)

    def _moved(self, op: int, transfers: int) -> None:
        self._moving[op] -= transfers
        if op in self._transferred and not self._moving[op]:
            self._works[op].relay(Transferred())
            self._forget(op)

    def _forget(self, op: int) -> None:
        self._works.pop(op, None)
        self._moving.pop(op, None)
        self._memory.forget(op)
        self._transferred.discard(op)

    def _for_the_wire(self, value: Comm | Work) -> wire.CommId | wire.Part:
        if isinstance(value, Work):
            buffers, data, stage = value.buffers, None, None
            assert buffers is not None
            nbytes = sum(each.nbytes for each in (*buffers.inputs, *buffers.outputs))
            if nbytes <= (_SMALL_MESSAGE if value.peers else _SMALL_COLLECTIVE):
                data = list(map(buffers.packed_bytes, range(len(buffers.inputs))))
            elif not value.peers:
                stage = self._memory.stage(value)
            place = value.group_rank, value.group_size, value.peers
            marks = self.damage.carried_by(buffers)
            return wire.Part(value.call, *place, float(buffers.factor), data, stage, marks)
        if value in self._numbers:
            return wire.CommId(self._numbers[value])
        number = self._numbers[value] = len(self._comms)
        self._comms.append(value)
        device = value.physical_device, value.needs_fixed_port
        return wire.CommId(number, value.name, tuple(value.ranks), *device)
