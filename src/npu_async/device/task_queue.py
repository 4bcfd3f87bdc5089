"""The queue between the host and its device's launch thread: one per device, for all streams."""

import itertools
from collections.abc import Iterator
from enum import IntEnum

from npu_async import errors
from npu_async.device.driver_error import DriverError
from npu_async.device.ops import Op
from npu_async.errors import ErrCode, Failure
from npu_async.events.base import Event
from npu_async.events.derived import QueueStatusChanged
from npu_async.events.rank_log import RankLog

CAPACITY = 4095


class QueueStatus(IntEnum):
    """The task queue's status, under torch_npu's names and numbers."""

    INIT = 0
    RUN = 1
    NEED_EXIT = 2
    CAN_EXIT = 3
    ERROR_EXIT = 4
    UCE_EXIT = 5
    STOP_EXIT = 6
    HBM_ECC_EXIT = 7
    SUSPECT_MEM_EXIT = 8
    HCCS_LINK_EXIT = 9
    HCCL_OP_RETRY_EXIT = 10
    SUSPECT_REMOTE_EXIT = 11


_STATUS_AFTER = {
    errors.UCE: QueueStatus.UCE_EXIT,
    errors.FORCE_STOP: QueueStatus.STOP_EXIT,
    errors.ECC: QueueStatus.HBM_ECC_EXIT,
    errors.SUSPECT_MEM: QueueStatus.SUSPECT_MEM_EXIT,
    errors.LINK: QueueStatus.HCCS_LINK_EXIT,
    errors.RETRY_FAILED: QueueStatus.HCCL_OP_RETRY_EXIT,
    errors.SUSPECT_REMOTE: QueueStatus.SUSPECT_REMOTE_EXIT,
}


class TaskQueue:
    """Holds the queue's status, the error that has closed it, and the ops that are in flight."""

    def __init__(self, log: RankLog, device: int, enabled: bool) -> None:
        self.enabled = enabled
        self.status = QueueStatus.INIT
        self.launcher_alive = True
        self.error: DriverError | None = None  # behind a tagged status
        self.changed: Event | None = None
        self._log = log
        self._device = device
        self._untagged = ("", "")  # the op and the text behind ERROR_EXIT
        self._issued: list[Op] = []

    @property
    def is_open(self) -> bool:
        return self.status <= QueueStatus.RUN

    def check(self) -> None:
        """Raise the queue form of the error, as an enqueue or a drain does."""
        if self.status < QueueStatus.ERROR_EXIT:
            return
        if self.error is not None:
            raise Failure(self.error.queue_text(), ErrCode.ACL, cause=self.changed)
        self._set(QueueStatus.CAN_EXIT, self.changed)  # an untagged error is raised only once
        name, text = self._untagged
        raise Failure(
            "The Inner error is reported as above. The process exits for this inner error, "
            f"and the current working operator name is {name}.\n"
            "Operators run asynchronously, so this stack trace may point elsewhere; "
            "set ASCEND_LAUNCH_BLOCKING=1 for an exact one.",
            ErrCode.ACL,
            tail=f"\n{text}",
            cause=self.changed,
        )

    def close_over(self, error: DriverError, op_name: str = "") -> None:
        """Close the queue over a driver error, in the status that belongs to its code."""
        if error.code in _STATUS_AFTER:
            self.error = error
            self._set(_STATUS_AFTER[error.code], error.event)
        else:
            self.close_untagged(op_name, error.queue_text(), error.event)

    def close_untagged(self, op_name: str, text: str, cause: Event) -> None:
        """Close the queue over an error that has no status of its own, and end its thread."""
        if self.is_open:
            self.launcher_alive = False  # for good: no restart brings it back
            self._untagged = (op_name, text)
            self._set(QueueStatus.ERROR_EXIT, cause)

    def reopen(self, cause: Event) -> None:
        """Put the queue back in its first status, as `restart_device` does."""
        self.error = None
        self._set(QueueStatus.INIT, cause)

    def _set(self, status: QueueStatus, cause: Event | None) -> None:
        if status is not self.status:
            self.status = status
            changed = QueueStatusChanged(status.name, device=self._device)
            self.changed = self._log.emit(changed, cause)

    def add(self, op: Op) -> None:
        self._forget_finished()
        self._issued.append(op)

    def unrun_before(self, op: Op) -> Iterator[Op]:
        """Yield the ops that were issued before this one and have not had their effect yet."""
        self._forget_finished()
        earlier = itertools.takewhile(lambda issued: issued is not op, self._issued)
        return (issued for issued in earlier if not issued.has_run)

    def _forget_finished(self) -> None:
        issued = self._issued
        while issued and issued[0].done:
            del issued[0]

    def oldest_if_full(self) -> Op | None:
        """Return the op that a launch must wait for if the queue is full, or else None."""
        if len(self._issued) >= CAPACITY:
            self._issued = self.unfinished()
        return self._issued[0] if len(self._issued) >= CAPACITY else None

    def unfinished(self) -> list[Op]:
        return [op for op in self._issued if not op.done]

    def doom_from(self, raised: Op) -> None:
        """Withdraw an op that has raised, and all that were issued after it.

        On hardware a bad op raises at its call, so nothing after it would have been issued.
        """
        for op in reversed(self._issued):
            op.doomed = True
            if op is raised:
                return
