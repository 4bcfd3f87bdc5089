"""When a non-blocking copy to the host shows: only once the host has waited for it.

A script's ops run as they are issued, so its downloads have to be held back. In the async API the
stream runs later than the host, which has the same effect.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple, Protocol


class Download(Protocol):
    """Bytes that have left the device. `land` writes them to the host's tensor, once."""

    def land(self) -> None: ...
    def storage(self) -> int: ...
    def address(self) -> int: ...
    def is_unread(self) -> bool: ...


class Position(NamedTuple):
    stream: tuple[int, int]  # with its device
    tick: int
    last_wait: int  # when the stream last waited for another, and so may follow any


class Downloads:
    """Any thread may call it. It has no lock, as each step is one operation on a dict."""

    def __init__(self) -> None:
        self.next_tick = itertools.count(1).__next__
        self._held: dict[Download, Position] = {}
        self._last_waits: dict[tuple[int, int], int] = {}

    def position(self, device: int, stream: int, follows_any: bool = False) -> Position:
        tick, key = self.next_tick(), (device, stream)
        return Position(key, tick, tick if follows_any else self._last_waits.get(key, 0))

    def note_wait(self, device: int, stream: int) -> None:
        self._last_waits[device, stream] = self.next_tick()

    def hold(self, device: int, stream: int, tick: int, new: Download) -> None:
        # Or a loop that never waits would hold ever more.
        self._land(lambda old, _: old.address() == new.address() or old.is_unread())
        self._held[new] = Position((device, stream), tick, 0)

    def land_before(self, reached: Position) -> None:
        stream, tick, last_wait = reached
        self._land(lambda _, issued: issued.tick < (tick if issued.stream == stream else last_wait))

    def land_stream(self, device: int, stream: int) -> None:
        self.land_before(self.position(device, stream))

    def land_into(self, storage: int) -> None:
        """The device sees its own writes."""
        self._land(lambda download, _: download.storage() == storage)

    def land_all(self) -> None:
        self._land(lambda *_: True)

    def _land(self, is_due: Callable[[Download, Position], bool]) -> None:
        for download, issued in self._held.copy().items():
            if is_due(download, issued):
                download.land()
                self._held.pop(download, None)
