"""The fabric of a real process: it passes messages to the coordinator, and applies the answers."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from npu_async.dropin.job import wire
from npu_async.dropin.process.gloo_transport import GlooTransport, part_of
from npu_async.engine.engine import Engine
from npu_async.hccl import comm as comms
from npu_async.hccl import fabric, work_update
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import Join, Leave, Work


class _Meeting:
    """Stands for a communicator's task, which runs in the coordinator."""

    def __init__(self, owner: "FabricClient", number: int) -> None:
        self.is_complete = self.has_timed_out = False
        self.missing: list[int] = []
        self._owner = owner
        self._number = number

    def send(self, message: object) -> None:
        self._owner.send((self._number, message))

    def absent(self, ranks: Iterable[int]) -> Iterator[int]:
        return (rank for rank in ranks if rank in self.missing)


class FabricClient(fabric.BaseFabric):
    """A task on the core's thread. `hear` takes what the coordinator sends."""

    def __init__(
        self,
        engine: Engine,
        topology: Topology,
        process_id: int,
        transport: GlooTransport,
        to_coordinator: Callable[[wire.ToCoordinator], None],
    ) -> None:
        super().__init__(engine, topology)
        self._process_id = process_id
        self._transport = transport
        self._to_coordinator = to_coordinator
        self._next_number = itertools.count().__next__
        self._numbers: dict[comms.Comm, int] = {}
        self._comms: dict[int, comms.Comm] = {}
        self._works: dict[int, Work] = {}
        self._moving: Counter[Work] = Counter()
        self._transferred: set[Work] = set()  # as far as the coordinator is concerned
        self._dump_signalled = False

    def handle(self, message: object) -> None:
        match message:
            case fabric.Connect(comm, key, by_root_info):
                number = self._numbers[comm] = self._next_number()
                self._comms[number] = comm
                who = (comm.group, comm.name, tuple(comm.ranks), comm.physical_device)
                self._to_coordinator(wire.Connect(number, repr(key), by_root_info, *who))
            case comms.Disconnect(comm, forget_key):
                number = self._numbers.pop(comm)
                del self._comms[number]
                self._to_coordinator(wire.Disconnect(number, forget_key))
            case fabric.DeleteKeys(_, keys):
                self._to_coordinator(wire.DeleteKeys(list(map(repr, keys))))
            case fabric.LinkDown(_, peer, duration, event):
                self._to_coordinator(wire.LinkDown(peer, duration, event._reference()))
            case fabric.DumpSignal(cause):
                self._to_coordinator(wire.DumpSignal(cause._reference()))
            case (int(number), inner):
                self._to_communicator(number, inner)

    def hear(self, message: wire.FromFabric | wire.DumpSignal) -> None:
        match message:
            case wire.Meeting(number, is_complete, absent) if number in self._comms:
                comm = self._comms[number]
                meeting = _Meeting(self, number) if comm.communicator is None else comm.communicator
                assert isinstance(meeting, _Meeting)
                meeting.is_complete, meeting.missing = is_complete, absent
                comm.hear_found(meeting)
            case wire.Connected(number, refusal) if number in self._comms:
                self._comms[number].hear_connected(refusal)
            case wire.Move(op, order) if op in self._works and not self._works[op].done:
                work = self._works[op]
                self._moving[work] += 1
                self._transport.move(work, order, lambda: self._moved(work))
            case wire.Tell(op, work_update.Transferred()) if op in self._works:
                self._transferred.add(self._works[op])
                self._complete_if_moved(self._works[op])
            case wire.Tell(op, what) if op in self._works:
                self._works[op].hear(what)
            case wire.DumpSignal(cause) if not self._dump_signalled:
                self._dump_signalled = True
                for monitor in self.monitors.values():
                    monitor.send(fabric.DumpSignal(cause))

    def _to_communicator(self, number: int, message: object) -> None:
        match message:
            case Join(work) if not work.done:
                self._works[work.call.op] = work
                part = part_of(work, self._process_id, work.group_size)
                self._to_coordinator(wire.Join(number, part, work.peers))
            case Leave(work):
                self._forget(work)
                self._to_coordinator(wire.Leave(number, work.call.op))
            case comms.Suspend(_, cause):
                self._to_coordinator(wire.Suspend(number, cause._reference()))
            case comms.Resume():
                self._to_coordinator(wire.Resume(number))
            case comms.Break():
                self._to_coordinator(wire.Break(number))

    def _moved(self, work: Work) -> None:
        self._moving[work] -= 1
        self._complete_if_moved(work)

    def _complete_if_moved(self, work: Work) -> None:
        if work in self._transferred and not self._moving[work]:
            self._forget(work)
            work.hear(work_update.Transferred())

    def _forget(self, work: Work) -> None:
        self._works.pop(work.call.op, None)
        self._moving.pop(work, None)
        self._transferred.discard(work)
