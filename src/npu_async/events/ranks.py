"""Sets of ranks, in words."""

from collections.abc import Iterable


def rank_spans(ranks: Iterable[int]) -> str:
    """Such as "0-2,4-7"."""
    spans: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if spans and spans[-1][-1] == rank - 1:
            spans[-1][1:] = [rank]
        else:
            spans.append([rank])
    return ",".join("-".join(map(str, span)) for span in spans)


def ranks_named(ranks: Iterable[int]) -> str:
    distinct = set(ranks)
    return f"rank{'s' if len(distinct) > 1 else ''} {rank_spans(distinct)}"
