"""Which faults have yet to fire."""

from collections.abc import Callable
from dataclasses import dataclass

from npu_async.errors import InputError
from npu_async.events.inputs import FaultArmed
from npu_async.faults.fault import Fault
from npu_async.settings.limits import MAX_FAULTS


@dataclass(frozen=True, slots=True)
class Armed:
    """A fault that has yet to fire, and its position among the job's."""

    number: int
    fault: Fault

    @property
    def waits_for_collective(self) -> bool:
        return waits_for_collective(self.fault)


def waits_for_collective(fault: Fault) -> bool:
    """Return whether a fault that is due has to wait for its rank's next collective to fire.

    A link that goes down at a given time need not, since only a collective notices it anyway.
    """
    at_a_step = bool(fault.step or fault.forward) and fault.kind in ("link", "retry-failed")
    at_a_time = fault.at is not None and fault.kind == "retry-failed"
    return at_a_step or at_a_time


def arming(fault: Fault) -> FaultArmed:
    """Return the input event that arms a fault."""
    return FaultArmed(str(fault), waits_for_collective(fault))


class FaultPlan:
    """Holds the faults of the whole job, so that each fires once even after a respawn."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._count = 0
        self.waiting: dict[int, list[Armed]] = {}  # by rank

    def arm(self, event: FaultArmed) -> Armed:
        """Add a fault to the plan, and refuse one that names a rank that the job lacks."""
        fault = Fault.parse(event.spec)
        for rank in (fault.rank, fault.peer):
            if rank is not None and rank >= self._ranks:
                last = self._ranks - 1
                raise InputError(f"fault '{fault}': no rank {rank} among ranks 0 to {last}")
        if self._count >= MAX_FAULTS:
            raise InputError(f"more than the limit of {MAX_FAULTS} faults")
        armed = Armed(self._count, fault)
        self._count += 1
        self.waiting.setdefault(fault.rank, []).append(armed)
        return armed

    def claim(self, rank: int, is_due: Callable[[Armed], bool]) -> list[Armed]:
        """Take a rank's faults that are due off the plan."""
        due = [armed for armed in self.waiting.get(rank, ()) if is_due(armed)]
        for armed in due:
            self.waiting[rank].remove(armed)
        return due

    def unfired(self) -> list[Fault]:
        """Return the faults that are still on the plan, in the order of their arming."""
        everyone = (armed for waiting in self.waiting.values() for armed in waiting)
        return [armed.fault for armed in sorted(everyone, key=lambda armed: armed.number)]
