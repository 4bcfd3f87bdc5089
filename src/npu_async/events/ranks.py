"""Sets of ranks, in words."""

from collections.abc import Iterable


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
