"""The fabric on which a job of real processes is replayed."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable

from npu_async.engine.actor import Actor
from npu_async.engine.engine import Engine
from npu_async.events import derived, inputs
from npu_async.events.base import Event, RunStart
from npu_async.events.journal import Journal
from npu_async.events.roles import who_logged
from npu_async.faults.fault import Fault, any_is_a_failure
from npu_async.hccl import work_update
from npu_async.hccl.comm import Comm, Connect, Disconnect, LinkDown, ToCommunicator
from npu_async.hccl.communicator import Communicator
from npu_async.hccl.fabric import DeleteKeys, Fabric
from npu_async.hccl.topology import open_ended
from npu_async.hccl.work import BaseWork, Join
from npu_async.hccl.work_update import Refusal
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import SECOND

# A work that could have completed may lose a race with a stop or a fault by this much.
_LONGEST_TRANSFER = 5 * SECOND
_Sender = tuple[int, int]  # a world and a rank


def _sender(comm: Comm) -> _Sender:
    return comm.log.world, comm.log.rank


class _Communicator(Communicator):
    _fabric: "LoggedPace"

    def deliver(self, message: object) -> None:
        fabric = self._fabric
        if isinstance(message, Join) and fabric.needs_no_task(message.work):
            fabric.tell(message.work, work_update.Transferred())
        elif isinstance(message, ToCommunicator):
            fabric.carry(_sender(message.comm), self, message)
        else:
            super().deliver(message)


class LoggedPace(Fabric):
    """Holds each message, in either direction, until the time at which the real one arrived.

    The log gives only the times. Whether a work completes is still derived, unless its ranks have
    met in shared memory.
    """

    communicator_type = _Communicator
    is_paced = True

    def __init__(
        self, engine: Engine, journal: Journal, start: RunStart, events: list[Event]
    ) -> None:
        run = start.settings
        algorithms = read_settings(run.env).algorithms
        super().__init__(engine, journal, open_ended(run), algorithms, is_instant=run.shapes_only)
        self._specs = [event.spec for event in events if isinstance(event, inputs.FaultArmed)]
        self._heard: dict[_Sender, int] = {}  # up to what time
        self._in_transit: defaultdict[_Sender, deque[tuple[int, Actor, object]]]
        self._in_transit = defaultdict(deque)
        self._ends = {(who_logged(e), e.op): e for e in events if isinstance(e, derived.WorkEnded)}
        self._met = {(who_logged(e), e.op) for e in events if isinstance(e, inputs.FabricMet)}
        self._created: defaultdict[tuple[object, ...], deque[int]] = defaultdict(deque)
        for event in events:
            if isinstance(event, derived.CommCreated):
                self._created[who_logged(event), event.comm].append(event.t_ns)

    @functools.cached_property
    def has_faults(self) -> bool:
        """As a real process has it. It is read late, so that a bad spec is refused at its line."""
        return any_is_a_failure(map(Fault.parse, self._specs))

    def needs_no_task(self, work: BaseWork) -> bool:
        """Return whether the real process has completed a work without its communicator's task."""
        return (work.log.who, work.call.op) in self._met or self.ends_at_once(work, self.has_faults)

    def deliver(self, message: object) -> None:
        match message:
            case Connect(comm) | Disconnect(comm):
                self.carry(_sender(comm), self, message)
            case DeleteKeys(rank) | LinkDown(rank):
                self.carry((message.world, rank), self, message)
            case _:
                super().deliver(message)

    def carry(self, sender: _Sender, receiver: Actor, message: object) -> None:
        self._in_transit[sender].append((self.engine.now(), receiver, message))
        self.hear(sender, self._heard.get(sender, -1))

    def hear(self, sender: _Sender, sent_ns: int) -> None:
        self._heard[sender] = sent_ns
        in_transit = self._in_transit[sender]
        while in_transit and in_transit[0][0] <= sent_ns:
            _, receiver, message = in_transit.popleft()
            Actor.deliver(receiver, message)

    def has_gone(self, work: BaseWork) -> bool:
        return False  # its `Leave` has not arrived yet

    def welcome(self, comm: Comm, refusal: Refusal | None, nodes: dict[int, str]) -> None:
        times = self._created[comm.log.who, comm.name]
        self._at(
            times.popleft() if times and not refusal else 0, lambda: comm.connected.give(refusal)
        )

    def tell(self, work: BaseWork, what: work_update.WorkUpdate) -> None:
        end = self._ends.get((work.log.who, work.call.op))
        when = 0
        if isinstance(what, work_update.Transferred) and (end is None or end.state != "completed"):
            when = self.engine.now() + _LONGEST_TRANSFER
            when = when if end is None else min(when, end.t_ns + 1)
        elif end is not None and not isinstance(what, work_update.Blocked | work_update.Suspended):
            when = end.t_ns + (end.state == "aborted")  # a stop has overtaken the update
        self._at(when, lambda: None if work.done else Fabric.tell(self, work, what))

    def handle(self, message: object) -> None:
        if callable(message):
            message()
        else:
            super().handle(message)

    def _at(self, when: int, action: Callable[[], None]) -> None:
        if when > self.engine.now():
            self.send_at(when, action)
        else:
            action()
