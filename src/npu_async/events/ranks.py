"""Sets of ranks, in words."""

import re
from collections.abc import Iterable

from npu_async.errors import InputError

_SPAN = re.compile(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*")


def rank_spans(ranks: Iterable[int]) -> str:
    """Write ranks as spans, such as "0-2,4-7"."""
    spans: list[range] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1].stop == rank:
            spans[-1] = range(spans[-1].start, rank + 1)
        else:
            spans.append(range(rank, rank + 1))
    return ",".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in spans)


def ranks_named(ranks: Iterable[int]) -> str:
    """Write ranks with their noun, such as "rank 3" or "ranks 0-2"."""
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) > 1 else ''} {rank_spans(distinct)}"


def ranks_in(text: str, world_size: int) -> tuple[int, ...]:
    """Read spans as `rank_spans` writes them, or "all"."""
    if text.strip() == "all":
        return tuple(range(world_size))
    ranks: set[int] = set()
    for item in text.split(","):
        span = _SPAN.fullmatch(item)
        if span is None or int(span[2] or span[1]) < int(span[1]):
            raise InputError(f"ranks are written as in 3,8-11, or as all, not {text!r}")
        first, last = int(span[1]), int(span[2] or span[1])
        if last >= world_size:
            raise InputError(f"no rank {last} among ranks 0 to {world_size - 1}")
        ranks.update(range(first, last + 1))
    return tuple(sorted(ranks))
