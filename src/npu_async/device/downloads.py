"""When a non-blocking copy to the host shows: only once the host has waited for it.

A script's ops run as they are issued, so its downloads have to be held back. In the async API the
stream runs later than the host, which has the same effect.
"""

from collections.abc import Callable
from typing import Protocol


class Download(Protocol):
    """Bytes that have left the device. `land` writes them to the host's tensor, once."""

    def land(self) -> None: ...
    def has_arrived(self) -> bool: ...
    def storage(self) -> int: ...
    def address(self) -> int: ...
    def is_unread(self) -> bool: ...


class Downloads:
    """Any thread may call it. It has no lock, as each step is one operation on a dict."""

    def __init__(self) -> None:
        self._held: dict[Download, None] = {}

    def hold(self, new: Download) -> None:
        # Or a loop that never waits would hold ever more.
        self._land(lambda old: old.address() == new.address() or old.is_unread())
        self._held[new] = None

    def land_arrived(self) -> None:
        """Land those that the host has waited for, be it through other streams."""
        if self._held:
            self._land(lambda download: download.has_arrived())

    def land_into(self, storage: int) -> None:
        """The device sees its own writes."""
        self._land(lambda download: download.storage() == storage)

    def _land(self, is_due: Callable[[Download], bool]) -> None:
        for download in self._held.copy():
            if is_due(download):
                download.land()
                self._held.pop(download, None)
