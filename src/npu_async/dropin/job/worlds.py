"""Sorts a job's processes into worlds, each of which numbers its ranks from 0 by itself."""

import itertools
import time
from collections.abc import Iterable, Iterator

from npu_async.dropin.job import wire
from npu_async.dropin.job.members import Member, World, host_of

_Pid = tuple[str, int]  # with the `run` on whose machine it is


class Worlds:
    """Gives each process its world, on the coordinator's thread.

    Processes that share a rendezvous store are one world. Until a process has a store, it goes by
    its name: to the first world of that name in which its rank is free, or else to a new one.
    """

    def __init__(self, is_folded: bool) -> None:
        self.first = World(0)
        self._worlds = [self.first]
        self._numbers = itertools.count(1)
        self._is_folded = is_folded  # Its played ranks are those of a single world.
        self._by_store: dict[str, World] = {}
        self._by_pid: dict[_Pid, World] = {}
        self._by_ancestor: dict[_Pid, World] = {}

    def __iter__(self) -> Iterator[World]:
        return iter(tuple(self._worlds))

    def place(self, hello: wire.Hello, member: Member | None) -> World:
        """Return the world of a process that joins the job, or of a member that knows more now."""
        if self._is_folded:
            world = self.first
        elif hello.store in self._by_store:
            world = self._by_store[hello.store]
        elif member is not None and member.store is not None:
            world = member.world
        else:
            world = self._best_for(hello, member) or self._new_world()
        if member is not None and member.world is not world:
            self._move_out(member)
        self.enter(world, hello.origin)
        if hello.store is not None:
            if world not in self._by_store.values():
                self._renumber(world, hello)
            self._by_store[hello.store] = world
        return world

    def enter(self, world: World, origin: wire.Origin) -> str:
        """Note that a process belongs to a world, and return its role there."""
        own, *ancestors = _pids(origin)
        self._by_pid[own] = world
        self._by_ancestor.update(dict.fromkeys(ancestors, world))
        if origin.name not in world.roles:
            world.roles[origin.name] = self._free_role(origin.name, world)
        return world.roles[origin.name]

    def of_a_rank(self, origin: wire.Origin) -> World:
        """Return the world that a process has, or would have once it uses a device."""
        named = (world for world in self._worlds if origin.name in world.roles)
        if self._is_folded:
            return self.first
        return self._by_pid.get(_pids(origin)[0]) or next(named, None) or self._new_world()

    def of_a_helper(self, origin: wire.Origin) -> World:
        """Return the world of a process that may be no rank, by its ancestors or its name."""
        own = (self._by_pid[pid] for pid in _pids(origin) if pid in self._by_pid)
        named = (world for world in self._worlds if origin.name in world.roles)
        return next(itertools.chain(own, named), self.first)

    def of_a_child(self, origin: wire.Origin) -> World:
        """Return the world of a launcher's child, going by its descendants and its siblings."""
        pids = _pids(origin)
        related = (self._by_ancestor[pid] for pid in pids if pid in self._by_ancestor)
        return self._by_pid.get(pids[0]) or next(related, self.first)

    def _best_for(self, hello: wire.Hello, member: Member | None) -> World | None:
        """Return the known world that suits a process best, if any does."""
        suitable = [
            world
            for world in self._worlds
            if hello.origin.name in world.roles or _is_restarted_by(world, hello)
            if _has_room(world, hello, member)
        ]

        def preference(world: World) -> tuple[bool, ...]:
            others = world.live_beside(member)
            return (
                hello.origin.name not in world.roles,
                not any(hello.port and other.port == hello.port for other in others),
                any(_holds_the_rank(other, hello) for other in others),
                not world.outages,
            )

        return min(suitable, key=preference, default=None)

    def _new_world(self) -> World:
        if not self.first.roles and not self.first.attempts:
            return self.first
        self._worlds.append(World(next(self._numbers)))
        return self._worlds[-1]

    def _move_out(self, member: Member) -> None:
        """Take a member out of its world, and forget a world that has only been a guess."""
        world = member.world
        world.members.remove(member)
        if not world.members:
            world.roles.clear()
            world.outages.clear()

    def _free_role(self, name: str, world: World) -> str:
        """Return the first role of that name which no other world has.

        A world that has other names too need not yield to processes that may be about to join it.
        """
        return _first_free(name, self._by_store.values() if world.roles else self._worlds)

    def _renumber(self, world: World, hello: wire.Hello) -> None:
        """Give a world that has just met the first role which is free, or is only held by guesses.

        So its number does not depend on which of its processes had used a device first.
        """
        name, others = hello.origin.name, [other for other in self._worlds if other is not world]
        settled = [
            other
            for other in others
            if not all(_may_be_a_guess(member, hello) for member in other.members)
        ]
        role = _first_free(name, settled)
        for other in others:
            if other.roles.get(name) == role:
                other.roles[name] = world.roles[name]
        world.roles[name] = role


def _first_free(name: str, rivals: Iterable[World]) -> str:
    taken = {rival.roles.get(name) for rival in rivals}
    numbered = (f"{name}#{number}" for number in itertools.count(2))
    return next(role for role in itertools.chain([name], numbered) if role not in taken)


def _pids(origin: wire.Origin) -> list[_Pid]:
    return [(host_of(origin.node), pid) for pid in origin.pids]


def _are_strangers(other: Member, hello: wire.Hello) -> bool:
    """Return whether two processes are known to meet their peers at different places."""
    if other.store and hello.store:
        return other.store != hello.store
    return bool(other.port and hello.port and other.port != hello.port)


def _may_be_a_guess(other: Member, hello: wire.Hello) -> bool:
    """Return whether a member has yet to learn its rank, as its sibling just has from a store."""
    is_a_sibling = other.origin.pids[1:2] == hello.origin.pids[1:2] and other.left is None
    is_behind = hello.store is not None and other.store is None
    return is_a_sibling and is_behind and not _are_strangers(other, hello)


def _holds_the_rank(other: Member, hello: wire.Hello) -> bool:
    return other.log.rank == hello.rank and not _may_be_a_guess(other, hello)


def _has_room(world: World, hello: wire.Hello, member: Member | None) -> bool:
    """Return whether a process can take its rank in this world, be it in another's place."""
    others = world.live_beside(member)
    if holders := [other for other in others if _holds_the_rank(other, hello)]:
        # A launcher may replace a process before the job has heard of its end.
        is_silent = all(holder.is_remote and not holder.is_fresh for holder in holders)
        has_met_trouble = all(holder.started < world.latest_outage for holder in holders)
        return is_silent or (has_met_trouble and bool(world.outages))
    # A replacement may meet the survivors at a new place.
    return world.vacated_at(hello.rank) is not None or not any(
        _are_strangers(other, hello) for other in others
    )


def _is_restarted_by(world: World, hello: wire.Hello) -> bool:
    """Return whether a process was started in the place of a failed one, under another name.

    A name that the program has chosen stands for a role, but a script that resumes may well be
    another than the one that failed.
    """
    vacated_at = world.vacated_at(hello.rank)
    if hello.origin.is_chosen or vacated_at is None or not world.outages:
        return False
    return vacated_at < time.monotonic() - hello.age_seconds
