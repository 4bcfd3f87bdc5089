"""Puts into words who held a device's memory, and explains each out-of-memory error with that."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from npu_async.events.base import MemoryHolders
from npu_async.events.memory import DeviceMemory, Holding, MemoryRanOut, Role
from npu_async.events.ranks import ranks_named
from npu_async.events.sizes import size_in_words

ROLE_WORDS: dict[Role, str] = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "temporaries": "temporaries",
    "communication": "gather and scatter buffers",
    "workspaces": "workspaces",
    "other": "other tensors",
}
_MAX_KEPT, _MAX_SHOWN = 100, 16  # source lines
_LARGEST_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Shortage:
    """The out-of-memory errors of one source line. The figures are the last one's, in bytes."""

    ranks: tuple[int, ...]
    count: int
    source: str | None
    requested: int
    limit: int
    summary: str
    details: tuple[str, ...]


class Shortages:
    """Is fed a log's `memory.ran_out` events, and keeps the last of each source line."""

    def __init__(self) -> None:
        self._by_line: dict[object, tuple[MemoryRanOut, Counter[int]]] = {}

    def feed(self, event: MemoryRanOut) -> None:
        line = event.source, event.inner_source
        _, ranks = self._by_line.pop(line, (event, Counter()))
        ranks[event.rank or 0] += 1
        self._by_line[line] = event, ranks
        if len(self._by_line) > _MAX_KEPT:
            del self._by_line[next(iter(self._by_line))]

    def found(self) -> tuple[Shortage, ...]:
        """Return the shortages, the latest first, since that one may have been fatal."""
        return tuple(_shortage(*kept) for kept in reversed(self._by_line.values()))


def shortage_lines(shortages: Sequence[Shortage], short: bool) -> list[str]:
    """Return the lines on out-of-memory errors. `short` gives details for only the latest two."""
    lines = []
    for position, shortage in enumerate(shortages[:_MAX_SHOWN]):
        lines.append(f"out of memory: {shortage.summary}")
        if not short or position < 2:
            lines += [f"  {line}" for line in shortage.details]
    if len(shortages) > _MAX_SHOWN:
        lines.append(f"out of memory: at more lines still, {len(shortages)} in all")
    return lines


def _shortage(event: MemoryRanOut, ranks: Counter[int]) -> Shortage:
    count = sum(ranks.values())
    summary = f"rank {event.rank} {request_words(event)}"
    if count > 1:
        summary += f"; the last of {count:,} errors there, on {ranks_named(ranks)}"
    return Shortage(
        ranks=tuple(sorted(ranks)),
        count=count,
        source=event.source,
        requested=event.requested,
        limit=event.memory.limit,
        summary=summary,
        details=tuple(shortage_details(event)),
    )


def request_words(event: MemoryRanOut) -> str:
    """Say what was asked for and where, as the rest of a sentence that begins with the rank."""
    text = f"asked npu:{event.memory.device} for {size_in_words(event.requested)}"
    if event.source:
        text += f" at {event.source}"
    if event.name:
        text += f", in {event.name}"
    if event.inner_source and event.inner_source != event.source:
        text += f" ({event.inner_source})"
    return text


def shortage_details(event: MemoryRanOut) -> Iterator[str]:
    """Yield the lines on the limit, and on what held the memory under it."""
    memory = event.memory
    yield limit_words(memory.capacity, memory.limit, memory.outside)
    unused = memory.reserved - memory.allocated
    yield (
        f"tensors held {size_in_words(memory.allocated)}, and {size_in_words(unused)} more was "
        "reserved in pieces"
    )
    if roles := bytes_by_role(memory.holdings):
        yield ", ".join(f"{ROLE_WORDS[role]} {size_in_words(size)}" for role, size in roles.items())
    yield from map(_largest_words, _largest(memory))
    if memory.reserved + event.requested <= memory.limit // 2:
        yield "there was room for it, as there is when a fault refuses a request"
    elif memory.allocated + event.requested <= memory.limit and unused >= event.requested:
        yield "the pieces add up to enough: try PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"


def limit_words(capacity: int, limit: int, outside: MemoryHolders) -> str:
    """Say how much the allocator can reserve, and why that is less than the device has."""
    start = f"the limit is {size_in_words(limit)} of the device's {size_in_words(capacity)}"
    parts = outside_parts(outside)
    if limit < capacity - sum(parts.values()):
        return f"{start}, by the process's memory fraction"
    return f"{start}, after " + ", ".join(
        f"{size_in_words(n)} for {who}" for who, n in parts.items()
    )


def outside_parts(outside: MemoryHolders) -> dict[str, int]:
    """Return the bytes that are outside the allocator, by the words for who holds them."""
    parts = {
        "HCCL's buffers": outside.buffers,
        "the streams' workspaces": outside.workspaces,
        "the runtime": outside.context,
        "other processes": sum(nbytes for _, nbytes in outside.others),
    }
    return {who: nbytes for who, nbytes in parts.items() if nbytes}


def bytes_by_role(holdings: Iterable[Holding]) -> dict[Role, int]:
    """Add up the holdings of each role that has any, in the usual order of roles."""
    sums: Counter[Role] = Counter()
    for holding in holdings:
        sums[holding.role] += holding.nbytes
    return {role: sums[role] for role in ROLE_WORDS if sums[role]}


def place_words(holding: Holding) -> str:
    """Name a holding's module or parameter, and the line that made it."""
    return " at ".join(filter(None, (holding.name, holding.source)))


def _largest(memory: DeviceMemory) -> list[Holding]:
    """Return the largest holdings of which anything is known, and that of the largest tensors."""
    known = [holding for holding in memory.holdings if place_words(holding)]
    shown = known[:_LARGEST_SHOWN]
    by_tensor = max(
        known, key=lambda holding: holding.nbytes // max(holding.blocks, 1), default=None
    )
    return shown if by_tensor is None or by_tensor in shown else [*shown, by_tensor]


def _largest_words(holding: Holding) -> str:
    tensors = "1 tensor" if holding.blocks == 1 else f"{holding.blocks:,} tensors"
    what = "" if holding.role == "other" else f" of {ROLE_WORDS[holding.role]}"
    return f"{size_in_words(holding.nbytes):>12} in {tensors}{what}: {place_words(holding)}"
