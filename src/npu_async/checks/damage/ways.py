"""Keeps the record of the way that damage took short enough to read."""

from collections.abc import Iterable

from msgspec.structs import replace

from npu_async.events.checks import Hop, Way

_MAX_HOPS = 10


def shortest(ways: Iterable[Way]) -> Way:
    return min(ways, key=len, default=())


def continued(way: Way, hop: Hop) -> Way:
    """Return the way with one more hop. Of a run of ops on nameless tensors, the last is kept."""
    if len(way) > 1 and not (way[-1].is_a_move or way[-1].tensor):
        way = way[:-1]
    if len(way) >= _MAX_HOPS:
        way = (*way[: _MAX_HOPS // 2], *way[_MAX_HOPS // 2 + 1 :])
    return (*way, hop)


def ending_in(way: Way, tensor: str) -> Way:
    """Return the way with a name for the tensor that its last op wrote."""
    return (*way[:-1], replace(way[-1], tensor=tensor))
