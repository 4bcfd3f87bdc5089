"""Finds out whether two views of a block have a byte in common."""

from npu_async.events.base import Span

_MAX_WORK = 100_000


def overlap(first: Span, second: Span) -> bool:
    """Return whether two spans of one block share a byte. If that is too hard to tell, say no."""
    if first.start >= second.end or second.start >= first.end:
        return False
    if not (first.steps or second.steps):
        return True
    import numpy  # here, so that the log commands start without it
    from numpy.lib.stride_tricks import as_strided

    # Only the addresses of these arrays are used, so they need no memory.
    block = as_strided(numpy.zeros(1, numpy.uint8), (max(first.end, second.end),), (1,))
    try:
        one, other = (
            as_strided(block[span.start :], span.steps[::2], span.steps[1::2])
            if span.steps
            else block[span.start : span.end]
            for span in (first, second)
        )
        return bool(numpy.shares_memory(one, other, max_work=_MAX_WORK))  # type: ignore[arg-type]
    except (numpy.exceptions.TooHardError, ValueError):
        return False
