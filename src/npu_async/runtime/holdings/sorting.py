"""Sorts live blocks by who holds them, for the log."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from torch.nn import Module

from npu_async.checks.state.names import modules_in, roots_of
from npu_async.device.allocator import Allocation, Allocator
from npu_async.events.memory import DeviceMemory, Holding, MemoryRanOut, Role
from npu_async.runtime.holdings.origins import Origin, Origins
from npu_async.runtime.holdings.roles import ROLES_BY_LABEL

_MAX_OF_A_ROLE = 24
_POSITION = re.compile(r"(?<![^.\[ ])\d+(?![^.\] ])")  # of a layer in a list

Sized = tuple[int, Origin]  # a block's bytes, and what is known of it


class ModuleNames:
    """Names modules by their paths in the program's models."""

    def __init__(self, modules: Sequence[Module]) -> None:
        self._paths: dict[int, str] = {}
        for root in roots_of(modules):
            for prefix, module in modules_in(root):
                self._paths.setdefault(id(module), prefix.removesuffix("."))

    def knows(self, module: Module) -> bool:
        return id(module) in self._paths

    def path_of(self, module: Module) -> str:
        """Return a module's path, which is empty for a whole model and for a stray module."""
        return self._paths.get(id(module), "")

    def name_of(self, origin: Origin) -> str | None:
        """Return the name of a block's parameter or op, or else that of its module."""
        module = origin.module() if origin.module else None
        if origin.name is not None or module is None:
            return origin.name
        path, kind = self.path_of(module), type(module).__name__
        return f"{path} ({kind})" if path[-1:].isdigit() else path or kind


def holdings_of(
    blocks: Iterable[Sized], origins: Origins, names: ModuleNames
) -> tuple[Holding, ...]:
    """Add up the blocks that are alike. The smallest sums of each role share one nameless entry."""
    nbytes: Counter[tuple[Role, str | None, str | None]] = Counter()
    counts = nbytes.copy()
    for size, origin in blocks:
        name = names.name_of(origin)
        key = origins.role_of(origin), name and _POSITION.sub("*", name), origin.source
        nbytes[key] += size
        counts[key] += 1
    listed: Counter[Role] = Counter()
    for key, _ in nbytes.most_common():
        role = key[0]
        listed[role] += 1
        if listed[role] > _MAX_OF_A_ROLE and key != (rest := (role, None, None)):
            nbytes[rest] += nbytes.pop(key)
            counts[rest] += counts.pop(key)
    return tuple(
        Holding(role, size, counts[role, name, source], name, source)
        for (role, name, source), size in nbytes.most_common()
    )


def memory_now(allocator: Allocator, holdings: tuple[Holding, ...] = ()) -> DeviceMemory:
    """Return a device's figures. Only the core's thread may call it."""
    return DeviceMemory(
        device=allocator.device_index,
        capacity=allocator.capacity,
        limit=allocator.limit,
        allocated=allocator.allocated,
        reserved=allocator.reserved,
        outside=allocator.outside.holders(),
        holdings=holdings,
    )


def explain_refusals(
    allocators: Iterable[Allocator], origins: Origins, request: Origin, names: ModuleNames
) -> list[MemoryRanOut]:
    """Return an event for each allocator that has refused a request since the last call."""
    events = []
    for allocator in allocators:
        if (requested := allocator.refused_bytes) is not None:
            allocator.refused_bytes = None
            holdings = holdings_of(_live_blocks(allocator, origins), origins, names)
            memory, name = memory_now(allocator, holdings), names.name_of(request)
            events.append(
                MemoryRanOut(requested, memory, name, request.source, device=memory.device)
            )
    return events


def origin_of(allocation: Allocation, known: Origin | None) -> Origin:
    """Return what is known of a block. The async API's labels say what some of them are."""
    origin = known or Origin()
    if allocation.label in ROLES_BY_LABEL:
        origin.role = ROLES_BY_LABEL[allocation.label]
    return origin


def _live_blocks(allocator: Allocator, origins: Origins) -> Iterator[Sized]:
    for block_id, block in allocator.live.items():
        assert block.allocation is not None
        yield block.size, origin_of(block.allocation, origins.by_block.get(block_id))
