"""The allocator's segments, in the form that torch's memory viewer reads."""

from collections.abc import Callable
from typing import Any

from npu_async.device.allocator import Allocator
from npu_async.device.blocks import Block
from npu_async.device.memory_history import Frames

FramesOf = Callable[[int], Frames]  # by allocation id


def segments(allocator: Allocator, frames_of: FramesOf = lambda _: []) -> list[dict[str, Any]]:
    """Describe each of the allocator's segments, in order of address.

    Each stretch of mapped pages in an expandable segment counts as a segment.
    """
    blocks = allocator.blocks()
    firsts = (block for block in blocks if block.previous is None or not block.previous.mapped)
    in_order = sorted(firsts, key=lambda block: block.address)
    return [_describe_segment(allocator, first, frames_of) for first in in_order]


def _describe_segment(allocator: Allocator, first: Block, frames_of: FramesOf) -> dict[str, Any]:
    """Describe the segment that begins with this block."""
    chain = [first]
    while chain[-1].next is not None and chain[-1].next.mapped:
        chain.append(chain[-1].next)
    blocks = [_describe_block(allocator, block, frames_of) for block in chain]
    return {
        "device": allocator.device_index,
        "address": first.address,
        "stream": first.stream,
        "segment_type": "small" if first.small else "large",
        "segment_pool_id": first.pool.owner or (0, 0),
        "is_expandable": first.pages is not None,
        "total_size": sum(block.size for block in chain),
        "allocated_size": sum(
            entry["size"] for entry in blocks if entry["state"] == "active_allocated"
        ),
        "active_size": sum(entry["size"] for entry in blocks if entry["state"] != "inactive"),
        "requested_size": sum(entry["requested_size"] for entry in blocks),
        "frames": [],
        "blocks": blocks,
    }


def _describe_block(allocator: Allocator, block: Block, frames_of: FramesOf) -> dict[str, Any]:
    """Describe one block: its place, its size and whether a tensor holds it."""
    allocation, state = block.allocation, "inactive"
    if allocation is not None:
        state = "active_allocated" if allocation.id in allocator.live else "active_pending_free"
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": allocation.nbytes if allocation else 0,
        "state": state,
        "frames": list(frames_of(allocation.id)) if allocation else [],
    }
