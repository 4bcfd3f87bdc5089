"""Says which hash seed each rank of `--nproc` gets.

On a cluster every Python draws its own, so a set of strings has another order on each rank. A fork
keeps its parent's seed, and would hide a program's reliance on that order.
"""

import os
import random

from npu_async.settings.limits import MAX_RANKS

VARIABLE = "PYTHONHASHSEED"
_RANDOM = "random"
_LARGEST = 2**32 - 1
# A new Python costs seconds and hundreds of MiB. Nine seeds agree on the order of even two strings
# only once in 256 runs, so more would show little more.
_MOST_WITH_OWN = 8


def is_left_to_us() -> bool:
    """Return whether the user has said nothing about hash seeds."""
    return not os.environ.get(VARIABLE)


def count_with_own(ranks: int, may_share: bool) -> int:
    """Return how many of the ranks, from the first on, get a seed of their own.

    The others are forks. If the user has set a number, all ranks share it, as on a cluster.
    """
    if is_left_to_us():
        return 0 if may_share else min(ranks, _MOST_WITH_OWN)
    return ranks if os.environ[VARIABLE] == _RANDOM else 0


def of_rank(seed: int, rank: int, attempt: int) -> int | None:
    """Return a seed that no other rank or attempt of the run has, or None if Python is to draw."""
    if not is_left_to_us():
        return None
    first = random.Random(str(seed)).randrange(_LARGEST)
    return 1 + (first + attempt * MAX_RANKS + rank) % _LARGEST
