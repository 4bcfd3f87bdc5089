"""The fabric of ranks that share a process."""

from collections.abc import Mapping, Sequence
from typing import Generic, cast

from npu_async.checks.damage.collectives import spread
from npu_async.checks.damage.flow import DamageFlow
from npu_async.engine.engine import Engine
from npu_async.events.journal import Journal
from npu_async.hccl.comm import Disconnect
from npu_async.hccl.fabric import Fabric
from npu_async.hccl.plane import DataPlane, Offer, Transfer, buffers_of
from npu_async.hccl.topology import Topology
from npu_async.hccl.work import BaseWork, Work
from npu_async.hccl.work_update import Positions


class LocalFabric(Fabric, Generic[Offer]):
    """Hands each transfer to a data plane, and carries the marks of damage beside it."""

    def __init__(
        self,
        engine: Engine,
        journal: Journal,
        topology: Topology,
        algorithms: Mapping[int, str],
        plane: DataPlane[Offer],
        damage: DamageFlow,
    ) -> None:
        super().__init__(engine, journal, topology, algorithms)
        self._plane = plane
        self._damage = damage

    def move(self, works: Sequence[BaseWork], message: Positions | None) -> None:
        own = cast("Sequence[Work]", works)  # all of them were made in this process
        if self._damage.marks.by_storage:
            self._move_with_marks(own, message)
        else:
            self._move_bytes(own, message)

    def handle(self, message: object) -> None:
        super().handle(message)
        if isinstance(message, Disconnect):
            self._plane.release(message.comm)

    def _move_bytes(self, works: Sequence[Work], message: Positions | None) -> None:
        offers = list(map(self._plane.offer, works))
        if written := self._plane.complete(Transfer(works, offers, message)):
            for work in works:
                work.wait_for_bytes(written)

    def _move_with_marks(self, works: Sequence[Work], message: Positions | None) -> None:
        """Move the works' bytes, and pass their marks of damage on to where those bytes go."""
        damage = self._damage
        marks = [damage.carried_by(buffers_of(work)) for work in works]
        with damage.paused():
            self._move_bytes(works, message)
            if any(marks):
                calls, plans = [work.call for work in works], [work.plan for work in works]
                for work, result in zip(works, spread(calls, plans, marks, message), strict=True):
                    damage.deliver(buffers_of(work), result, work.log.rank)
