"""The pools that graphs and `MemPool`s keep apart, and which requests go to them."""

from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from npu_async.device.blocks import Pool
from npu_async.events.graphs import PoolId

# It is given a request's stream and thread.
Takes = Callable[[int, int | None], bool]


@dataclass(eq=False)
class _PrivatePool:
    users: int = 0
    pools: dict[tuple[int, bool], Pool] = field(default_factory=dict)  # as the allocator's own


class _Scope(NamedTuple):
    pool: PoolId
    takes: Takes


class PrivatePools:
    """Keeps one allocator's private pools. No segment of one is given back while it has a user."""

    def __init__(self) -> None:
        self._by_id: dict[PoolId, _PrivatePool] = {}
        self._scopes: dict[Hashable, _Scope] = {}  # the innermost last

    @property
    def takes_requests(self) -> bool:
        """Whether any request might now go to a private pool."""
        return bool(self._scopes)

    def acquire(self, pool: PoolId) -> None:
        self._by_id.setdefault(pool, _PrivatePool()).users += 1

    def release(self, pool: PoolId) -> None:
        self._by_id[pool].users -= 1

    def forget_unused(self, but: Container[PoolId | None]) -> None:
        pools = self._by_id.items()
        self._by_id = {id_: pool for id_, pool in pools if pool.users or id_ in but}

    def users_of(self, pool: PoolId) -> int:
        return self._by_id[pool].users if pool in self._by_id else 0

    def begin_scope(self, key: Hashable, pool: PoolId, takes: Takes) -> None:
        """Send the requests that `takes` chooses to a pool, until the scope with this key ends."""
        self._scopes[key] = _Scope(pool, takes)

    def end_scope(self, key: Hashable) -> None:
        del self._scopes[key]

    def has_scope(self, key: Hashable) -> bool:
        return key in self._scopes

    def pool_for(self, stream: int, small: bool, thread: int | None) -> Pool | None:
        """Return the pool that serves a request, unless the allocator's own do."""
        for scope in reversed(self._scopes.values()):
            if scope.takes(stream, thread):
                pools = self._by_id[scope.pool].pools
                return pools.setdefault((stream, small), Pool(stream, small, scope.pool))
        return None

    def all(self) -> Iterator[Pool]:
        for private in self._by_id.values():
            yield from private.pools.values()

    def unused(self) -> Iterator[Pool]:
        """Yield the pools whose free segments may be given back."""
        return (pool for pool in self.all() if pool.owner and not self.users_of(pool.owner))
