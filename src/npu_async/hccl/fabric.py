"""What lies between the ranks: the rendezvous store and the links."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct

from npu_async.device.stream import Told
from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine
from npu_async.errors import HcclResult
from npu_async.events.base import Event
from npu_async.events.derived import LinkRestored
from npu_async.events.journal import Journal
from npu_async.hccl import matching
from npu_async.hccl.comm import (
    Comm,
    Connect,
    Disconnect,
    LinkDown,
    Message,
    StoreKey,
    ToCommunicator,
)
from npu_async.hccl.communicator import Communicator
from npu_async.hccl.route import Route
from npu_async.hccl.topology import Ranks, Topology
from npu_async.hccl.traffic import SlowLink, Traffic
from npu_async.hccl.work import BaseWork
from npu_async.hccl.work_update import Positions, Refusal, WorkUpdate


class DeleteKeys(Message):
    """Takes root infos out of the rendezvous store."""

    rank: int
    keys: tuple[StoreKey, ...]
    world: int = 0


class DumpSignal(Message):
    """Asks every rank to dump its flight recorder."""

    cause: Event


class OutageBegan(Struct):
    """Has the rank's communicators look for works that now wait for it."""

    rank: int


class _LinkUp(Struct):
    link: LinkDown


class BaseFabric(Actor):
    """The fabric as a rank sees it: the task to which it sends each `Message`."""

    is_paced = False  # whether its ranks keep the time of real processes, which no slowdown changes

    def __init__(self, engine: Engine, topology: Topology) -> None:
        super().__init__(engine, "fabric")
        self.topology = topology
        self.monitors: dict[int, Actor] = {}  # by rank: who polls the store for a dump signal
        self._dump_signalled = False

    def ends_at_once(self, work: BaseWork, has_faults: bool) -> bool:
        """Return whether a real process can complete a work without its communicator's task.

        That task could only complete a collective at once, if all its other ranks are played.
        """
        if has_faults or work.peers or not self.topology.is_alone_in(work.comm.ranks):
            return False
        return matching.collective_mismatch([work]) is None

    def tell(self, work: BaseWork, update: WorkUpdate) -> None:
        """Send an update to the task that runs a work."""
        assert work.worker is not None
        work.worker.send(Told(work, update))

    def signal_dump(self, signal: DumpSignal) -> None:
        """Pass the job's first dump signal on to the monitors of this process."""
        if not self._dump_signalled:
            self._dump_signalled = True
            for monitor in self.monitors.values():
                monitor.send(signal)


class Fabric(BaseFabric):
    """Keeps the store and the dead links, and creates a task for each communicator.

    It reaches the ranks only through `has_gone`, `welcome`, `tell` and `move`, so that a subclass
    can serve ranks that are elsewhere.
    """

    communicator_type = Communicator

    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        topology: Topology,
        algorithms: Mapping[int, str],
        is_instant: bool = False,
    ) -> None:
        """With `is_instant` transfers take no time, as real processes that run by shapes need."""
        super().__init__(engine, topology)
        self.traffic = None if is_instant else Traffic(engine)
        self.dead_links: list[LinkDown] = []
        self._journal = journal
        self._algorithms = algorithms
        self._store: dict[StoreKey, Communicator] = {}
        self._awaiting_root: defaultdict[StoreKey, dict[Comm, None]] = defaultdict(dict)
        self._ports: defaultdict[object, set[Comm]] = defaultdict(set)  # by physical device
        self._keys: dict[Comm, StoreKey] = {}
        self._joined: defaultdict[int, dict[Comm, Communicator]] = defaultdict(dict)  # by rank

    def route(self, ranks: Ranks) -> Route:
        """Return the links that join these ranks."""
        return Route(self.topology, self._algorithms, ranks)

    def bind_ports(self, members: Sequence[Comm]) -> Refusal | None:
        """Take the ports of the members' devices, or return why HCCL cannot.

        Unless ranges are set, a device's ports serve the communicators of one process.
        """
        binding = [member for member in members if member.needs_fixed_port]
        for member in binding:
            for other in self._ports[member.physical_device]:
                if other.log is not member.log:
                    text = "EJ0003: Failed to bind the IP port. Reason: it has been bound already"
                    return Refusal(HcclResult.UNAVAIL, text, other.log.rank, "port-in-use")
        for member in binding:
            self._ports[member.physical_device].add(member)
        return None

    def has_gone(self, work: BaseWork) -> bool:
        """Return whether it has ended in this very instant, with its `Leave` next in the queue."""
        return work.done

    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None:
        """Tell a member that all have connected, and whether HCCL has refused them."""
        comm.connected.give(refusal)

    def move(self, works: Sequence[BaseWork], message: Positions | None) -> None:
        """Have the data of a collective moved, or that of one message from a sender to a receiver.

        In a folded job these are only the real ranks' works, so a message may have one side.
        By itself a fabric knows of no tensors, which is all that a replay needs.
        """

    def handle(self, message: object) -> None:
        match message:
            case Connect(comm, key, by_root_info):
                self._connect(comm, key, by_root_info)
            case Disconnect():
                self._disconnect(message)
            case ToCommunicator(comm) if comm.found.value:  # from another process
                comm.found.value.send(message)
            case DeleteKeys(_, keys):
                for key in keys:
                    self._store.pop(key, None)
            case LinkDown(rank, _, duration):
                self.dead_links.append(message)
                self.send_after(duration, _LinkUp(message))
                self._ask_for_reviews(rank)
            case _LinkUp(link):
                self.dead_links.remove(link)
                restored = LinkRestored(link.peer, rank=link.rank, world=link.world)
                self._journal.emit(restored, link.event)
            case SlowLink() if self.traffic is not None:
                self.traffic.slow_down(message)
            case OutageBegan(rank):
                self._ask_for_reviews(rank)
            case DumpSignal():
                self.signal_dump(message)

    def _connect(self, comm: Comm, key: StoreKey, by_root_info: bool) -> None:
        """Lead a rank to the communicator that is stored under the key, once there is one."""
        self._keys[comm] = key
        stored = self._store.get(key)
        if by_root_info:
            creates = comm.log.rank == self.topology.real_in(comm.ranks)[0]
        else:
            creates = stored is None or stored.is_complete
        self._awaiting_root[key][comm] = None
        if creates:
            stored = self._store[key] = self.communicator_type(self, comm.name, comm.ranks)
        if stored is not None:
            for arrived in self._awaiting_root.pop(key):
                self._joined[arrived.log.rank][arrived] = stored
                arrived.found.give(stored)
                stored.send(arrived)

    def _disconnect(self, message: Disconnect) -> None:
        comm = message.comm
        key = self._keys.pop(comm)
        self._ports[comm.physical_device].discard(comm)
        self._awaiting_root.get(key, {}).pop(comm, None)
        if communicator := self._joined[comm.log.rank].pop(comm, None):
            communicator.send(message)
            if message.forget_key and self._store.get(key) is communicator:
                del self._store[key]

    def _ask_for_reviews(self, rank: int) -> None:
        for communicator in self._joined[rank].values():
            communicator.ask_for_review()
