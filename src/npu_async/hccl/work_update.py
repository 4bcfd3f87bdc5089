"""What a communicator tells its members and their works. It also travels between processes."""

from typing import NamedTuple

import msgspec

from npu_async.errors import HcclResult, Reason
from npu_async.events.base import Event


class Transferred(msgspec.Struct, tag=True):
    """Says that all of the work's transfers have been handed to the data plane."""


class LinkFailed(msgspec.Struct, tag=True):
    """Says that a link which the work needs is down."""

    cause: Event
    was_retried: bool
    why_not: str = ""  # why op retry, which was asked for, cannot rescue the work


class Mismatched(msgspec.Struct, tag=True):
    """Says that the calls which have met disagree. Unless HCCL has `detected` it, they hang."""

    text: str
    detected: bool


class Blocked(msgspec.Struct, tag=True):
    """Says which rank's outage the work waits for. Only the log is told, and not the program."""

    on_rank: int
    cause: Event


class Suspended(msgspec.Struct, tag=True):
    """Says that the work cannot complete, since a member was stopped and not all have resumed."""

    cause: Event


WorkUpdate = Transferred | LinkFailed | Mismatched | Blocked | Suspended


class Positions(NamedTuple):
    """Says which of the sender's tensors a message takes, and which of the receiver's it fills."""

    sent: int
    received: int


class Refusal(msgspec.Struct, array_like=True):
    """Says why HCCL will not create a communicator."""

    result: HcclResult
    text: str
    holder: int | None = None  # the rank that has the port, or another's device
    reason: Reason | None = None
