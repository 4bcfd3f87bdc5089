"""The roles of a job's processes, and the worlds within which their ranks are numbered."""

import re
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from npu_async.events.base import Event
from npu_async.events.derived import FailedEarly
from npu_async.events.inputs import ProcessStart
from npu_async.events.ranks import ranks_named

_MAX_NAME_CHARS = 100
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")
# A role is a name, and from the second world of that name on also a number.
ROLE_PATTERN = re.compile(rf"[A-Za-z0-9_.-]{{1,{_MAX_NAME_CHARS}}}(?:#[0-9]{{1,9}})?")
Who = tuple[int, int | None, int | None]  # a process's world, rank and attempt


def as_role(name: str) -> str:
    """Return a name in the characters that a fault's spec can hold."""
    return _NOT_IN_A_NAME.sub("_", name).strip("_")[:_MAX_NAME_CHARS] or "python"


def who_logged(event: Event) -> Who:
    return event.world, event.rank, event.attempt


def who_it_was(start: ProcessStart) -> Who | None:
    """Return what a process went by until this start, or None if it is a new one."""
    return None if start.was is None else (start.was_in_world, *start.was)


def ranks_of_role(ranks: Iterable[int], role: str | None) -> str:
    """Write ranks with their role if there is one, such as "ranks 0-1 of Trainer"."""
    return ranks_named(ranks) + (f" of {role}" if role else "")


class Roles:
    """Follows a log, and knows each process's role. A job with only one shows it nowhere."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._starts: dict[Who, ProcessStart | FailedEarly] = {}  # in the order of the log
        for event in events:
            self.feed(event)

    def feed(self, event: Event) -> None:
        if type(event) is ProcessStart:
            if (former := who_it_was(event)) is not None:
                self._starts.pop(former, None)
            self._starts[who_logged(event)] = event
        elif type(event) is FailedEarly and event.role:
            self._starts[who_logged(event)] = event

    @property
    def worlds(self) -> list[int]:
        """The worlds that have had a process, and not only until it knew its true one."""
        return sorted({world for world, _, _ in self._starts})

    @property
    def are_several(self) -> bool:
        return len({(start.world, start.role) for start in self._starts.values()}) > 1

    @property
    def rank_count(self) -> int:
        """How many ranks have used a device. One that a process had only by mistake is none."""
        used = (start for start in self._starts.values() if type(start) is ProcessStart)
        return len({(start.world, start.rank) for start in used})

    def ranks_by_role(self) -> dict[str, list[int]]:
        """Return every role with its ranks, even if there is only one."""
        ranks: defaultdict[str, set[int]] = defaultdict(set)
        for start in self._starts.values():
            if start.role:
                ranks[start.role].add(start.rank or 0)
        return {role: sorted(ranks[role]) for role in sorted(ranks)}

    def in_words(self) -> str:
        """List every role with its ranks."""
        roles = self.ranks_by_role().items()
        return ", ".join(f"{role} ({ranks_named(ranks)})" for role, ranks in roles)

    def of(
        self, world: int, ranks: Iterable[int | None] = (), at_ns: float | None = None
    ) -> str | None:
        """Return the role to show for these ranks at that time, or with none for the whole world.

        Ranks that differ in their roles get all of them, joined by a plus.
        """
        if not self.are_several:
            return None
        starts = [start for start in self._starts.values() if start.world == world]
        wanted = set(ranks)
        own = [start for start in starts if start.rank in wanted]
        if at_ns is not None:
            own = list({start.rank: start for start in own if start.t_ns <= at_ns}.values()) or own
        return "+".join(sorted({start.role for start in own or starts if start.role})) or None


class AsOneWorld:
    """Shows a log to a reader that knows of one world only.

    The processes that have the same rank in several worlds become attempts of that rank.
    """

    def __init__(self) -> None:
        self._attempts: dict[Who, int] = {}
        self._counts: defaultdict[int | None, int] = defaultdict(int)  # by rank
        self._has_other_worlds = False

    def view(self, event: Event) -> Event:
        """Take the log's next event, and return it as such a reader is to see it."""
        was = None
        if type(event) is ProcessStart:
            self._has_other_worlds |= event.world != 0
            if (former := who_it_was(event)) is not None:
                was = former[1] or 0, self._attempts.get(former, 0)
            self._attempts[who_logged(event)] = self._counts[event.rank]
            self._counts[event.rank] += 1
        if not self._has_other_worlds or event.attempt is None:
            return event
        event = replace(event, world=0, attempt=self._attempts.get(who_logged(event), 0))
        if type(event) is ProcessStart:
            event.was, event.was_in_world = was, 0
        return event
