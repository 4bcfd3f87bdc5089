"""Queues that take no memory until their first item.

A deque takes 760 bytes even when empty, which adds up over thousands of ranks.
"""

from collections import deque
from typing import Any, TypeVar

T = TypeVar("T")
EMPTY: deque[Any] = deque(maxlen=0)


def appended(queue: deque[T], item: T) -> deque[T]:
    """Append to a queue that began as `EMPTY`, and return the queue to keep from now on."""
    if queue is EMPTY:
        queue = deque()
    queue.append(item)
    return queue
