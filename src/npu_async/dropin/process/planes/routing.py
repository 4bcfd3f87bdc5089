"""The one place that chooses how the bytes of a real process's works travel."""

from npu_async.dropin.job import wire
from npu_async.dropin.process.planes.inline import InlinePlane
from npu_async.dropin.process.planes.link import JobLink
from npu_async.dropin.process.planes.memory import MemoryPlane
from npu_async.dropin.process.planes.sockets import SocketPlane
from npu_async.engine.actor import Signal
from npu_async.hccl.comm import Comm
from npu_async.hccl.plane import DataPlane, Transfer, buffers_of
from npu_async.hccl.work import Work

# Up to so many bytes of a rank's tensors travel with its call, through the coordinator.
_SMALL_COLLECTIVE = 1 << 15
_SMALL_MESSAGE = 1 << 18


class RoutingPlane(DataPlane[wire.Offer]):
    """Gives each work and each transfer to the plane that suits it.

    A rank has to offer before it knows its peers' sizes and machines, so the plane that completes
    a transfer may not be the one that made the offer. Shared memory also reads inline offers, and
    sockets need none.
    """

    def __init__(self, link: JobLink) -> None:
        self._inline = InlinePlane()
        self._memory = MemoryPlane(link)
        self._sockets = SocketPlane(link)
        self._planes = (self._inline, self._memory, self._sockets)

    def offer(self, work: Work) -> wire.Offer:
        return self._plane_that_offers(work).offer(work)

    def complete(self, transfer: Transfer[wire.Offer]) -> Signal | None:
        return self._plane_that_completes(transfer).complete(transfer)

    def is_moving(self) -> bool:
        return self._sockets.is_moving()  # no other plane moves bytes in the background

    def release(self, comm: Comm) -> None:
        for plane in self._planes:
            plane.release(comm)

    def close(self) -> None:
        for plane in self._planes:
            plane.close()

    def _plane_that_offers(self, work: Work) -> DataPlane[wire.Offer]:
        nbytes = buffers_of(work).nbytes
        if work.peers:
            return self._inline if nbytes <= _SMALL_MESSAGE else self._sockets
        return self._inline if nbytes <= _SMALL_COLLECTIVE else self._memory

    def _plane_that_completes(self, transfer: Transfer[wire.Offer]) -> DataPlane[wire.Offer]:
        if isinstance(transfer.offers[0], wire.Results):
            return self._inline
        if transfer.message is None and transfer.is_on_one_machine:
            return self._memory
        return self._sockets
