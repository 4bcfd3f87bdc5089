"""Shares storages and events with the other processes of a server, and opens theirs."""

import contextlib
import functools
import os
import zlib
from collections.abc import Iterator
from typing import Any

from torch import UntypedStorage

from npu_async.device.sharing import OTHER_SERVER, Share, bad_handle
from npu_async.dropin.native import rules
from npu_async.dropin.native.load import native
from npu_async.dropin.process import shared_memory as shared
from npu_async.dropin.process.bridge import Bridge
from npu_async.dropin.process.shared_events import SharedEvent, SharedEvents
from npu_async.dropin.process.shared_memory import COUNTERS, EVENT, SLOT_BYTES, STORAGE, Place
from npu_async.errors import Failure, NotEmulatedError, invalid_device_failure
from npu_async.events import inputs
from npu_async.runtime.storages import Held

_NO_EVENT = bytes(EVENT.length)


class Ipc:
    """The program's threads call it, also those on which queues pickle."""

    def __init__(self, bridge: Bridge, node: str, physical_ids: tuple[int, ...]) -> None:
        self.events = SharedEvents(bridge)
        self._bridge = bridge
        self._process = bridge.process
        self._node = zlib.crc32(node.encode())
        self._physical_ids = physical_ids
        self._file: shared.SharedFile | None = None
        self._moved: dict[int, tuple[int, UntypedStorage]] = {}  # by block: its offset and bytes

    def share(self, storage: UntypedStorage, held: Held) -> tuple[Any, ...]:
        device, nbytes = held.device, storage.nbytes()
        if not nbytes:
            return device, None, 0, 0, None, 0, None, None
        if native.is_lent_or_borrowed(storage):  # sharing moves the bytes, and so would part them
            raise NotEmulatedError("sharing a combined tensor, or a part of one")
        if not held.block:  # as after a lazy clone
            storage.resize_(nbytes)
            held = held._replace(block=native.place_of(storage).block)
        items: list[Any] = []

        def export() -> Share:
            file = self._own_file()
            offset, _ = self._moved.get(held.block) or self._move(storage, held)
            counters, slot = file.add_counter()
            event = SharedEvent(*file.add_event()) if self._process.sharing.has_events else None
            record = event.count_record() if event else 0
            items.extend((self._place(device, 0).handle(STORAGE), nbytes, offset))
            items.extend((self._place(device, counters.offset).handle(COUNTERS), slot))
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
        with self._raising_failures():
            place = Place.parse(handle, STORAGE)
            device = self._index_of(place)
            if index != device:  # upstream opens it on the device of that index
                mine = ",".join(map(str, self._physical_ids))
                rules.note(
                    f"a tensor on physical device {place.device} was shared as npu:{index}, but "
                    f"this process sees devices {mine}, so here that one is npu:{device}; put this "
                    "index in the handle's arguments, or give both processes one mask"
                )
                if index >= len(self._physical_ids):
                    raise invalid_device_failure()
                raise bad_handle(f"it is not on npu:{index}")
            ready = None if event is None else self.open_event(event)[0]
            with place.opened() as file:
                size, producer_block = shared.read_header(file, offset)
                if not 0 < nbytes <= size:
                    raise bad_handle(f"the storage has {size} bytes, not {nbytes}")
                counter = _counter_offset(counters, slot, place.token)
                storage: UntypedStorage = native.open_shared(file, offset, nbytes, counter, device)
        block = native.place_of(storage).block
        call = inputs.OpenShared(block, nbytes, place.rank, producer_block, device=device)
        self._bridge.call(call).storage = functools.partial(native.block_bytes, block)
        if ready is not None:
            self.events.wait(ready, device, native.current_stream(device))
        return storage

    def new_event(self) -> SharedEvent:
        return SharedEvent(*self._bridge.do(self._own_file).add_event())

    def event_handle(self, event: SharedEvent, device: int) -> bytes:
        return self._place(device, event.slots.offset + event.index * SLOT_BYTES).handle(EVENT)

    def open_event(self, handle: bytes) -> tuple[SharedEvent, int]:
        """With this process's index of its device."""
        with self._raising_failures():
            place = Place.parse(handle, EVENT)
            device = self._index_of(place)
            with place.opened() as file:
                return SharedEvent(shared.Slots(file, place.offset, 2), 0), device

    @contextlib.contextmanager
    def _raising_failures(self) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            raise self._process.host.to_exception(failure) from None

    def _index_of(self, place: Place) -> int:
        if place.node != self._node:
            raise bad_handle(OTHER_SERVER)
        if place.device not in self._physical_ids:
            raise bad_handle(
                f"it is on physical device {place.device}, and ASCEND_RT_VISIBLE_DEVICES leaves "
                f"this process only {','.join(map(str, self._physical_ids))}"
            )
        return self._physical_ids.index(place.device)

    def _own_file(self) -> shared.SharedFile:
        self._file = self._file or shared.SharedFile()
        return self._file

    def _place(self, device: int, offset: int) -> Place:
        file, physical, rank = self._own_file(), self._physical_ids[device], self._process.log.rank
        return Place(file.token, os.getpid(), file.file, self._node, physical, rank, offset)

    def _move(self, storage: UntypedStorage, held: Held) -> tuple[int, UntypedStorage]:
        """On the core's thread, where no collective can be writing to it."""
        file = self._own_file()
        offset = file.add_storage(storage.nbytes(), held.block)
        memory = native.move_to_file(storage, file.file, offset)
        if allocation := self._process.device_at(held.device).allocator.allocation(held.block):
            allocation.storage = lambda: memory  # so that a fault finds it in limbo too
        self._moved[held.block] = (offset, memory)
        return offset, memory

    def _discard(self, block: int) -> None:
        offset, memory = self._moved.pop(block)
        self._own_file().remove_storage(offset)
        native.discard_when_unmapped(memory)


def _counter_offset(counters: bytes, slot: int, token: bytes | None = None) -> int:
    place = Place.parse(counters, COUNTERS)
    if not 0 <= slot < shared.COUNTERS_PER_PAGE or token not in (None, place.token):
        raise bad_handle(f"counter {slot} is not one of its producer's")
    return place.offset + slot * SLOT_BYTES


def release_counter(counters: bytes, slot: int) -> None:
    """As upstream, it does nothing if there is no such counter."""
    with contextlib.suppress(Failure), Place.parse(counters, COUNTERS).opened() as file:
        counter = shared.Slots(file, _counter_offset(counters, slot), 1)
        counter.values[0] -= 1
