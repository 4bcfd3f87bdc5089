"""Gives each rank of each world a number of its own, by which it gets its lanes."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from npu_async.events.base import Event
from npu_async.events.inputs import ProcessStart
from npu_async.events.ranks import ranks_named
from npu_async.events.reader import LogReader
from npu_async.events.roles import AsOneWorld, Roles, Who, ranks_of_role, who_it_was, who_logged


class Seats:
    """Knows a log's roles from the start. In a job of one world, a seat is just the rank."""

    def __init__(self, path: Path) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The pass over all events gives them.
            starts = list(LogReader(path).only("process.start", "rank.failed_early"))
        self._roles = Roles(starts)
        self.have_roles = self._roles.are_several
        self._has_one_world = len(self._roles.worlds) <= 1
        self._final: dict[Who, Who] = {}  # what a process turned out to be
        for start in reversed(starts):
            if isinstance(start, ProcessStart) and (former := who_it_was(start)) is not None:
                self._final[former] = self._final.get(who_logged(start), who_logged(start))
        self._places: list[tuple[int, int]] = []  # the world and the rank of each seat
        self._seats: dict[tuple[int, int], int] = {}
        finals = (self._final.get(who_logged(start), who_logged(start)) for start in starts)
        for world, rank in sorted({(world, rank or 0) for world, rank, _ in finals}):
            self.seat_of(world, rank)

    def settled(self, events: Iterable[Event]) -> Iterable[Event]:
        """Yield the events as if each process had known its world from its start."""
        if self._has_one_world:
            return map(AsOneWorld().view, events)
        return map(self._as_it_turned_out, events)

    def seated(self, event: Event) -> Event:
        """Return a settled event with its seat in place of its rank."""
        if self._has_one_world or event.rank is None:
            return event
        return replace(event, rank=self.seat_of(event.world, event.rank))

    def seat_of(self, world: int, rank: int) -> int:
        if self._has_one_world:
            return rank
        if (world, rank) not in self._seats:
            self._seats[world, rank] = len(self._places)
            self._places.append((world, rank))
        return self._seats[world, rank]

    def name(self, seats: Iterable[int]) -> str:
        """Write seats as ranks, with their roles if the job has several."""
        if not self.have_roles:
            return ranks_named(seats)
        ranks: defaultdict[str | None, list[int]] = defaultdict(list)
        for seat in seats:
            world, rank = (
                (self._roles.worlds[0], seat) if self._has_one_world else self._places[seat]
            )
            ranks[self._roles.of(world, [rank])].append(rank)
        return " and ".join(ranks_of_role(own, role) for role, own in ranks.items())

    def _as_it_turned_out(self, event: Event) -> Event:
        if (final := self._final.get(who_logged(event))) is not None:
            world, rank, attempt = final
            event = replace(event, world=world, rank=rank, attempt=attempt)
        return replace(event, was=None) if isinstance(event, ProcessStart) else event
