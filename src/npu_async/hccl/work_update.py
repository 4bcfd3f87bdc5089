"""What a communicator tells one of its works. These also travel between processes."""

import msgspec

from npu_async.errors import HcclResult, Reason
from npu_async.events.base import Event


class Transferred(msgspec.Struct, tag=True):
    pass


class LinkFailed(msgspec.Struct, tag=True):
    cause: Event
    was_retried: bool


class Mismatched(msgspec.Struct, tag=True):
    text: str
    detected: bool


class Blocked(msgspec.Struct, tag=True):
    """For the log only: the waiting rank's program is told nothing."""

    on_rank: int
    cause: Event


class Suspended(msgspec.Struct, tag=True):
    cause: Event


WorkUpdate = Transferred | LinkFailed | Mismatched | Blocked | Suspended


class Refusal(msgspec.Struct, array_like=True):
    """Why HCCL will not create a communicator."""

    result: HcclResult
    text: str
    holder: int | None = None  # the rank that has the port, or another's device
    reason: Reason | None = None
