"""Answers for the keys that played ranks would have set, from those of the real ranks.

A number in a key may be a rank, but also a step or a round. It counts as a rank only once real
ranks have shown that they write their own numbers there. They note that in the store itself.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from npu_async.settings.fold import Fold

_NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?![0-9])")
_REMEMBERED_PATTERNS = 64


class _Pattern(NamedTuple):
    """Describes the keys that differ only in one number."""

    before: str
    after: str

    @property
    def writers(self) -> str:
        """The key that lists who wrote its own number. It begins alike, for a prefix's sake."""
        return f"{self.before}<rank>{self.after} npu_async writers"


class Source(NamedTuple):
    """Says which key holds the value of the one that was asked for."""

    key: str
    rank: int  # the played one
    speaker: int  # the real one that has written `key`
    witness: tuple[int, str]  # the highest rank that has written such a key, and its key


class PlayedKeys:
    """Follows one process's writes, and finds where to read. `plain` has torch's own methods."""

    def __init__(self, fold: Fold, plain: Any) -> None:
        self._fold, self._plain = fold, plain
        self._models = fold.models_in(range(fold.world_size))
        self._of_other_numbers: set[_Pattern] = set()  # This process has written those there.
        self._proven = weakref.WeakKeyDictionary[object, dict[_Pattern, dict[int, str]]]()

    def note_write(self, store: object, key: str, rank: int) -> None:
        """Note, after a write, each place at which the key has the writer's own number."""
        for pattern, digits in _numbers_in(key):
            if int(digits) != rank:
                self._of_other_numbers.add(pattern)
            elif pattern not in self._of_other_numbers:
                is_first = self._plain.add(store, f"{pattern.writers} {rank}", 1) == 1
                if is_first:
                    self._plain.append(store, pattern.writers, f"{digits} ")

    def may_be_played(self, key: str) -> bool:
        return any(self._is_played(int(digits)) for _, digits in _numbers_in(key))

    def source_of(self, store: object, key: str, reader: int) -> Source | None:
        """Return the real rank's key that stands for this one, or None if there is none yet."""
        proven = self._proven.setdefault(store, {})
        numbers = [pair for pair in _numbers_in(key) if self._is_played(int(pair[1]))]
        for pattern, digits in sorted(numbers, key=lambda pair: pair[0] not in proven):
            model = self._models[int(digits)]
            writers = proven.get(pattern, {})
            if model not in writers:
                writers = self._writers_of(store, pattern)
            speaker = self._speaker(model, writers, reader)
            if speaker is not None:
                if len(proven) > _REMEMBERED_PATTERNS:
                    proven.clear()
                proven[pattern] = writers
                witness = max(writers), writers[max(writers)].join(pattern)
                return Source(writers[speaker].join(pattern), int(digits), speaker, witness)
        return None

    def value_at(self, store: object, source: Source) -> bytes:
        """Return a played rank's value. Where real ranks give their own numbers, so does it."""
        value: bytes = self._plain.get(store, source.key)
        witness, key = source.witness
        if value != b"%d" % source.speaker or not self._plain.check(store, [key]):
            return value
        return b"%d" % source.rank if self._plain.get(store, key) == b"%d" % witness else value

    def _is_played(self, number: int) -> bool:
        return number < self._fold.world_size and not self._fold.is_real(number)

    def _writers_of(self, store: object, pattern: _Pattern) -> dict[int, str]:
        """Return how each rank wrote its own number there, or nothing if that may be chance."""
        if not self._plain.check(store, [pattern.writers]):
            return {}
        writers = {
            int(text): text for text in self._plain.get(store, pattern.writers).decode().split()
        }
        return writers if len(writers) > 1 or self._fold.world_size - 1 in writers else {}

    def _speaker(self, model: int, writers: dict[int, str], reader: int) -> int | None:
        """Return whose key stands for that of a rank with this model, if it has been written.

        Another healthy rank takes the place of a faulty model, and of one that only collects.
        """
        faulty = self._fold.faulty
        is_fit = model not in faulty or set(self._fold.real) <= set(faulty)
        if is_fit and (model in writers or model != reader):
            return model if model in writers else None
        return min((rank for rank in writers if rank not in faulty), default=None)


def _numbers_in(key: str) -> Iterator[tuple[_Pattern, str]]:
    for number in _NUMBER.finditer(key):
        yield _Pattern(key[: number.start()], key[number.end() :]), number[0]
