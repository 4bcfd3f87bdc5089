"""The allocator's segments, in the form that torch's memory viewer reads."""

from typing import Any

from npu_async.device.allocator import Allocator, Block


def segments(allocator: Allocator) -> list[dict[str, Any]]:
    firsts = (block for block in allocator.blocks() if block.previous is None)
    return [_segment(allocator, first) for first in sorted(firsts, key=lambda each: each.address)]


def _segment(allocator: Allocator, first: Block) -> dict[str, Any]:
    chain = [first]
    while chain[-1].next is not None:
        chain.append(chain[-1].next)
    blocks = [_block(allocator, block) for block in chain]
    return {
        "device": allocator.device_index,
        "address": first.address,
        "stream": first.stream,
        "segment_type": "small" if first.small else "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "total_size": sum(block.size for block in chain),
        "allocated_size": sum(b["size"] for b in blocks if b["state"] == "active_allocated"),
        "active_size": sum(b["size"] for b in blocks if b["state"] != "inactive"),
        "requested_size": sum(b["requested_size"] for b in blocks),
        "frames": [],
        "blocks": blocks,
    }


def _block(allocator: Allocator, block: Block) -> dict[str, Any]:
    allocation, state = block.allocation, "inactive"
    if allocation is not None:
        state = "active_allocated" if allocation.id in allocator.live else "active_pending_free"
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": allocation.nbytes if allocation else 0,
        "state": state,
        "frames": [],
    }
