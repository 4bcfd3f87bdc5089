"""The data plane: how the bytes of works that have met get from one rank to another.

A plane decides nothing that the log shows. The communicator says which works meet and when, and
the fabric carries the marks of damage, whichever plane it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from msgspec import Struct
from torch import Tensor

from npu_async.engine.actor import Signal
from npu_async.errors import NotEmulatedError
from npu_async.events.inputs import Collective
from npu_async.hccl.buffers import Buffers
from npu_async.hccl.comm import Comm
from npu_async.hccl.lowering import Plan
from npu_async.hccl.transfer import move
from npu_async.hccl.work import Work
from npu_async.hccl.work_update import Positions
from npu_async.ops.overruns import overruns

Offer = TypeVar("Offer")


class RemoteWork(Struct):
    """Describes a work whose tensors are in another process."""

    call: Collective
    plan: Plan
    factor: float  # of a PREMUL_SUM
    process_id: int

    def stand_in(self, inputs: Sequence[Tensor]) -> Buffers:
        """Return buffers that take its place in the arithmetic, given copies of its inputs."""
        return Buffers(self.call.name, inputs, (), self.factor, is_here=False)


class Transfer(Struct, Generic[Offer]):
    """Holds the works that a communicator has matched, and what each has offered."""

    sides: Sequence[Work | RemoteWork]  # in rank order, or else the sender and the receiver
    offers: Sequence[Offer]
    message: Positions | None  # None for a collective
    number: int = 0  # which tells transfers apart between processes
    is_on_one_machine: bool = True
    is_direct: bool = False  # Its ranks have met without the coordinator, and so it has no number.

    def plans(self) -> list[Plan]:
        return [side.plan for side in self.sides]


class DataPlane(ABC, Generic[Offer]):
    """Offers and completes the bytes of one process's works, on the thread of its core."""

    @abstractmethod
    def offer(self, work: Work) -> Offer:
        """Return what the other sides of a transfer need in order to read this work's inputs.

        A work whose peers are in other processes is asked as it joins, and may then never meet
        them. Any other is asked just before its transfer is completed.
        """

    @abstractmethod
    def complete(self, transfer: Transfer[Offer]) -> Signal | None:
        """Write the results of those sides of a transfer that are in this process.

        Return None if that is done, or else a signal that is set once it is. The works go on
        waiting until then, and so for ever if a peer dies part-way.
        """

    def is_moving(self) -> bool:
        """Return whether bytes are under way that may yet release a rank which looks blocked."""
        return False

    def release(self, comm: Comm) -> None:
        """Free what is kept for a communicator, which has been destroyed."""

    def close(self) -> None:
        """Give up on the transfers that are under way, as the process is about to exit."""


class LocalPlane(DataPlane[Buffers | None]):
    """Computes straight from and to the tensors of ranks that share a process."""

    def offer(self, work: Work) -> Buffers | None:
        return work.buffers

    def complete(self, transfer: Transfer[Buffers | None]) -> None:
        ranks = [buffers for buffers in transfer.offers if buffers is not None]
        if any(overruns(tensor) for own in ranks for tensor in (*own.inputs, *own.outputs)):
            raise NotEmulatedError(
                "in the async API, shrinking a storage that a work has yet to use"
            )
        if ranks:  # a replay has no tensors
            move(transfer.plans(), ranks, transfer.message)


def buffers_of(work: Work) -> Buffers:
    """Return the tensors of a work that has not ended, in a run that is no replay."""
    assert work.buffers is not None
    return work.buffers
