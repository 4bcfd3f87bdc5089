"""Finds the step that a rank has resumed from, and what it lacks of that step's state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from npu_async.checks.state.history import History, Key, State
from npu_async.checks.state.observations import Observation, Progress, Reading
from npu_async.events.checks import Lost


@dataclass
class Match:
    step: int
    own: State | None  # the rank's own at that step, if it came so far
    restored: list[Reading] = field(default_factory=list)
    lost: list[tuple[Reading, Lost]] = field(default_factory=list)
    unknown: list[Reading] = field(default_factory=list)
    donors: list[State] = field(default_factory=list)  # the states that it has parts of

    @property
    def score(self) -> tuple[bool, int, int]:
        """Of steps that fit in part, the weights say which is meant, unless none were loaded."""
        restored = [reading.kind for reading in self.restored if reading.kind != "random"]
        missing = [loss for _, loss in self.lost if loss.kind != "random"]
        has_new_weights = any(reading.kind == "weights" for reading in self.unknown)
        is_whole = bool(restored) and not missing and not has_new_weights
        weights = restored.count("weights") if self.step or is_whole else 0
        return is_whole, weights, len(restored)


class Resuming:
    """What a rank holds from its recovery up to its first step, which `last` is just before."""

    def __init__(
        self, history: History, rank: int, recovery: int, observations: list[Observation]
    ) -> None:
        self._history, self._rank, self._recovery = history, rank, recovery
        self.last = observations[-1]
        self._values: defaultdict[Key, set[int]] = defaultdict(set)
        for observation in observations:
            for reading in observation.readings:
                # A save may come before the load, but a forward pass or a step uses the state.
                if reading.value is not None and observation.moment != "saved":
                    self._values[reading.key].add(reading.value)
        needed = (reading for reading in self.last.readings if reading.is_needed)
        damaged = {reading.key for reading in needed if reading.value is None}
        # Damage is followed by its marks, and so is not reported here as well.
        self.parts = {r.key: r for r in self.last.readings if r.key not in damaged}

    def best_matches(self, latest_step: int) -> list[Match]:
        """Those that fit equally well, the latest first."""
        steps = {state.step for key in self.parts for state in self._that_had(key)} | {latest_step}
        matches = [
            self._match(step, own)
            for step in sorted(steps, reverse=True)
            for own in self._own_states(step)
        ]
        best = max(match.score for match in matches)
        return [match for match in matches if match.score == best]

    def has_new_weights(self) -> bool:
        weights = (reading for reading in self.parts.values() if reading.kind == "weights")
        return not any(map(self._has_been_seen, weights))

    def _that_had(self, key: Key) -> list[State]:
        """The states that had a value which the rank now has."""
        return self._older(self._history.that_had(key, self._values[key]))

    def _older(self, states: Iterable[State]) -> list[State]:
        """What another rank has made of this same recovery proves nothing."""
        return [state for state in states if not (state.is_resumed and state.run == self._recovery)]

    def _own_states(self, step: int) -> Sequence[State | None]:
        """Several if the rank has taken that step more than once."""
        states: Sequence[State | None] = self._older(self._history.of_rank(self._rank, step))[::-1]
        return states or [None]

    def _match(self, step: int, own: State | None) -> Match:
        match = Match(step, own)
        for key, reading in self.parts.items():
            if reading.kind == "random":
                self._judge_random(match, reading)
            elif donor := self._holder_of(key, reading, step, own):
                match.restored.append(reading)
                match.donors.append(donor)
            elif (reference := self._reference(key, step, own)) is None:
                self._judge_foreign(match, reading)
            elif self._is_known(reference, reading):
                match.lost.append((reading, self._loss(reading, step)))
            else:
                match.unknown.append(reading)
        if self.last.moment == "end":
            # No training follows, and a program may end with any weights, such as its best.
            match.unknown += [reading for reading, loss in match.lost if loss.kind != "random"]
            match.lost = []
        return match

    def _holder_of(self, key: Key, reading: Reading, step: int, own: State | None) -> State | None:
        """The state at that step whose part the rank now has, if it may stand for its own."""
        values = self._values[key]
        others = (state for state in self._that_had(key) if state.step == step)
        candidates = [own, *others] if own else list(others)
        if reading.kind == "buffers" and own is None:  # its own forward pass has updated them
            candidates += self._history.of_rank(self._rank, step - 1)
        for state in candidates:
            if key in state.rates and reading.shapes == self.last.stepping:
                has_it = state.rates[key] == reading.value
            else:
                has_it = state.is_in(key, values)
            # DDP gives every rank the buffers of the first, although they differ.
            if has_it and (
                state.rank == self._rank
                or reading.kind == "buffers"
                or self._history.were_replicas(self._rank, state.rank, key, step)
            ):
                return state
        return None

    def _reference(self, key: Key, step: int, own: State | None) -> State | None:
        """The state that says what the part should be."""
        if own is not None and key in own.values:
            return own
        having = (
            state for state in self._older(self._history.at_step(step)) if key in state.values
        )
        replicas = self._history.were_replicas
        return next((s for s in having if replicas(self._rank, s.rank, key, step)), None)

    def _is_known(self, reference: State, reading: Reading) -> bool:
        """Whether the right value was seen. A program may change it at any time between steps."""
        if reading.kind == "lr":
            return reading.shapes == self.last.stepping and self._is_rate_known(reference, reading)
        if self._history.has_forgotten:
            return self._has_been_seen(reading)
        return reference.is_complete or reading.kind == "optimizer" or self._has_been_seen(reading)

    def _is_rate_known(self, reference: State, reading: Reading) -> bool:
        """If the next step never began, it is known in a program that sets its rate early."""
        if reading.key in reference.rates:
            return True
        before = self._history.of_rank(reference.rank, reference.step - 1)
        sets_it_early = any(
            state.rates.get(reading.key) == state.early_rates.get(reading.key) for state in before
        )
        return sets_it_early and reference.is_complete and self._has_been_seen(reading)

    def _has_been_seen(self, reading: Reading) -> bool:
        return bool(self._that_had(reading.key))

    def _judge_foreign(self, match: Match, reading: Reading) -> None:
        """For a part that this rank had at other steps, and only others had at this one."""
        if reading.kind == "lr" or not reading.is_needed:
            return
        has_it = any(
            reading.key in state.values for state in self._older(self._history.at_step(match.step))
        )
        if has_it and self._has_been_seen(reading):
            match.lost.append((reading, self._loss(reading, match.step)))
        elif has_it or reading.kind == "weights":
            match.unknown.append(reading)

    def _judge_random(self, match: Match, reading: Reading) -> None:
        """A program may seed anew before each forward pass, so the state at one must be known."""
        own = match.own
        if own is not None and reading.key in own.values and own.moments & {"forward", "step"}:
            if own.is_in(reading.key, self._values[reading.key]):
                match.restored.append(reading)
            else:
                match.lost.append((reading, Lost("random", reading.label)))

    def _loss(self, reading: Reading, step: int) -> Lost:
        """Says where the part has come from instead."""
        values = self._values[reading.key]
        had = self._that_had(reading.key)
        if other := next((s for s in had if s.step == step and s.is_in(reading.key, values)), None):
            return Lost(
                reading.kind, reading.label, step, None if other.rank == self._rank else other.rank
            )
        steps = (state.step for state in had if state.step != step)
        return Lost(
            reading.kind, reading.label, min(steps, key=lambda n: abs(n - step), default=None)
        )


def are_one_point(first: State, second: State) -> bool:
    """Whether two ranks' states can go together, as those of uneven inputs do at an epoch's end."""
    if first.step == second.step or not (
        first.first and first.last and second.first and second.last
    ):
        return True
    shared = first.last.collectives.keys() & second.last.collectives.keys()
    if first.run != second.run or (first.last.has_messages and second.last.has_messages):
        return not shared
    return all(
        _meet(_calls(first.first, first.last, group), _calls(second.first, second.last, group))
        for group in shared
    )


def catches_up(behind: Progress, ahead: Progress) -> bool:
    """Whether a rank that lacks a step takes it by itself, before it joins the others again."""
    shared = behind.collectives.keys() & ahead.collectives.keys()
    return any(behind.collectives[group] < ahead.collectives[group] for group in shared)


def _calls(first: Progress, last: Progress, group: str) -> range:
    return range(first.collectives.get(group, 0), last.collectives[group])


def _meet(first: range, second: range) -> bool:
    """Whether both took part in one collective, or were between the same two."""
    is_one_place = (first.start, first.stop) == (second.start, second.stop)
    return is_one_place or (first.start < second.stop and second.start < first.stop)
