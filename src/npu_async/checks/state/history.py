"""The states that a job's ranks have had, by the number of steps behind each."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from npu_async.checks.state.observations import Key, Observation, Progress, Reading
from npu_async.events.checks import Resume

ByHolder = dict[int, set[int]]
# A program goes on changing these after its optimizer has stepped, as when it updates an average.
_UPDATED_BETWEEN_STEPS = ("weights", "buffers", "schedule", "scaler")
_KEPT_STEPS = 2000  # beside the first state, and those that were saved


@dataclass(eq=False)
class State:
    """Holds all that one rank had from the end of one step until it began the next."""

    rank: int
    step: int
    run: int  # how many recoveries had gone before
    faults: int  # how many had fired when it was made, also on a rank that has not recovered
    resumes: tuple["Resumed", ...]  # that it descends from
    is_resumed: bool = False  # a recovery has made it, and not a step
    values: dict[Key, ByHolder] = field(default_factory=dict)
    saved: dict[Key, ByHolder] = field(default_factory=dict)  # those that a save found
    used: dict[Key, ByHolder] = field(default_factory=dict)  # those seen after the last save
    spares: dict[Key, dict[int, int]] = field(default_factory=dict)  # of weights, as last seen
    rates: dict[Key, int] = field(default_factory=dict)  # that the next step began with
    early_rates: dict[Key, int] = field(default_factory=dict)  # as last seen before that step
    unknown: dict[Key, set[int]] = field(default_factory=dict)  # as its readings have counted
    unknown_in: dict[int, int] = field(default_factory=dict)  # the most, by a reading's `bytes`
    trained: dict[Key, tuple[int, ...]] = field(default_factory=dict)  # in all of its readings
    moments: set[str] = field(default_factory=set)
    first: Progress | None = None
    last: Progress | None = None
    next: "State | None" = None

    @property
    def is_complete(self) -> bool:
        """Return whether it was seen after the program had done all that follows a step."""
        return bool(self.moments - {"stepped", "restart"})

    @property
    def is_settled(self) -> bool:
        """Return whether the next step or a checkpoint has shown which values are the last."""
        is_saved = "saved" in self.moments and "restart" not in self.moments
        return is_saved or bool(self.moments & {"step", "backward"})

    def is_trained_since(self, faults: int) -> bool:
        """Return whether training, and no recovery, has made it since the last of these faults."""
        return self.faults == faults and not self.is_resumed

    def is_in(self, key: Key, values: set[int]) -> bool:
        """Return whether each of its holders of that part may go on from one of the values."""
        return key in self.values and all(own & values for own in self.right_values(key))

    def all_values(self, key: Key) -> set[int]:
        return set().union(*self.values.get(key, {}).values())

    def right_values(self, key: Key) -> list[set[int]]:
        """Return the values that each holder of a part may go on from.

        One that the program replaced before it saved or trained on is left out, since a rank that
        goes on from it has lost the update.
        """
        holders = self.values.get(key, {})
        if key[0] not in _UPDATED_BETWEEN_STEPS or not self.is_settled:
            return list(holders.values())
        right = []
        for holder, seen in holders.items():
            saved = self.saved.get(key, {}).get(holder, set())
            used = self.used.get(key, {}).get(holder, set())
            right.append(used if used & saved else (used | saved) or seen)
        return right

    def has_replaced(self, key: Key, values: set[int]) -> bool:
        """Return whether it had these values of a part, but went on with later ones."""
        holders = self.values.get(key, {}).values()
        return (
            bool(holders) and all(own & values for own in holders) and not self.is_in(key, values)
        )


@dataclass(eq=False)
class Resumed:
    """Holds a resume while the job runs, since what follows it may still add to it."""

    resume: Resume
    states: list[State]  # any of which it may have gone on from
    progress: Progress  # at its first step


class History:
    """Keeps the states of all ranks, to be found by step or by the value of a part."""

    def __init__(self) -> None:
        self.has_forgotten = False
        self.at_start: defaultdict[Key, set[int]] = defaultdict(
            set
        )  # also of models not yet in use
        self._states: defaultdict[int, defaultdict[int, list[State]]]  # by step, then rank
        self._states = defaultdict(lambda: defaultdict(list))
        # Where each value of a part has been seen: by step, the first state that had it.
        self._seen: defaultdict[tuple[Key, int], dict[int, State]] = defaultdict(dict)

    def add(self, state: State) -> State:
        """Keep a new state and return it, and forget a step that is now too old."""
        self._states[state.step][state.rank].append(state)
        old = state.step - _KEPT_STEPS
        if old > 0 and old in self._states:
            self._forget(old)
        return state

    def record(self, state: State, observation: Observation) -> None:
        """Add to a state the values that an observation has seen."""
        state.moments.add(observation.moment)
        state.first, state.last = state.first or observation.progress, observation.progress
        if observation.moment == "saved":
            state.used.clear()  # forward passes before a save were an evaluation
        for reading in observation.readings:
            if reading.value is None:
                continue
            if state.step == 0 and not state.is_resumed:
                self.at_start[reading.key].add(reading.value)
            if not reading.is_needed:
                if reading.kind == "weights":
                    state.spares.setdefault(reading.key, {})[reading.holder] = reading.value
                continue
            _add(state.values, reading, reading.value)
            state.unknown.setdefault(reading.key, set()).add(reading.unknown)
            if reading.bytes is not None:
                trained = state.trained.setdefault(reading.key, reading.trained)
                if trained != reading.trained:
                    state.trained[reading.key] = tuple(set(trained) & set(reading.trained))
                most = max(reading.unknown, state.unknown_in.get(reading.bytes, 0))
                state.unknown_in[reading.bytes] = most
            if reading.kind in _UPDATED_BETWEEN_STEPS and observation.moment != "stepped":
                _add(
                    state.saved if observation.moment == "saved" else state.used,
                    reading,
                    reading.value,
                )
            if reading.kind != "random":
                self._seen[reading.key, reading.value].setdefault(state.step, state)
            if reading.kind == "lr" and reading.shapes == observation.stepping:
                state.rates[reading.key] = reading.value
            elif reading.kind == "lr":
                state.early_rates[reading.key] = reading.value

    def of_rank(self, rank: int, step: int) -> list[State]:
        """Return a rank's states at a step: several if it has taken the step more than once."""
        return self._states[step].get(rank, []) if step in self._states else []

    def at_step(self, step: int) -> Iterator[State]:
        """Yield the states of all ranks at a step."""
        for states in self._states.get(step, {}).values():
            yield from states

    def that_had(self, key: Key, values: Iterable[int]) -> Iterator[State]:
        """Yield, for each step, the first state in which a part had one of the values."""
        for value in values:
            yield from self._seen.get((key, value), {}).values()

    def steps_open_to(self, now: State, reading: Reading) -> set[int]:
        """Return the steps that a rank can have taken a value from: its own, or a saved one."""
        return {
            state.step
            for state in self.that_had(reading.key, [reading.value or 0])
            if reading.value in _values_in(self.of_rank(now.rank, state.step), reading.key)
            or ("saved" in state.moments and state.run < now.run)
        }

    def were_replicas(self, rank: int, other: int, key: Key, step: int) -> bool:
        """Return whether the part was the same on both ranks, when both last had it sound.

        Stamps only say which step has made a part, and so cannot tell.
        """
        if key[2] == "stamps":
            return True
        for earlier in range(step, -1, -1):
            own, theirs = (self._trained_values(who, earlier, key) for who in (rank, other))
            if own and theirs:
                return bool(own & theirs)
        return True

    def _trained_values(self, rank: int, step: int, key: Key) -> set[int]:
        """Return a rank's values of a part at a step, but none that it has only resumed with."""
        states = (state for state in self.of_rank(rank, step) if not state.is_resumed)
        return _values_in(states, key)

    def _forget(self, step: int) -> None:
        """Drop the states of a step, unless one of them was saved."""
        states = list(self.at_step(step))
        for state in states:
            state.next = None
        if any("saved" in state.moments for state in states):
            return
        self.has_forgotten = True
        del self._states[step]
        for state in states:
            for key, holders in state.values.items():
                for value in set().union(*holders.values()):
                    self._seen[key, value].pop(step, None)
                    if not self._seen[key, value]:
                        del self._seen[key, value]


def _values_in(states: Iterable[State], key: Key) -> set[int]:
    return set().union(*(state.all_values(key) for state in states))


def _add(parts: dict[Key, ByHolder], reading: Reading, value: int) -> None:
    parts.setdefault(reading.key, {}).setdefault(reading.holder, set()).add(value)
