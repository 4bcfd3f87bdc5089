"""When a non-blocking copy to the host shows: only once the host has waited for it.

A script's ops run as they are issued, so its downloads have to be held back. In the async API the
stream runs later than the host, which has the same effect.
"""

from collections.abc import Callable
from typing import Protocol


class Download(Protocol):
    """Bytes that have left the device. `deliver` writes them to the host's tensor, once."""

    def deliver(self) -> None: ...
    def has_arrived(self) -> bool: ...
    def storage(self) -> int: ...
    def address(self) -> int: ...
    def is_unread(self) -> bool: ...


class Downloads:
    """Holds back a process's downloads until the host may see them.

    Any thread may call it. It has no lock, as each step is one operation on a dict.
    """

    def __init__(self) -> None:
        self._held: dict[Download, None] = {}

    def hold(self, new: Download) -> None:
        """Hold back a new download, and deliver those that it replaces or no one can read."""
        # Otherwise a loop that never waits would hold ever more of them.
        self._deliver(lambda old: old.address() == new.address() or old.is_unread())
        self._held[new] = None

    def deliver_arrived(self) -> None:
        """Deliver those that the host has waited for, be it through other streams."""
        if self._held:
            self._deliver(lambda download: download.has_arrived())

    def deliver_into(self, storage: int) -> None:
        """Deliver those into one storage, since the device sees its own writes."""
        self._deliver(lambda download: download.storage() == storage)

    def _deliver(self, is_due: Callable[[Download], bool]) -> None:
        for download in self._held.copy():
            if is_due(download):
                download.deliver()
                self._held.pop(download, None)
