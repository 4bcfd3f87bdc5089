"""The allocator's rule for the size of a block, and so for which block is reused after a free.

The checks for races need the rule too. It has a module of its own since they also run on logs,
where torch is not imported.
"""

from typing import NamedTuple


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class BlockRounding(NamedTuple):
    """How the allocator turns a request into the size of a block.

    Two requests on one stream that round to the same size fit the same cached block, under any
    configuration. So the checks for races take a freed block to go to the next such request.
    """

    padding: int  # the bytes that are added to each request
    step: int

    def size_of(self, nbytes: int) -> int:
        """Return the size of the smallest block that can hold a request."""
        return round_up(nbytes + self.padding, self.step)


ROUNDING = BlockRounding(padding=32, step=512)
