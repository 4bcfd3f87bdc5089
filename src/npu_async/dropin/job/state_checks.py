"""The checks of a job's state, of which each world has its own."""

from npu_async.checks.state.restores import StateCheck
from npu_async.events.checks import Checks


class StateChecks:
    """Keeps a `StateCheck` for each world.

    All of them hear of every fault, since one role's may well make another restart.
    """

    def __init__(self, unchecked: tuple[str, ...]) -> None:
        self._unchecked = unchecked
        self._by_world = {0: StateCheck(unchecked)}
        self._faults = 0

    def of(self, world: int) -> StateCheck:
        """Return a world's check, which begins now if the world is new."""
        if world not in self._by_world:
            check = self._by_world[world] = StateCheck(self._unchecked)
            for _ in range(self._faults):
                check.note_fault()
        return self._by_world[world]

    def note_fault(self) -> None:
        self._faults += 1
        for check in self._by_world.values():
            check.note_fault()

    def conclude(self, has_ended_well: bool) -> dict[int, Checks]:
        """Return what the checks have found, by world."""
        return {world: check.conclude(has_ended_well) for world, check in self._by_world.items()}
