"""The shared memory in which a communicator's ranks post their calls, and count who has come.

Meetings are numbered from 1. All but the flag that closes the memory exists twice, for odd and for
even meetings, since a rank may go on to the next while others still read the last. It can get no
further without them.
"""

import contextlib

import msgspec

from npu_async.dropin.job import wire
from npu_async.dropin.native.load import native
from npu_async.dropin.process.direct.futex import Futex
from npu_async.dropin.process.direct.mapping import Mapping
from npu_async.errors import Failure

MOST_POSTED_BYTES = 1 << 16
_WORD_BYTES, _LENGTH_BYTES = 8, 4
_CLOSED, _ARRIVALS, _SECOND_ARRIVALS, _HEADER_WORDS = 0, 1, 3, 5  # by their first word
_SLOT_BYTES = _LENGTH_BYTES + MOST_POSTED_BYTES
_SLOTS_A_RANK = 3  # for the two meetings, and for where its futex is
_FUTEX_SLOT = 2
_COUNT_BITS = 8
CALLED_OFF = (1 << _COUNT_BITS) - 1  # in place of a count


class ArrivalCount:
    """Counts the ranks at one meeting, in a word that also holds the meeting's number."""

    def __init__(self, address: int, number: int, ranks: int) -> None:
        self._address, self._number, self._ranks = address, number, ranks

    @property
    def count(self) -> int:
        """How many have come, or `CALLED_OFF`."""
        return self._count_in(native.load_word(self._address))

    @property
    def is_full(self) -> bool:
        return self.count == self._ranks

    def arrive(self) -> None:
        """Count this rank in, unless the meeting has been called off."""
        while True:
            word = native.load_word(self._address)
            count = self._count_in(word)
            if count == CALLED_OFF or self._replace(word, count + 1):
                return

    def call_off(self) -> None:
        """Call the meeting off, unless all have come. So the ranks agree on which it was."""
        while True:
            word = native.load_word(self._address)
            if self._count_in(word) == self._ranks or self._replace(word, CALLED_OFF):
                return

    def _count_in(self, word: int) -> int:
        return word & CALLED_OFF if word >> _COUNT_BITS == self._number else 0

    def _replace(self, word: int, count: int) -> bool:
        return native.replace_word(self._address, word, self._number << _COUNT_BITS | count)


class MeetingMemory:
    """Is one rank's view of the memory. Only its core's thread may use it."""

    def __init__(self, ranks: int, place: int, futex: Futex, file: wire.OpenFile | None) -> None:
        """Map that file or else a new one, and say in it where this rank's futex is."""
        self._ranks, self._place = ranks, place
        self._mapping = Mapping(_slot_at(ranks, 0), file)
        self.file = self._mapping.file
        self._futexes: dict[int, Futex] = {}  # the others', by place
        self._is_mapped_by_all = False
        self._write(_FUTEX_SLOT, msgspec.msgpack.encode(futex.file))

    @property
    def is_closed(self) -> bool:
        return bool(native.load_word(self._word(_CLOSED)))

    def is_mapped_by_all(self) -> bool:
        if not self._is_mapped_by_all:
            futexes = (self._read(place, _FUTEX_SLOT) for place in range(self._ranks))
            self._is_mapped_by_all = all(map(len, futexes))
        return self._is_mapped_by_all

    def close(self) -> None:
        """Tell all ranks that there will be no more meetings here."""
        if native.replace_word(self._word(_CLOSED), 0, 1):
            self.wake_others()

    def arrivals(self, number: int) -> ArrivalCount:
        return ArrivalCount(self._word(_ARRIVALS + number % 2), number, self._ranks)

    def second_arrivals(self, number: int) -> ArrivalCount:
        """Return the count for a data plane that has the ranks of a meeting wait once more."""
        return ArrivalCount(self._word(_SECOND_ARRIVALS + number % 2), number, self._ranks)

    def post(self, number: int, data: bytes) -> None:
        """Leave this rank's part in a meeting. The others may read it once it has arrived."""
        self._write(number % 2, data)

    def posts(self, number: int) -> list[memoryview]:
        """Return every rank's part in a meeting that all have come to."""
        return [self._read(place, number % 2) for place in range(self._ranks)]

    def wake_others(self) -> None:
        """Wake the other ranks, but for those that have yet to map the memory or have ended."""
        for place in range(self._ranks):
            if place != self._place and place not in self._futexes:
                with contextlib.suppress(Failure, msgspec.DecodeError):
                    file = msgspec.msgpack.decode(
                        self._read(place, _FUTEX_SLOT), type=wire.OpenFile
                    )
                    self._futexes[place] = Futex(file)
        for futex in self._futexes.values():
            futex.wake()

    def _word(self, index: int) -> int:
        return self._mapping.address + index * _WORD_BYTES

    def _write(self, slot: int, data: bytes) -> None:
        memory, start = self._mapping.bytes, _slot_at(self._place, slot) + _LENGTH_BYTES
        memory[start : start + len(data)] = data
        memory[start - _LENGTH_BYTES : start] = len(data).to_bytes(_LENGTH_BYTES, "little")

    def _read(self, place: int, slot: int) -> memoryview:
        memory, start = self._mapping.bytes, _slot_at(place, slot) + _LENGTH_BYTES
        length = int.from_bytes(memory[start - _LENGTH_BYTES : start], "little")
        return memory[start : start + length]


def _slot_at(place: int, slot: int) -> int:
    return _HEADER_WORDS * _WORD_BYTES + (place * _SLOTS_A_RANK + slot) * _SLOT_BYTES
