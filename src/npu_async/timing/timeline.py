"""What a rank's host, streams and links were doing in a play, and when."""

import bisect
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

# "waiting" is a work that its stream has reached, and whose peers have yet to come.
Activity = Literal["issuing", "blocked", "compute", "transfer", "waiting"]
Interval = tuple[int, int]


class Lane(NamedTuple):
    """A rank's host, or the kernels or the works of one of its streams."""

    kind: Literal["host", "compute", "communication"]
    device: int = 0
    stream: int = 0


HOST = Lane("host")


class Label(NamedTuple):
    """Says what a span of time was spent on."""

    activity: Activity
    name: str
    group: str | None = None
    source: str | None = None
    crosses_servers: bool = False
    is_all_to_all: bool = False

    @property
    def title(self) -> str:
        return f"{self.name}, waiting for peers" if self.activity == "waiting" else self.name


class Span(NamedTuple):
    start: int
    end: int
    label: Label


class Spans:
    """Holds one lane's spans, in the order of time. There may be millions."""

    def __init__(self) -> None:
        self._starts, self._ends = array("q"), array("q")
        self._labels: list[Label] = []

    def add(self, start: int, end: int, label: Label) -> None:
        if end > start:
            self._starts.append(start)
            self._ends.append(end)
            self._labels.append(label)

    def within(self, start: int, end: int) -> Iterator[Span]:
        """Yield the parts of the spans that lie between two times."""
        for index in range(bisect.bisect_right(self._ends, start), len(self._ends)):
            if self._starts[index] >= end:
                return
            yield Span(
                max(start, self._starts[index]), min(end, self._ends[index]), self._labels[index]
            )


class Timeline(defaultdict[Lane, Spans]):
    """Holds the spans of one process, by lane."""

    def __init__(self) -> None:
        super().__init__(Spans)

    def within(self, start: int, end: int) -> Iterator[Span]:
        """Yield the parts of all lanes' spans that lie between two times."""
        for spans in self.values():
            yield from spans.within(start, end)


def union(intervals: Iterable[Interval]) -> list[Interval]:
    """Return the times that any of the intervals covers, as intervals that do not touch."""
    joined: list[Interval] = []
    for start, end in sorted(intervals):
        if not joined or start > joined[-1][1]:
            joined.append((start, end))
        elif end > joined[-1][1]:
            joined[-1] = joined[-1][0], end
    return joined
