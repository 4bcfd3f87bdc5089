"""Answers the processes that wait until none of the job's can do any more by itself."""

import time

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Members
from npu_async.dropin.job.server import Peer
from npu_async.settings.real_time import LIMITS


class JobRest:
    """On the coordinator's thread."""

    def __init__(self, members: Members) -> None:
        self._members = members
        self._since: float | None = None
        self._leaving: dict[Peer, float] = {}  # with when each said goodbye

    def let_leave_at_rest(self, peer: Peer) -> None:
        self._leaving[peer] = time.monotonic()

    def answer(self, is_fabric_busy: bool, is_disturbed: bool, fired: list[int]) -> None:
        """A stop waits only in a job that a fault has disturbed."""
        now, members = time.monotonic(), list(self._members)
        statuses = [member.current_status for member in members]
        is_at_rest = not is_fabric_busy and all(each and each.is_at_rest for each in statuses)
        self._since = (self._since or now) if is_at_rest else None
        seconds = now - (self._since or now)
        for member, status in zip(members, statuses, strict=True):
            wanted = status.awaits_rest if status else None
            if wanted is not None and wanted <= seconds and (is_at_rest or not is_disturbed):
                member.outbox.append(wire.AtRest(seconds, fired))
        for peer, since in tuple(self._leaving.items()):
            if is_at_rest or now - since > LIMITS.landing_wait:
                del self._leaving[peer]
                peer.send(None)
