"""What takes a device's memory besides one process's allocator."""

from collections.abc import Hashable

import torch

from npu_async.device.block_sizes import round_up
from npu_async.device.memory_stats import format_size
from npu_async.errors import ErrCode, Failure
from npu_async.events.base import MemoryHolders

# This is fitted: it is what a profiled process held on hardware besides its allocator and HCCL.
CONTEXT_BYTES = 310 << 20
_WORKSPACE_PADDING, _WORKSPACE_STEP = 32, 2 << 20


class Occupancy:
    """Counts a process's context and communicators on one device, and what others hold there."""

    __slots__ = ("buffers", "others", "unmapped", "workspaces")

    def __init__(self) -> None:
        self.buffers: dict[Hashable, int] = {}  # by communicator, or by the name that some share
        self.others: tuple[tuple[int, int], ...] = ()  # each other process's rank and bytes
        self.workspaces: dict[int, int] = {}  # by stream, if they are kept apart
        # By address, the allocator's segments that count as reserved but have no memory.
        self.unmapped: dict[int, int] = {}

    @property
    def own(self) -> int:
        """The bytes of this process's context, communicators' buffers and workspaces.

        They are less what is unmapped, so that with the reserved bytes they give what it holds.
        """
        taken = CONTEXT_BYTES + sum(self.buffers.values()) + sum(self.workspaces.values())
        return taken - sum(self.unmapped.values())

    @property
    def total(self) -> int:
        """The bytes that the allocator cannot use: this process's own, and the others'."""
        return self.own + sum(nbytes for _, nbytes in self.others)

    def holders(self) -> MemoryHolders:
        """Return who holds the memory, for the log of an out-of-memory error."""
        buffer_bytes = sum(self.buffers.values())
        workspaces = sum(self.workspaces.values())
        return MemoryHolders(
            CONTEXT_BYTES, len(self.buffers), buffer_bytes, self.others, workspaces
        )

    def has_workspace(self, stream: int, nbytes: int) -> bool:
        return self.workspaces.get(stream, 0) >= nbytes + _WORKSPACE_PADDING

    def workspace_growth(self, stream: int, nbytes: int) -> int:
        """Return how much more of the device a stream takes, to have a workspace of this size."""
        return _workspace_size(nbytes) - self.workspaces.get(stream, 0)

    def grow_workspace(self, stream: int, nbytes: int) -> None:
        """Give a stream a larger workspace. No cached block is released for it."""
        self.workspaces[stream] = _workspace_size(nbytes)

    def workspace_failure(self, nbytes: int, device: int, free: int, total: int) -> Failure:
        """Return the failure of a workspace for which the device has no room."""
        failure = Failure(
            f"NPU out of memory. NPUWorkspaceAllocator tried to allocate {format_size(nbytes)}"
            f"(NPU {device}; {format_size(total)} total capacity; {format_size(free)} free). "
            "If you want to reduce memory usage, take a try to set the environment variable "
            "TASK_QUEUE_ENABLE=1.",
            ErrCode.MEMORY,
            kind=torch.OutOfMemoryError,
            reason="out-of-memory",
        )
        failure.memory = self.holders()
        return failure


def _workspace_size(nbytes: int) -> int:
    return round_up(nbytes + _WORKSPACE_PADDING, _WORKSPACE_STEP)
