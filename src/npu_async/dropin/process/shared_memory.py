"""The memory that a process shares, and the handles by which others find it.

It is one file with no name, which others open through /proc. So only this user can reach it, and
the system frees it however its processes end.
"""

import contextlib
import ctypes
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from npu_async.device.block_sizes import round_up
from npu_async.device.sharing import FREED, PRODUCER_GONE, bad_handle
from npu_async.dropin.native.load import native

COUNTERS_PER_PAGE = 10_000
HEADER_BYTES = 64  # before each storage's data, which stays aligned
SLOT_BYTES = 8
_LOCATION = struct.Struct("<16sIIIiiq")
_HEADER = struct.Struct("<8sqq")
_MAGIC = b"npu data"
_EVENTS_PER_PAGE = 4096


class HandleKind(NamedTuple):
    """The form of one kind of handle: its first bytes and its length."""

    name: str
    prefix: bytes
    length: int


STORAGE = HandleKind("storage", b"\x01c", 67)
COUNTERS = HandleKind("counter", b"/c", 64)
EVENT = HandleKind("event", b"\x01v", 64)


class Location(NamedTuple):
    """What a handle says: whose file holds the thing, and at which offset."""

    token: bytes
    pid: int
    file: int
    node: int
    device: int  # the physical id
    rank: int
    offset: int

    def handle(self, kind: HandleKind) -> bytes:
        """Encode the location as a handle, which ends in a checksum."""
        body = (kind.prefix + _LOCATION.pack(*self)).ljust(kind.length - 4, b"\0")
        return body + zlib.crc32(body).to_bytes(4, "big")

    @classmethod
    def parse(cls, handle: object, kind: HandleKind) -> "Location":
        """Decode a handle, and raise the device's failure if it is malformed."""
        if isinstance(handle, bytes) and len(handle) == kind.length:
            location = cls(*_LOCATION.unpack_from(handle, len(kind.prefix)))
            if location.handle(kind) == handle:
                return location
        raise bad_handle(f"the {kind.name} handle is malformed: {repr(handle)[:60]}")

    def opened(self) -> contextlib.AbstractContextManager[int]:
        """Open the producer's file for the length of a `with` block."""
        return opened_file(self.token, self.pid, self.file)


def new_file(name: str = "npu_async") -> tuple[bytes, int]:
    """Create a file in memory, and return its token and its descriptor. /proc shows its name."""
    token = os.urandom(16)
    file = native.memfd_create(f"{name}-{token.hex()}")
    os.fchmod(file, 0o600)
    return token, file


@contextlib.contextmanager
def opened_file(token: bytes, pid: int, descriptor: int) -> Iterator[int]:
    """Open the file that another process has under this descriptor, if its token is the same."""
    path = f"/proc/{pid}/fd/{descriptor}"
    try:
        if token.hex() not in os.readlink(path):  # the pid has been used again
            raise FileNotFoundError
        file = os.open(path, os.O_RDWR)
    except (FileNotFoundError, ProcessLookupError):
        raise bad_handle(PRODUCER_GONE) from None
    except OSError as error:
        raise bad_handle(f"{path}: {error.strerror}") from None
    try:
        yield file
    finally:
        os.close(file)


def read_header(file: int, offset: int) -> tuple[int, int]:
    """Return the size and the block of the storage whose data starts at `offset`."""
    size = os.fstat(file).st_size
    if offset % mmap.PAGESIZE != HEADER_BYTES or not 0 < offset < size:
        raise bad_handle(f"its producer has no storage at offset {offset}")
    magic, nbytes, block = _HEADER.unpack(os.pread(file, _HEADER.size, offset - HEADER_BYTES))
    if magic != _MAGIC:
        raise bad_handle(FREED)
    return nbytes, block


class Slots:
    """Maps a row of whole numbers in shared memory."""

    def __init__(self, file: int, offset: int, count: int) -> None:
        self.offset = offset
        self.memory = native.map_bytes(file, offset, count * SLOT_BYTES)
        self.values: Any = (ctypes.c_int64 * count).from_address(self.memory.data_ptr())
        self.taken = 0


class SharedFile:
    """Lays out the storages, counters and events that one process shares.

    It grows for ever, so that a stale handle finds nothing. Freed parts take no memory.
    """

    def __init__(self) -> None:
        self.token, self.file = new_file()
        self._size = 0
        self._counters: Slots | None = None
        self._events: Slots | None = None
        self._lock = threading.RLock()

    def add_storage(self, nbytes: int, block: int) -> int:
        """Make room for a storage and its header, and return the offset of its data."""
        start = self._extend(HEADER_BYTES + nbytes)
        os.pwrite(self.file, _HEADER.pack(_MAGIC, nbytes, block), start)
        return start + HEADER_BYTES

    def remove_storage(self, offset: int) -> None:
        """Wipe a storage's header, so that its handles no longer open."""
        os.pwrite(self.file, bytes(_HEADER.size), offset - HEADER_BYTES)

    def add_counter(self) -> tuple[Slots, int]:
        """Return the page and the index of a new counter, which starts at 1.

        A page of counters is given back once all of its shares are over.
        """
        with self._lock:
            page = self._counters
            if page is None or page.taken == COUNTERS_PER_PAGE:
                if page is not None:
                    native.discard_when_unmapped(page.memory)
                page = self._counters = self._add_slots(COUNTERS_PER_PAGE)
            page.values[page.taken] = 1
            page.taken += 1
            return page, page.taken - 1

    def add_event(self) -> tuple[Slots, int]:
        """Return the page and the index of a new event.

        It has two slots: how often it has been recorded, and how many of those have been reached.
        """
        with self._lock:
            page = self._events
            if page is None or page.taken == 2 * _EVENTS_PER_PAGE:
                page = self._events = self._add_slots(2 * _EVENTS_PER_PAGE)
            page.taken += 2
            return page, page.taken - 2

    def _add_slots(self, count: int) -> Slots:
        return Slots(self.file, self._extend(count * SLOT_BYTES), count)

    def _extend(self, nbytes: int) -> int:
        """Grow the file by whole pages, and return where the new part starts."""
        with self._lock:
            start = self._size
            self._size += round_up(nbytes, mmap.PAGESIZE)
            os.ftruncate(self.file, self._size)
            return start
