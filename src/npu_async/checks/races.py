"""Says which two accesses to the same memory are a race, and collects the races of a log.

A script's process finds its own races and logs them. Those of the async API, and of a script in a
log of an earlier release, are found here, from the logged accesses.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from npu_async.checks.order import HOST, Lane, Order, Place, lane_of
from npu_async.checks.overlap import overlap
from npu_async.device.block_sizes import ROUNDING
from npu_async.events import inputs
from npu_async.events.base import Event, RunSettings, Span
from npu_async.events.inputs import RaceFound, RacingAccess
from npu_async.events.roles import who_it_was, who_logged
from npu_async.settings.environment import Settings, read_settings

MAX_RACES = 100
_MAX_USES = 256  # that are kept of one block


@dataclass(frozen=True, slots=True)
class Race:
    """One race of a run, in words, with the lines of its two accesses."""

    rank: int
    t_ns: int
    text: str
    sources: tuple[str | None, str | None]
    world: int


class Use(NamedTuple):
    """One op's access to one span."""

    name: str
    source: str | None
    lane: Lane
    span: Span
    writes: bool
    was_freed: bool = False  # its block has since gone to another tensor
    op: int | None = None  # the launch or the collective, if it is known


def race_between(first: Use, second: Use, order: Order) -> RaceFound | None:
    """Return the race of two uses of a block that nothing orders, if they have one."""
    if not (first.writes or second.writes) or not overlap(first.span, second.span):
        return None
    accesses = _racing_access(first, order), _racing_access(second, order)
    return RaceFound(*accesses, is_pinned=first.span.block < 0, was_freed=first.was_freed)


def only_warns(settings: Settings, run: RunSettings) -> bool:
    """Return whether a race is logged as a note, instead of failing the run."""
    return settings.races_only_warn and not run.check_races


def warning_of(race: RaceFound) -> inputs.Note:
    return inputs.Note(f"there is a race: {_text_of(race)}")


def _racing_access(use: Use, order: Order) -> RacingAccess:
    """Describe a use as the log does."""
    _, stream = use.lane
    group = order.groups.get(use.lane)
    is_on_a_stream = use.lane != HOST and group is None
    return RacingAccess(use.name, use.writes, use.source, stream if is_on_a_stream else None, group)


class _Block(NamedTuple):
    """A live block."""

    lane: Lane  # the stream that it was allocated on
    size: int  # as the allocator rounds it
    recorded: set[Lane]  # the streams that `record_stream` has named

    @property
    def reuse_key(self) -> tuple[Lane, int]:
        """What a later request must share with this block to be given it, once it is freed."""
        return self.lane, self.size


class _Freed(NamedTuple):
    """A freed block that some other stream may still be using."""

    tick: int
    uses: list[tuple[Place, Use]]  # those that its stream's next tensor may race with


class AccessCheck:
    """Finds the races among one process's accesses. `counts` may rule out a pair of uses."""

    def __init__(
        self, settings: Settings, counts: Callable[[Use, Use], bool] = lambda *_: True
    ) -> None:
        self.order = Order(settings)
        self._counts = counts
        self._uses: defaultdict[int, list[tuple[Place, Use]]] = defaultdict(list)  # by block
        self._blocks: dict[int, _Block] = {}
        self._freed: dict[tuple[Lane, int], _Freed] = {}  # by `reuse_key`

    def feed(self, event: Event) -> list[RaceFound]:
        """Take in one of the process's events, and return the races that it shows."""
        match event:
            case inputs.Access() if not event.is_checked:
                return self._access(event)
            case inputs.Allocate():
                self._allocate(event)
            case inputs.RecordStream() if event.block in self._blocks:
                self._blocks[event.block].recorded.add(lane_of(event))
            case inputs.Free():
                self._free(event)
            case _:
                self.order.feed(event)
        return []

    def assume_read(self, launch: inputs.LaunchCall, span: Span) -> None:
        """Note a read by a launch that has yet to run."""
        if place := self.order.places.get(launch.op):
            use = Use(launch.name, launch.source, place.lane, span, writes=False, op=launch.op)
            self._uses[span.block].append((place, use))

    def check_fill(self, call: inputs.Allocate, source: str | None) -> list[RaceFound]:
        """Check the write that fills a new tensor, which is over when the call returns."""
        uses = self._uses.pop(call.block, ())
        clock = self.order.next_on(lane_of(call)).clock
        span = Span(call.block, 0, call.nbytes, ())
        fill = Use(call.written_by or "", source, lane_of(call), span, writes=True)
        races = (self._judge(old, fill) for place, old in uses if not place.is_before(clock))
        return [race for race in races if race is not None]

    def _judge(self, first: Use, second: Use) -> RaceFound | None:
        """Return the race of two unordered uses, if they have one that counts."""
        return race_between(first, second, self.order) if self._counts(first, second) else None

    def _allocate(self, call: inputs.Allocate) -> None:
        """Let a new block inherit the uses of the freed one that the allocator would give it."""
        block = _Block(lane_of(call), ROUNDING.size_of(call.nbytes), set())
        self._blocks[call.block] = block
        freed = self._freed.get(block.reuse_key)
        launch = self.order.places.get(call.inside or 0)
        # On hardware a launch's results are allocated when it is issued.
        if freed is None or (launch is not None and launch.tick < freed.tick):
            return
        for place, use in self._freed.pop(block.reuse_key).uses:
            span = msgspec.structs.replace(use.span, block=call.block)
            self._uses[call.block].append((place, use._replace(span=span, was_freed=True)))

    def _free(self, call: inputs.Free) -> None:
        """Keep those uses of a freed block that the allocator does not wait for."""
        uses, block = self._uses.pop(call.block, ()), self._blocks.pop(call.block, None)
        if block is not None:
            safe = {block.lane, *block.recorded, *self.order.groups}  # a work records its stream
            unsafe = [(place, use) for place, use in uses if place.lane not in safe]
            if unsafe:
                self._freed[block.reuse_key] = _Freed(self.order.now(), unsafe)

    def _access(self, call: inputs.Access) -> list[RaceFound]:
        """Check all that one op or one call of the host reads and writes."""
        order = self.order
        op = call.inside if call.op is None else call.op
        if op in order.places:
            place = order.places[op]
        elif call.stream is None:
            place = Place(HOST, order.host)
        else:
            place = order.next_on(lane_of(call))
        races = []
        for spans, writes in ((call.reads, False), (call.writes, True)):
            for span in spans:
                use = Use(call.name, call.source, place.lane, span, writes, op=op)
                races += self._check(place, use)
        if call.blocks:
            order.advance_host(place.clock)
        return races

    def _check(self, place: Place, use: Use) -> list[RaceFound]:
        """Return a use's races with the earlier uses of its block, and remember it among them."""
        kept, races = [], []
        for old_place, old in self._uses[use.span.block]:
            is_before = old_place.is_before(place.clock)
            if not is_before and not place.is_before(old_place.clock):
                # What a launched function touches is known only once it has run, and so after
                # collectives that were issued later.
                is_earlier = place.lane != HOST and place.tick < old_place.tick
                first, second = (use, old) if is_earlier else (old, use)
                if race := self._judge(first, second):
                    races.append(race)
            is_covered = is_before and old.span == use.span and (use.writes or not old.writes)
            is_over = is_before and old_place.is_before(self.order.host)
            if not (is_covered or is_over):
                kept.append((old_place, old))
        if place.lane != HOST:  # whatever the host does is over before the next op is issued
            self._uses[use.span.block] = [*kept[-_MAX_USES:], (place, use)]
        return races


