"""Finds the step that a rank has resumed from, and what it lacks of that step's state."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from npu_async.checks.state.history import History, State
from npu_async.checks.state.observations import Key, Observation, Progress, Reading
from npu_async.events.checks import Lost

_ASIDE = ("random", "scaler")  # which do not tell what step a rank has resumed from


@dataclass
class Match:
    """Says how well what a rank holds fits the state of one step."""

    step: int
    own: State | None  # the rank's own at that step, if it came so far
    restored: list[Reading] = field(default_factory=list)
    lost: list[tuple[Reading, Lost]] = field(default_factory=list)
    unknown: list[Reading] = field(default_factory=list)
    donors: list[State] = field(default_factory=list)  # the states that it has parts of

    @property
    def restored_kinds(self) -> list[str]:
        """Return the kinds of the restored parts that speak for this step."""
        # Step counts add nothing where the values that include them are known.
        known = {found.part for found in self.restored if found.aspect == "values"}
        return [
            reading.kind
            for reading in self.restored
            if reading.kind not in _ASIDE
            and not (reading.aspect == "counts" and reading.part in known)
        ]

    @property
    def score(self) -> tuple[bool, int, int, int]:
        """Return a key by which the best match is the greatest.

        Of steps that fit in part, the weights say which is meant, unless none were loaded. If
        that leaves several, it is the one at which another rank had the lost parts.
        """
        restored = self.restored_kinds
        missing = [loss for _, loss in self.lost if loss.kind not in _ASIDE]
        has_new_weights = any(reading.kind == "weights" for reading in self.unknown)
        is_whole = bool(restored) and not missing and not has_new_weights
        weights = restored.count("weights") if self.step or is_whole else 0
        foreign = [loss for loss in missing if loss.is_from_rank is not None]
        return is_whole, weights, len(restored), len(foreign)


class Resuming:
    """Holds what a rank has from its recovery up to its first step, which `last` is just before."""

    def __init__(
        self, history: History, rank: int, recovery: int, observations: list[Observation]
    ) -> None:
        self._history, self._rank, self._recovery = history, rank, recovery
        self.last = observations[-1]
        self._used = [seen for seen in observations if seen.moment != "saved"]
        self._values: defaultdict[Key, set[int]] = defaultdict(set)
        self._values_by_holder: defaultdict[tuple[Key, int], set[int]] = defaultdict(set)
        for observation in observations:
            for reading in observation.readings:
                # A save may come before the load, but a forward pass or a step uses the state.
                if reading.value is not None and observation.moment != "saved":
                    self._values[reading.key].add(reading.value)
                    self._values_by_holder[reading.key, reading.holder].add(reading.value)
        needed = (reading for reading in self.last.readings if reading.is_needed)
        damaged = {reading.key for reading in needed if reading.value is None}
        # Damage is followed by its marks, and so is not reported here as well.
        self.parts = {part.key: part for part in self.last.readings if part.key not in damaged}
        self._has_joined_late = any(map(self._is_trained_since_fault, self.last.readings))

    def best_matches(self, latest_step: int) -> list[Match]:
        """Return the matches that fit best, the latest step first."""
        steps = {state.step for key in self.parts for state in self._that_had(key)} | {latest_step}
        matches = [
            self._match(step, own)
            for step in sorted(steps, reverse=True)
            for own in self._own_states(step)
        ]
        best = max(match.score for match in matches)
        return [match for match in matches if match.score == best]

    def has_new_weights(self) -> bool:
        """Return whether no earlier state had any of the weights that the rank now has."""
        weights = (reading for reading in self.parts.values() if reading.kind == "weights")
        return not any(map(self._has_been_seen, weights))

    def unread(self, match: Match) -> tuple[list[str], list[str]]:
        """Return the labels of parts with unknown values: those of the match's step, and others."""
        keys = {reading.key for reading in match.restored if reading.aspect == "stamps"}
        readings = self.last.readings
        stamped = {(reading.part, reading.holder) for reading in readings if reading.key in keys}
        traced: list[str] = []
        untraced: list[str] = []
        for reading in readings:
            if reading.unknown:
                is_traced = (reading.part, reading.holder) in stamped
                (traced if is_traced else untraced).append(reading.label)
        return traced, untraced

    def stray_copies(self, match: Match) -> list[tuple[Reading, Lost]]:
        """Return the models whose weights none had at that step, beside a twin that is right.

        An average after its first update, or a target network, has the weights of the model that
        it follows. So that the rank has those weights does not show that both were restored.
        """
        own = match.own
        if own is None or not own.is_settled:
            return []
        at_step = self._origins_at(match.step)
        states = [state for state in at_step if state.is_settled]
        strays = []
        for key in (reading.key for reading in match.restored if reading.kind == "weights"):
            twins = [reading for reading in self.last.readings if reading.key == key]
            had = own.values.get(key, {}).keys() | own.spares.get(key, {}).keys()
            if len(twins) <= len(had):  # or else some have no counterpart at that step
                strays += self._lacking(twins, _weights_that_fit(key, own, states))
        strays = [reading for reading in strays if self._can_refute(own, reading)]
        return [(reading, self._loss(reading, match.step)) for reading in strays]

    def fresh_weights(self, matches: Sequence[Match]) -> list[tuple[Reading, Lost]]:
        """Return the weights that were drawn at random, although every match had them trained.

        This is how weights that were never loaded show by shapes. A rank that has restored nothing
        else has only begun again.
        """
        if self.last.moment == "end" or not all(map(self._is_past_the_start, matches)):
            return []
        lost = {reading.part for reading, _ in matches[0].lost}
        return [
            (reading, Lost("weights", reading.label, 0))
            for reading in self.last.readings
            if reading.fresh and reading.is_needed and reading.part not in lost
            if all(self._lacks_training(reading, match.step) for match in matches)
        ]

    def _is_past_the_start(self, match: Match) -> bool:
        """Return whether a restored optimizer or schedule is not as the job began with it."""
        for reading in match.restored:
            if reading.kind in ("optimizer", "schedule") and not reading.unknown:
                at_start = self._history.at_start[reading.key]
                if reading.aspect == "stamps" or (at_start and reading.value not in at_start):
                    return True
        return False

    def _lacks_training(self, reading: Reading, step: int) -> bool:
        """Return whether a weight that the rank had trained by that step was fresh at each use."""
        key, fresh = reading.key, set(reading.fresh)
        for observation in self._used:
            for earlier in observation.readings:
                if (earlier.key, earlier.holder) == (key, reading.holder):
                    fresh &= set(earlier.fresh)
        twins = [twin for twin in self.last.readings if twin.key == key and twin.is_needed]
        states = self._own_origins_at(step)
        if not states:  # It died within that step, so the others show what the step has left.
            states = self._own_origins_at(step - 1)
            for other in self._origins_at(step):
                fresh &= set(other.trained.get(key, fresh))
        return any(
            fresh.intersection(state.trained.get(key, ()))
            for state in states
            if len(twins) <= len(state.values.get(key, ()))  # or else one has no counterpart
        )

    def _lacking(self, readings: Iterable[Reading], values: set[int]) -> list[Reading]:
        """Return the sound readings whose holders have resumed with none of the values."""
        sound = (reading for reading in readings if reading.value is not None)
        return [reading for reading in sound if not self._own_values(reading) & values]

    def _own_values(self, reading: Reading) -> set[int]:
        return self._values_by_holder[reading.key, reading.holder]

    def _wrong_one(self, reading: Reading, reference: State) -> Reading:
        """Return which of the parts that have this one's shapes is the lost one."""
        twins = (twin for twin in self.last.readings if twin.key == reading.key)
        wrong = self._lacking(twins, set().union(*reference.right_values(reading.key)))
        return max(wrong, key=lambda twin: twin.is_needed, default=reading)

    def _that_had(self, key: Key) -> list[State]:
        """Return the earlier states that had a value which the rank now has for the part."""
        return self._origins(self._history.that_had(key, self._values[key]))

    def _origins(self, states: Iterable[State]) -> list[State]:
        """Return those of the states that the rank may have resumed from.

        What ranks have resumed with in this same recovery proves nothing. The steps that others
        have taken since the fault count only for a rank that has the result of such a step. For any
        other rank they run beside its own first step, and which is heard first is chance.
        """
        return [
            state
            for state in states
            if state.faults < self._recovery
            or (not state.is_resumed and (state.rank == self._rank or self._has_joined_late))
        ]

    def _origins_at(self, step: int) -> list[State]:
        return self._origins(self._history.at_step(step))

    def _own_origins_at(self, step: int) -> list[State]:
        return self._origins(self._history.of_rank(self._rank, step))

    def _is_trained_since_fault(self, reading: Reading) -> bool:
        """Return whether the rank uses a value that only a step since the fault has made."""
        if reading.kind not in ("weights", "optimizer") or not reading.is_needed:
            return False
        had = list(self._history.that_had(reading.key, self._own_values(reading)))
        return bool(had) and all(state.is_trained_since(self._recovery) for state in had)

    def _own_states(self, step: int) -> Sequence[State | None]:
        """Return the rank's states at a step, the latest first, or only None if it has none."""
        states: Sequence[State | None] = self._own_origins_at(step)[::-1]
        return states or [None]

    def _match(self, step: int, own: State | None) -> Match:
        """Sort the rank's parts into restored, lost and unknown, had it resumed at this step."""
        match = Match(step, own)
        for key, reading in self.parts.items():
            if any(reading.part == lost.part for lost, _ in match.lost):
                continue  # Another aspect has already shown it.
            if reading.kind == "random":
                self._judge_random(match, reading)
            elif donor := self._holder_of(key, reading, step, own):
                match.restored.append(reading)
                match.donors.append(donor)
            elif (reference := self._reference(key, step, own)) is None:
                self._judge_foreign(match, reading)
            elif not self._can_refute(reference, wrong := self._wrong_one(reading, reference)):
                continue
            elif self._is_known(reference, reading):
                match.lost.append((wrong, self._loss(wrong, step)))
            else:
                match.unknown.append(reading)
        if self.last.moment == "end":
            # No training follows, and a program may end with any weights, such as its best.
            match.unknown += [reading for reading, loss in match.lost if loss.kind != "random"]
            match.lost = []
        return match

    def _holder_of(self, key: Key, reading: Reading, step: int, own: State | None) -> State | None:
        """Return the state at that step whose part the rank has, if it may stand for its own."""
        values = self._values[key]
        others = (state for state in self._that_had(key) if state.step == step)
        candidates = [own, *others] if own else list(others)
        if reading.kind == "buffers" and own is None:  # its own forward pass has updated them
            candidates += self._history.of_rank(self._rank, step - 1)
        if own is not None and own.has_replaced(key, values):
            # A rank that was stopped before the update does not show that the old value is right.
            candidates = [state for state in candidates if key in state.saved]
        for state in candidates:
            if reading.kind == "lr" and reading.shapes == self.last.stepping:
                rates = {state.rates[key]} if key in state.rates else state.all_values(key)
                has_it = reading.value in rates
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
        """Return the state that says what the part should be: the rank's own, or a replica's."""
        if own is not None and key in own.values:
            return own
        having = (state for state in self._origins_at(step) if key in state.values)
        replicas = self._history.were_replicas
        return next(
            (candidate for candidate in having if replicas(self._rank, candidate.rank, key, step)),
            None,
        )

    def _can_refute(self, reference: State, reading: Reading) -> bool:
        """Return whether a reading that differs from the reference's shows other values.

        By shapes it may only know more or fewer of them, after a way through a file or a large
        buffer. If it knows more, or is of stamps, it has to be one that another step had. What
        seems known may also be the reference's stand-ins, which NumPy or a file has passed on.
        """
        then = reference.unknown.get(reading.key, {0})
        if reading.aspect != "stamps" and then == {reading.unknown}:
            return True
        if reading.bytes and reference.unknown_in.get(reading.bytes, 0) > reading.unknown:
            return False
        had = self._origins(self._history.that_had(reading.key, self._own_values(reading)))
        return bool(had) and reading.unknown <= min(then)

    def _is_known(self, reference: State, reading: Reading) -> bool:
        """Return whether the right value was seen. A program may change it between steps."""
        if reading.kind == "lr":
            return reading.shapes == self.last.stepping and self._is_rate_known(reference, reading)
        if self._history.has_forgotten:
            return self._has_been_seen(reading)
        return reference.is_complete or reading.kind == "optimizer" or self._has_been_seen(reading)

    def _is_rate_known(self, reference: State, reading: Reading) -> bool:
        """Return whether the right learning rate was seen.

        If the next step never began, it was only in a program that sets its rate early.
        """
        if reading.key in reference.rates:
            return True
        if reference.is_in(reading.key, self._values[reading.key]):
            return False  # it resumed with the right rate, and has set another since
        before = self._history.of_rank(reference.rank, reference.step - 1)
        sets_it_early = any(
            state.rates.get(reading.key) == state.early_rates.get(reading.key) for state in before
        )
        return sets_it_early and reference.is_complete and self._has_been_seen(reading)

    def _has_been_seen(self, reading: Reading) -> bool:
        return bool(self._that_had(reading.key))

    def _judge_foreign(self, match: Match, reading: Reading) -> None:
        """Judge a part that this rank had at other steps, and only others had at this one."""
        if reading.kind == "lr" or not reading.is_needed:
            return
        has_it = any(reading.key in state.values for state in self._origins_at(match.step))
        if has_it and self._has_been_seen(reading) and not reading.unknown:
            match.lost.append((reading, self._loss(reading, match.step)))
        elif has_it or reading.kind == "weights":
            match.unknown.append(reading)

    def _judge_random(self, match: Match, reading: Reading) -> None:
        """Judge a random state, if it was seen at a forward pass: a program may seed for each."""
        own = match.own
        if own is not None and reading.key in own.values and own.moments & {"forward", "step"}:
            if own.is_in(reading.key, self._values[reading.key]):
                match.restored.append(reading)
            else:
                match.lost.append((reading, Lost("random", reading.label)))

    def _loss(self, reading: Reading, step: int) -> Lost:
        """Say where a part has come from instead: another rank, or the first step that had it."""
        key, values = reading.key, self._own_values(reading)
        had = self._origins(self._history.that_had(key, values))
        for state in had:
            is_foreign = not self._history.were_replicas(self._rank, state.rank, key, step)
            if state.step == step and is_foreign and state.is_in(key, values):
                return Lost(reading.kind, reading.label, step, state.rank)
        if values & self._history.at_start[key]:
            return Lost(reading.kind, reading.label, 0)
        return Lost(reading.kind, reading.label, min((state.step for state in had), default=None))


def _weights_that_fit(key: Key, own: State, states: list[State]) -> set[int]:
    """Return the weights that any model had in these states, but none that `own` has replaced."""
    fitting: set[int] = set()
    for state in states:
        fitting.update(*state.right_values(key))
    fitting -= own.all_values(key)
    fitting.update(*own.right_values(key))
    for state in states:
        fitting.update(state.spares.get(key, {}).values())
    return fitting


def are_one_point(first: State, second: State) -> bool:
    """Return whether two ranks' states can go together, as with uneven inputs at an epoch's end."""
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
    """Return whether a rank that lacks a step takes it alone, before it joins the others again."""
    shared = behind.collectives.keys() & ahead.collectives.keys()
    return any(behind.collectives[group] < ahead.collectives[group] for group in shared)


def _calls(first: Progress, last: Progress, group: str) -> range:
    """Return the numbers of a group's collectives between two points."""
    return range(first.collectives.get(group, 0), last.collectives[group])


def _meet(first: range, second: range) -> bool:
    """Return whether both took part in one collective, or were between the same two."""
    is_one_place = (first.start, first.stop) == (second.start, second.stop)
    return is_one_place or (first.start < second.stop and second.start < first.stop)
