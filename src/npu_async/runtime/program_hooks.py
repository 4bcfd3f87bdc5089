"""What the core asks of the program that a front door runs, and what it tells it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from npu_async.runtime.training import Located


@dataclass(frozen=True, slots=True)
class ProgramHooks:
    """A front door's callbacks. Those about one process are given its rank."""

    # Returns the tensors at which a fault can aim.
    find_tensors: Callable[[int], Iterable[Located]] = lambda rank: ()
    on_fault: Callable[[], None] = lambda: None
    on_restart: Callable[[int], None] = lambda rank: None  # of the rank's device
    on_death: Callable[[int], None] = lambda rank: None


NO_PROGRAM = ProgramHooks()  # as in a replay
