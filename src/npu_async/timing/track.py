"""One process's calls, kept compactly and with nothing that depends on chance."""

from array import array
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from npu_async.events import inputs

NO_TARGET = -1
# These cost no time, but later calls of any thread count on them.
SETTING_UP: frozenset[type[inputs.Call]] = frozenset(
    {
        inputs.NewStream,
        inputs.NewGroup,
        inputs.GetGroupStream,
        inputs.SetEnvironment,
        inputs.SetGroupTimeout,
        inputs.SetOpTimeout,
    }
)


class StepEnd(NamedTuple):
    """Says where among a track's calls an optimizer has ended a step."""

    position: int
    call: inputs.StepEnded


def can_merge(first: inputs.OpTimes, second: inputs.OpTimes) -> bool:
    """Return whether two neighbouring runs of ops are one, which only chance has cut."""
    return not first.waits and first.stream == second.stream and first.device == second.device


def merged(first: inputs.OpTimes, second: inputs.OpTimes) -> inputs.OpTimes:
    """Return the run that takes exactly as long as these two, on a busy stream or an idle one."""
    return replace(
        second,
        count=first.count + second.count,
        host_ns=first.host_ns + second.host_ns,
        device_ns=first.device_ns + second.device_ns,
        span_ns=max(first.span_ns + second.device_ns, first.host_ns + second.span_ns),
    )


class Track:
    """Holds a process's calls in their order. Equal calls are one object, which nobody may change.

    A call has no handles: its op is known by the call's position, and its target by `targets`.
    """

    def __init__(self, start: inputs.ProcessStart) -> None:
        self.start = start
        self.calls: list[inputs.Call] = []
        self.targets = array("i")  # for each call, the position of the one that it waits for
        self.last_waits = array("i")  # and of the last that waits for it, or 0 if none does
        self.step_ends: list[StepEnd] = []
        self.cycle_starts: dict[int, int] = {}  # the position of `CYCLE_PASS`, by step
        self.planned_calls: int | None = None  # how many came before a plan had seen enough
        self.is_within_a_step = False  # The plan had seen enough before its second step's end.
        self.has_lost_calls = False  # It was given more than it may keep.
        self.refused: set[int] = set()  # the positions of collectives whose arguments were refused
        self.first_trouble: int | None = None  # the position at which a failure first showed
        self.has_a_group = False
        self.has_polled = False

    @property
    def rank(self) -> int:
        return self.start.rank or 0

    @property
    def healthy_calls(self) -> int:
        """How many calls came before the first sign of a failure."""
        return len(self.calls) if self.first_trouble is None else self.first_trouble

    def add(self, call: inputs.Call, target: int = NO_TARGET) -> int:
        """Append a call, and return its position."""
        position = len(self.calls)
        self.calls.append(call)
        self.targets.append(target)
        self.last_waits.append(0)
        if target != NO_TARGET:
            self.last_waits[target] = position
        return position

    def own_threads(self) -> set[str | None]:
        """Return the threads that train: the main one with autograd's, and any that steps."""
        return {None, *(end.call.thread for end in self.step_ends)}

    def in_sequence(
        self, threads: Collection[str | None], end: int, marks: Collection[int] = ()
    ) -> Iterator[tuple[int, inputs.Call]]:
        """Yield these threads' calls before position `end`, each with its position.

        Other threads cut in by chance, so the runs of ops that they have cut are joined again. So
        are those around the start of a backward pass, unless its position is among the `marks`.
        """
        run: tuple[int, inputs.OpTimes] | None = None
        for position, call in zip(range(end), self.calls, strict=False):
            if type(call) in SETTING_UP:
                yield position, call
            elif type(call) is inputs.BackwardBegan and position not in marks:
                continue
            elif call.thread not in threads:
                if isinstance(call, inputs.Collective):  # It has drawn a stream from the pool.
                    yield position, inputs.GetGroupStream(group=call.group, device=call.device)
            elif run and type(call) is inputs.OpTimes and can_merge(run[1], call):
                run = position, merged(run[1], call)
            else:
                if run:
                    yield run
                    run = None
                if type(call) is inputs.OpTimes:
                    run = position, call
                else:
                    yield position, call
        if run:
            yield run