class RaceDetector:
    """Collects the races of a log, whose events it is fed.

    Without `has_accesses` it collects only the races that are logged as such.
    """

    def __init__(self, env: Mapping[str, str], has_accesses: bool = True) -> None:
        self.races: list[Race] = []
        self._has_accesses = has_accesses
        settings = read_settings(env)
        self._processes = defaultdict[object, AccessCheck](lambda: AccessCheck(settings))
        self._reported: set[object] = set()

    def feed(self, event: Event) -> None:
        if type(event) is RaceFound:
            self._report(event, event)
        elif self._has_accesses and event.rank is not None:
            key = who_logged(event)
            if type(event) is inputs.ProcessStart and event.was is not None:
                self._processes[key] = self._processes[who_it_was(event)]
            for race in self._processes[key].feed(event):
                self._report(race, event)

    def _report(self, race: RaceFound, call: Event) -> None:
        """Keep a race, unless its rank has had one between the same two lines."""
        sources = race.first.source, race.second.source
        key = call.world, call.rank, sources
        if key not in self._reported and len(self.races) < MAX_RACES:
            self._reported.add(key)
            self.races.append(Race(call.rank or 0, call.t_ns, _text_of(race), sources, call.world))


def _text_of(race: RaceFound) -> str:
    if race.replay is not None:
        return (
            f"{stale_address_text(race)}, and the replay at {race.replay.source} finds other data "
            "at its address; keep the tensor, and copy_ new values into it"
        )
    memory = "pinned host memory" if race.is_pinned else "a tensor"
    first, second = _doing(race.first), _doing(race.second)
    return f"{first} {memory}, and {second} it with no wait in between; {_cure(race)}"


def stale_address_text(race: RaceFound) -> str:
    """Say which captured op has the address of a freed tensor."""
    captured, where = race.first, f" at {race.second.source}" if race.second.source else ""
    return f"{captured.name}, captured at {captured.source}, uses a tensor that was freed{where}"


def _where(access: RacingAccess) -> str:
    """Name the group, the stream or the host that made an access."""
    if access.group is not None:
        return f"group {access.group}"
    return "the host" if access.stream is None else f"stream {access.stream}"


def _doing(access: RacingAccess) -> str:
    """Say who made an access, at which line, and whether it reads or writes."""
    who = f"{access.name} on {_where(access)}" if access.name else _where(access)
    line = f" at {access.source}" if access.source else ""
    return f"{who}{line} {'writes' if access.writes else 'reads'}"


def _cure(race: RaceFound) -> str:
    """Say what the program should do about the race."""
    if race.was_freed:
        return "the first tensor was freed and its memory reused, so call record_stream on it"
    if race.first.group is not None:
        return "call wait() on the work first"
    if race.second.stream is None and race.second.group is None:
        return "synchronize the stream, or an event recorded after the copy"
    return f"make the second wait for {_where(race.first)}, with wait_stream or wait_event"
