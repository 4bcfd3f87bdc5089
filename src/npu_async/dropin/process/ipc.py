"""Shares storages and events with the other processes of a server, and opens theirs."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import UntypedStorage

from npu_async.device.sharing import OTHER_SERVER, Share, bad_handle
from npu_async.dropin.native.load import native
from npu_async.dropin.notes import note
from npu_async.dropin.process import shared_memory as shared
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.damage import on_host
from npu_async.dropin.process.shared_events import SharedEvent, SharedEvents
from npu_async.dropin.process.shared_memory import COUNTERS, EVENT, SLOT_BYTES, STORAGE, Location
from npu_async.errors import Failure, NotEmulatedError, invalid_device_failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held

_NO_EVENT = bytes(EVENT.length)


class _Moved(NamedTuple):
    """A block's bytes, once they lie in the process's shared file."""

    offset: int
    memory: UntypedStorage


class Ipc:
    """Makes and opens handles. The program's threads call it, also those of its queues."""

    def __init__(self, bridge: Bridge, node: str, physical_ids: tuple[int, ...]) -> None:
        self.events = SharedEvents(bridge)
        self._bridge = bridge
        self._process = bridge.process
        self._node = zlib.crc32(node.encode())
        self._physical_ids = physical_ids
        self._file: shared.SharedFile | None = None
        self._moved: dict[int, _Moved] = {}  # by block

    def share(self, storage: UntypedStorage, held: Held) -> tuple[Any, ...]:
        """Share a storage, and return the eight items that upstream's `_share_npu_` does.

        They are the arguments of `open`, and then whether there is an event to wait for.
        """
        device, nbytes = held.device, storage.nbytes()
        if not nbytes:
            return device, None, 0, 0, None, 0, None, None
        if native.is_lent_or_borrowed(storage):  # sharing moves the bytes, and so would part them
            raise NotEmulatedError("sharing a combined tensor, or a part of one")
        if not held.block:  # as after a lazy clone
            storage.resize_(nbytes)
            held = held._replace(block=native.place_of(storage).block)
        if (damage := self._process.job.damage).fresh.is_active:
            with damage.paused():  # Another process may load weights into it.
                damage.fresh.note_exposed([on_host(native.tensor_of_bytes(storage))])
        items: list[Any] = []

        def export() -> Share:
            file = self._own_file()
            moved = self._moved.get(held.block) or self._move(storage, held)
            counters, slot = file.add_counter()
            event = SharedEvent(*file.add_event()) if self._process.sharing.has_events else None
            record = event.count_record() if event else 0
            items.extend((self._location(device, 0).handle(STORAGE), nbytes, moved.offset))
            items.extend((self._location(device, counters.offset).handle(COUNTERS), slot))
            items.extend((self.event_handle(event, device), True) if event else (_NO_EVENT, False))
            return Share(
                lambda: bool(counters.values[slot] <= 0),
                functools.partial(event.reach, record) if event else lambda: None,
                functools.partial(self._discard, held.block),
            )

        format, stream = held.descriptor.format.name, native.current_stream(device)
        op = native.new_handle()
        call = inputs.ShareStorage(op, held.block, format, device=device, stream=stream)
        self._bridge.call(call, export)
        return device, *items

    def open(
        self,
        index: int,
        handle: bytes,
        nbytes: int,
        offset: int,
        counters: bytes,
        slot: int,
        event: bytes | None,
    ) -> UntypedStorage:
        """Open a storage that another process has shared, behind its producer's event."""
        with self._raising_failures():
            location = Location.parse(handle, STORAGE)
            device = self._index_of(location)
            if index != device:  # upstream opens it on the device of that index
                mine = ",".join(map(str, self._physical_ids))
                note(
                    f"a tensor on physical device {location.device} was shared as npu:{index}, but "
                    f"this process sees devices {mine}, so here that one is npu:{device}; put this "
                    "index in the handle's arguments, or give both processes one mask"
                )
                if index >= len(self._physical_ids):
                    raise invalid_device_failure()
                raise bad_handle(f"it is not on npu:{index}")
            ready = None
            if event is not None:
                ready, _ = self.open_event(event)
            with location.opened() as file:
                size, producer_block = shared.read_header(file, offset)
                if not 0 < nbytes <= size:
                    raise bad_handle(f"the storage has {size} bytes, not {nbytes}")
                counter = _counter_offset(counters, slot, location.token)
                storage: UntypedStorage = native.open_shared(file, offset, nbytes, counter, device)
        block = native.place_of(storage).block
        call = inputs.OpenShared(block, nbytes, location.rank, producer_block, device=device)
        self._bridge.call(call).storage = functools.partial(native.block_bytes, block)
        if ready is not None:
            self.events.wait(ready, device, native.current_stream(device))
        return storage

    def new_event(self) -> SharedEvent:
        """Return an event that other processes can open."""
        return SharedEvent(*self._bridge.do(self._own_file).add_event())

    def event_handle(self, event: SharedEvent, device: int) -> bytes:
        """Return the handle by which another process opens the event."""
        return self._location(device, event.slots.offset + event.index * SLOT_BYTES).handle(EVENT)

    def open_event(self, handle: bytes) -> tuple[SharedEvent, int]:
        """Return another process's event, and the index that its device has in this process."""
        with self._raising_failures():
            location = Location.parse(handle, EVENT)
            device = self._index_of(location)
            with location.opened() as file:
                return SharedEvent(shared.Slots(file, location.offset, 2), 0), device

    @contextlib.contextmanager
    def _raising_failures(self) -> Iterator[None]:
        """Raise a failure of the core as the exception that the program would get."""
        try:
            yield
        except Failure as failure:
            raise self._process.host.to_exception(failure) from None

    def _index_of(self, location: Location) -> int:
        """Return this process's index of a handle's device, or raise if it cannot use that one."""
        if location.node != self._node:
            raise bad_handle(OTHER_SERVER)
        if location.device not in self._physical_ids:
            raise bad_handle(
                f"it is on physical device {location.device}, and ASCEND_RT_VISIBLE_DEVICES leaves "
                f"this process only {','.join(map(str, self._physical_ids))}"
            )
        return self._physical_ids.index(location.device)

    def _own_file(self) -> shared.SharedFile:
        """Return the process's shared file, which is made on first use."""
        if self._file is None:
            self._file = shared.SharedFile()
        return self._file

    def _location(self, device: int, offset: int) -> Location:
        """Return the location of an offset in the process's own file."""
        file, physical, rank = self._own_file(), self._physical_ids[device], self._process.log.rank
        return Location(file.token, os.getpid(), file.file, self._node, physical, rank, offset)

    def _move(self, storage: UntypedStorage, held: Held) -> _Moved:
        """Move a storage's bytes into the shared file.

        This runs on the core's thread, where no collective can be writing to them.
        """
        file = self._own_file()
        offset = file.add_storage(storage.nbytes(), held.block)
        memory = native.move_to_file(storage, file.file, offset)
        if allocation := self._process.device_at(held.device).allocator.allocation(held.block):
            allocation.storage = lambda: memory  # so that a fault finds it in limbo too
        moved = self._moved[held.block] = _Moved(offset, memory)
        return moved

    def _discard(self, block: int) -> None:
        """Give back the part of the file that a freed block had."""
        offset, memory = self._moved.pop(block)
        self._own_file().remove_storage(offset)
        native.discard_when_unmapped(memory)


def _counter_offset(counters: bytes, slot: int, token: bytes | None = None) -> int:
    """Return where a counter lies in its file. With a `token`, it must be in that file."""
    location = Location.parse(counters, COUNTERS)
    if not 0 <= slot < shared.COUNTERS_PER_PAGE or token not in (None, location.token):
        raise bad_handle(f"counter {slot} is not one of its producer's")
    return location.offset + slot * SLOT_BYTES


def release_counter(counters: bytes, slot: int) -> None:
    """Count a share down without opening it. As upstream, ignore a counter that is not there."""
    with contextlib.suppress(Failure), Location.parse(counters, COUNTERS).opened() as file:
        counter = shared.Slots(file, _counter_offset(counters, slot), 1)
        counter.values[0] -= 1
