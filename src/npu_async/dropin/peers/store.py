"""Makes torch's stores behave in a folded job as if the played ranks used them too.

Only calls from Python are changed. Native code, such as gloo's, knows of real ranks alone.
"""

import contextlib
import fcntl
import functools
import os
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from npu_async import patches
from npu_async.dropin import environment
from npu_async.dropin.peers.store_keys import PlayedKeys, Source
from npu_async.settings.fold import Fold

_STORE = "torch.distributed:Store"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05  # seconds between two looks for a key
_AT_ONCE = timedelta(milliseconds=1)


class PlayedStore:
    """Holds the methods that replace those of `Store`, each of which takes the store first."""

    def __init__(self, fold: Fold, ranks_of: Callable[[dist.Store], Sequence[int]]) -> None:
        self._fold, self._ranks_of = fold, ranks_of
        self._plain = SimpleNamespace()
        self._keys = PlayedKeys(fold, self._plain)

    def install(self) -> None:
        writes = {
            name: functools.partial(self._write, name) for name in ("set", "append", "compare_set")
        }
        others = ("multi_set", "add", "get", "multi_get", "wait", "check", "barrier")
        for name, played in (writes | {name: getattr(self, name) for name in others}).items():
            patches.wrap(f"{_STORE}.{name}", functools.partial(self._replacing, name, played))

    def _replacing(
        self, name: str, played: Callable[..., Any], plain: Callable[..., Any]
    ) -> Callable[..., Any]:
        setattr(self._plain, name, plain)

        def method(store: dist.Store, *args: Any, **options: Any) -> Any:
            is_shared = isinstance(_innermost(store), dist.TCPStore | dist.FileStore)
            is_a_rank = self._fold.is_real(environment.rank_id())
            return (played if is_shared and is_a_rank else plain)(store, *args, **options)

        return method

    def _write(self, name: str, store: dist.Store, key: str | bytes, *values: Any) -> Any:
        result = getattr(self._plain, name)(store, key, *values)
        self._keys.note_write(store, os.fsdecode(key), environment.rank_id())
        return result

    def multi_set(self, store: dist.Store, keys: list[str], values: list[Any]) -> None:
        self._plain.multi_set(store, keys, values)
        for key in keys:
            self._keys.note_write(store, os.fsdecode(key), environment.rank_id())

    def get(self, store: Any, key: str) -> bytes:
        [source] = self._wait_for(store, [key], store.timeout)
        value: bytes = self._keys.value_at(store, source) if source else self._plain.get(store, key)
        return value

    def multi_get(self, store: dist.Store, keys: list[str]) -> list[bytes]:
        return [self.get(store, key) for key in keys]

    def wait(self, store: Any, keys: list[str], timeout: timedelta | None = None) -> None:
        timeout = store.timeout if timeout is None else timeout
        self._plain.wait(store, _keys_of(self._wait_for(store, keys, timeout), keys), timeout)

    def check(self, store: dist.Store, keys: list[str]) -> bool:
        sources = [self._source_of(store, key) for key in keys]
        return bool(self._plain.check(store, _keys_of(sources, keys)))

    def add(self, store: dist.Store, key: str, amount: int) -> int:
        """Add to a counter. The played ranks add theirs once every healthy real rank has added.

        So the first real rank draws the first ticket and the last one completes a barrier, while a
        counter that only some ranks use stays theirs. A faulty rank adds only for itself, so a
        count lacks just its part for as long as it is late or dead.
        """
        from npu_async.dropin import folding  # The job's modules may be half imported before now.

        add, rank, key = self._plain.add, environment.rank_id(), os.fsdecode(key)
        if not amount:
            source = self._source_of(store, key)
            return int(add(store, source.key if source else key, 0))
        ranks = self._ranks_of(store)
        folding.need_two_healthy_in(ranks)
        speakers = self._fold.healthy_in(ranks) or self._fold.real_in(ranks)
        with _turn_at(key):
            if rank in speakers:
                adds = add(store, f"{key} npu_async adds {rank}", 1)
                this_round = f"{key} npu_async round {adds}"
                played = self._speakers_of_played(ranks, speakers).count(rank)
                owed = add(store, f"{this_round} owed", amount * played)
                if add(store, this_round, 1) == len(speakers):
                    amount += owed
            total = int(add(store, key, amount))
        self._keys.note_write(store, key, rank)
        return total

    def barrier(
        self, store: dist.Store, key: str, world_size: int, *args: Any, **more: Any
    ) -> None:
        ranks = self._ranks_of(store)
        count = len(self._fold.real_in(ranks)) if world_size == len(ranks) else world_size
        self._plain.barrier(store, key, count, *args, **more)

    def _speakers_of_played(self, ranks: Sequence[int], speakers: Sequence[int]) -> list[int]:
        """Return who adds for each played rank: its model, or the first speaker if that is none."""
        pairs = zip(ranks, self._fold.models_in(ranks), strict=True)
        models = (model for rank, model in pairs if model != rank)
        return [model if model in speakers else speakers[0] for model in models]

    def _source_of(self, store: dist.Store, key: str) -> Source | None:
        return self._keys.source_of(store, os.fsdecode(key), environment.rank_id())

    def _wait_for(
        self, store: dist.Store, keys: list[str], timeout: timedelta
    ) -> list[Source | None]:
        """Wait for each key that may be a played rank's, and return its source if it has one.

        It polls, since either the key itself or a real rank's may be the one that comes.
        """
        began, pause = time.monotonic(), _FIRST_PAUSE
        sources = []
        for key in keys:
            while (source := self._source_of(store, key)) is None:
                if not self._keys.may_be_played(os.fsdecode(key)):
                    break
                if self._plain.check(store, [key]):
                    break
                if timeout and time.monotonic() - began > timeout.total_seconds():
                    self._plain.wait(store, [key], _AT_ONCE)  # It raises the store's own error.
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
            sources.append(source)
        return sources


def _keys_of(sources: Sequence[Source | None], keys: Sequence[str]) -> list[str]:
    """Return the distinct keys that hold the values of these."""
    pairs = zip(sources, keys, strict=True)
    return list(dict.fromkeys(source.key if source else key for source, key in pairs))


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


@contextlib.contextmanager
def _turn_at(key: str) -> Iterator[None]:
    """Keep the job's other processes from adding to this counter meanwhile."""
    place = zlib.crc32(
        os.fsencode(key.rpartition("/")[2])
    )  # Others may have a prefix for the rest.
    fcntl.lockf(_lock_file(), fcntl.LOCK_EX, 1, place)
    try:
        yield
    finally:
        fcntl.lockf(_lock_file(), fcntl.LOCK_UN, 1, place)


@functools.cache
def _lock_file() -> int:
    path = os.path.join(os.environ[environment.TEMPORARY], "counters.lock")
    return os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
