"""Checks that after each restart or rollback the ranks go on from one state that the job had."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from msgspec.structs import replace

from npu_async.checks.damage.messages import DamageLeft
from npu_async.checks.state.history import History, Resumed, State
from npu_async.checks.state.matching import Match, Resuming, are_one_point, catches_up
from npu_async.checks.state.observations import Observation, Reading
from npu_async.events.checks import Checks, Damaged, Lost, Resume, check_of

# A program may take a step or two, to warm up, before it loads its checkpoint.
_WARM_UP_STEPS = 3
_MAX_REPORTED = 100
# The ranks train together, so a donor has been heard long before a rank has told this much.
_MAX_POSTPONED = 100


@dataclass
class _Rank:
    """Holds what the check knows of one rank's latest process."""

    attempt: int
    state: State
    faults_met: int  # how many had fired when it last resumed, or began
    is_resuming: bool = False
    is_new_process: bool = False
    has_ended: bool = False
    steps_since_resume: int | None = None
    step_at_fault: int = 0
    since_step: list[Observation] = field(default_factory=list)
    # Losses that count only once the optimizer steps, the generator is drawn from, or a copy of a
    # model is used.
    dormant: dict[Reading, Lost] = field(default_factory=dict)
    former: State | None = None  # the same step, as the job took it before the rollback
    damaged: Damaged | None = None
    # Observations that wait until the rank that it may have its state from has been heard.
    postponed: list[Observation] = field(default_factory=list)


class StateCheck:
    """Hears all of a job's ranks, each in the order of its own observations."""

    def __init__(self, unchecked: tuple[str, ...]) -> None:
        self._unchecked = unchecked
        self._history = History()
        self._ranks: dict[int, _Rank] = {}
        self._faults = 0
        self._files: list[Damaged] = []
        self._unfollowed: dict[str, None] = {}

    def note_fault(self) -> None:
        """Note that a fault has fired, after which a rank may roll back."""
        self._observe_postponed()
        self._faults += 1
        for rank in self._ranks.values():
            rank.step_at_fault = rank.state.step

    def begin_late(self, number: int, attempt: int, step: int) -> None:
        """Begin with a rank that was not watched until this step, and may roll back past it."""
        self._history.has_forgotten = True
        state = self._history.add(State(number, step, self._faults, self._faults, ()))
        self._ranks[number] = _Rank(attempt, state, self._faults)

    def forget(self, number: int) -> None:
        """Forget a rank that has died, and so has no final state."""
        self._ranks.pop(number, None)

    def note_exits(self, news: DamageLeft) -> None:
        """Note the files that damage has reached, and where it has left torch."""
        self._files = (self._files + news.files)[:_MAX_REPORTED]
        self._unfollowed |= dict.fromkeys(news.unfollowed)

    def see(self, number: int, attempt: int, news: Observation | DamageLeft) -> None:
        """Take in a rank's news. An observation of a process since replaced is dropped."""
        if isinstance(news, DamageLeft):
            self.note_exits(news)
        elif (rank := self._rank(number, attempt)).attempt == attempt:
            # A rank that restarts may go on from what the others have told.
            if news.moment == "restart" or len(rank.postponed) == _MAX_POSTPONED:
                self._observe_postponed()
            if rank.postponed or self._may_precede_donor(rank, news):
                rank.postponed.append(news)
            else:
                self._observe(rank, news)

    def conclude(self, has_ended_well: bool) -> Checks:
        """Return what the checks have found.

        A job that has failed has no final state. But its files stay, and if its ranks resumed from
        different steps, that may be why it failed.
        """
        self._observe_postponed()
        ranks = [self._ranks[number] for number in sorted(self._ranks)]
        if not has_ended_well:
            for rank in ranks:
                self._resume_at_forward(rank)
        resumes = _with_ranks_apart([resumed for rank in ranks for resumed in rank.state.resumes])
        if not has_ended_well:
            split = {resume.recovery for resume in resumes if resume.apart_from}
            ranks, resumes = [], [resume for resume in resumes if resume.recovery in split]
        final = [rank.damaged for rank in ranks if rank.damaged is not None]
        return Checks(
            len(ranks),
            () if "damage" in self._unchecked else (*self._files, *final),
            tuple(resumes),
            tuple(self._unfollowed)[:_MAX_REPORTED],
            self._unchecked,
        )

    def _rank(self, number: int, attempt: int) -> _Rank:
        """Return the record of a rank, and begin a new one if this is a new process."""
        rank = self._ranks.get(number)
        if rank is not None and attempt <= rank.attempt:
            return rank
        self._observe_postponed()
        if rank is None or rank.has_ended or not self._faults:  # it begins a job of its own
            first = self._history.add(State(number, 0, self._faults, self._faults, ()))
            new = _Rank(attempt, first, self._faults)
            new.is_resuming = new.is_new_process = rank is None and min(attempt, self._faults) > 0
        else:
            for other in self._ranks.values():  # one may have saved a step that this one lacks
                self._record_interval(other)
            new = _Rank(attempt, rank.state, rank.faults_met, is_resuming=True, is_new_process=True)
        self._ranks[number] = new
        return new

    def _may_precede_donor(self, rank: _Rank, observation: Observation) -> bool:
        """Return whether a rank resumes with new weights, while another has gone on training.

        It may have them from that one. Weights that change outside an optimizer's step are known
        only from the donor's next step, which runs beside this one.
        """
        if not rank.is_resuming or observation.moment not in ("step", "backward"):
            return False
        others = (other.state for other in self._ranks.values() if other is not rank)
        has_one_gone_on = any(
            state.is_trained_since(self._faults) and state.step > 0 for state in others
        )
        return has_one_gone_on and any(
            not any(self._history.that_had(reading.key, [reading.value]))
            for reading in observation.readings
            if reading.kind == "weights" and reading.is_needed and reading.value is not None
        )

    def _observe_postponed(self) -> None:
        for rank in self._ranks.values():
            postponed, rank.postponed = rank.postponed, []
            for observation in postponed:
                self._observe(rank, observation)

    def _observe(self, rank: _Rank, observation: Observation) -> None:
        """Record an observation, and at a step judge first whether the rank has resumed."""
        moment = observation.moment
        # Damage leaves the state only by a recovery, whatever that has put in its place.
        is_repaired = moment == "step" and rank.damaged is not None and observation.damaged is None
        if moment in ("step", "stepped", "backward", "end", "inference"):
            rank.damaged = observation.damaged
        if moment == "inference":
            return
        if moment == "stepped":
            self._history.record(self._advance(rank), observation)
            return
        rank.since_step.append(observation)
        if moment == "restart":
            self._record_interval(rank)
            rank.is_resuming, rank.since_step = True, []
        elif moment in ("step", "backward", "end"):
            if rank.is_resuming or is_repaired or self._has_rolled_back(rank, observation):
                self._resume(rank)
            else:
                self._compare_rates(rank, observation)
            self._wake_losses(rank, observation)
            self._record_interval(rank)
            rank.has_ended = moment == "end"
            if moment == "backward":
                self._advance(rank)

    def _record_interval(self, rank: _Rank) -> None:
        """Record what was seen since the last step, unless a recovery is in its middle."""
        if not rank.is_resuming:
            for observation in rank.since_step:
                self._history.record(rank.state, observation)
            rank.since_step = []

    def _advance(self, rank: _Rank) -> State:
        """Begin the state of the rank's next step, and return it."""
        old = rank.state
        new = self._history.add(
            State(old.rank, old.step + 1, rank.faults_met, self._faults, old.resumes)
        )
        rank.state = old.next = new
        rank.former = rank.former and rank.former.next
        if rank.steps_since_resume is not None:
            rank.steps_since_resume += 1
        return new

    def _has_rolled_back(self, rank: _Rank, observation: Observation) -> bool:
        """Return whether, after a fault, the weights have become those of another step."""
        steps = rank.steps_since_resume
        is_warming_up = steps is not None and steps <= _WARM_UP_STEPS
        if observation.moment == "end" or not (is_warming_up or rank.faults_met < self._faults):
            return False
        for reading in observation.readings:
            held = rank.state.values.get(reading.key, {}).values()
            is_changed = not any(reading.value in values for values in held)
            if reading.kind == "weights" and reading.is_needed and is_changed:
                steps_with_it = self._history.steps_open_to(rank.state, reading)
                is_from_before = (
                    is_warming_up or min(steps_with_it, default=0) <= rank.step_at_fault
                )
                is_later = rank.state.step in steps_with_it or observation.moment == "backward"
                if steps_with_it and is_from_before and not is_later:
                    return True
        return False

    def _resume_at_forward(self, rank: _Rank) -> None:
        """Place a rank that never got from its recovery to a step, by its first forward pass."""
        forwards = [seen for seen in rank.since_step if seen.moment == "forward"]
        if rank.is_resuming and forwards:
            rank.since_step = forwards[:1]
            self._resume(rank)

    def _resume(self, rank: _Rank) -> None:
        """Find the step that the rank goes on from, and note what it lacks of that state."""
        number = rank.state.rank
        resuming = Resuming(self._history, number, self._faults, rank.since_step)
        matches = resuming.best_matches(rank.state.step)
        best = matches[0]
        seeds = {state.last.seed for state in self._history.of_rank(number, 0) if state.last}
        is_unseeded = rank.is_new_process and resuming.last.progress.seed not in seeds
        is_afresh = is_unseeded and resuming.has_new_weights() and best.step == 0
        if is_afresh:  # from other random weights, which is as good a start as the first was
            weights = [part for part in resuming.parts.values() if part.kind == "weights"]
            best = Match(0, best.own, unknown=weights)
        is_placed = is_afresh or bool(best.restored_kinds)
        is_placed &= not (resuming.last.moment == "end" and best.unknown)
        fresh = resuming.fresh_weights(matches)
        lost = [(part, loss) for part, loss in best.lost + fresh if not self._is_meant(loss)]
        if not rank.is_new_process:
            lost = [(reading, _excusing_a_scaler(loss)) for reading, loss in lost]
        rank.dormant = {part: loss for part, loss in lost if loss.kind in ("optimizer", "random")}
        rank.dormant.update(resuming.stray_copies(best))
        traced, untraced = resuming.unread(best)
        untraced = [label for label in untraced if all(label != loss.label for _, loss in fresh)]
        # Without values, steps that differ may fit equally well.
        is_one_of_many = bool(traced or untraced) and len({match.step for match in matches}) > 1
        resume = Resume(
            number,
            resuming.last.t_ns,
            best.step if (is_placed and not is_one_of_many) or lost else None,
            tuple(loss for reading, loss in lost if reading not in rank.dormant),
            tuple(reading.label for reading in best.unknown if reading.aspect != "stamps"),
            recovery=self._faults,
            traced=tuple(traced),
            untraced=tuple(untraced),
        )
        origins = [state for match in matches if (state := _origin_of(match))] if is_placed else []
        origin = best.own or next(iter(origins), rank.state)
        earlier = origin.resumes if origin.rank == number else rank.state.resumes
        if untraced and best.step == 0 and "optimizer" in self._unchecked:
            origins = []  # A fresh optimizer was all that spoke for the start.
        resumes = (*earlier, Resumed(resume, origins, resuming.last.progress))
        rank.state = self._history.add(
            State(number, best.step, self._faults, self._faults, resumes, is_resumed=True)
        )
        rank.former = None if is_one_of_many else best.own
        rank.faults_met, rank.steps_since_resume = self._faults, 0
        rank.is_resuming = rank.is_new_process = False
        rank.since_step = [seen for seen in rank.since_step if seen.moment != "saved"]

    def _is_meant(self, loss: Lost) -> bool:
        """Return whether the job has asked for this kind of loss to be left unchecked."""
        return check_of(loss.kind) in self._unchecked

    def _wake_losses(self, rank: _Rank, observation: Observation) -> None:
        """Count each dormant loss whose part the program has now used."""
        latest = {(reading.key, reading.holder): reading for reading in observation.readings}
        for reading, loss in tuple(rank.dormant.items()):
            now = latest.get((reading.key, reading.holder), reading)
            has_changed = now.value != reading.value
            if loss.kind == "weights" and has_changed and self._is_a_copy(now, observation):
                del rank.dormant[reading]  # overwritten, so its lost weights were not needed
                continue
            if loss.kind == "weights" and has_changed and now.unknown and not now.is_updated:
                # Shapes cannot tell new random weights from a copy of a frozen or averaged model.
                del rank.dormant[reading]
                self._add_unjudged(rank, now.label)
                continue
            if loss.kind == "weights":
                is_used = now.is_needed
            elif loss.kind == "random":
                is_used = has_changed
            else:
                is_used = reading.shapes == observation.stepping
            if is_used:
                del rank.dormant[reading]
                self._add_loss(rank, loss)

    def _is_a_copy(self, reading: Reading, observation: Observation) -> bool:
        """Return whether another holder has the reading's value, or the job has had it before."""
        if reading.unknown:
            return reading.is_stamped
        twins = (twin for twin in observation.readings if twin.key == reading.key)
        values = [twin.value for twin in twins if twin.holder != reading.holder]
        had = self._history.that_had(reading.key, [reading.value or 0])
        return reading.value in values or any(had)

    def _compare_rates(self, rank: _Rank, observation: Observation) -> None:
        """Note a lost schedule if a step that is taken again has another rate than it had."""
        rates = rank.former.rates if rank.former else {}
        for reading in observation.readings:
            is_stepping = reading.shapes == observation.stepping and reading.is_needed
            if is_stepping and rates.get(reading.key, reading.value) != reading.value:
                rank.former = None
                losses = rank.state.resumes[-1].resume.lost
                loss = Lost("schedule", f"the schedule of {reading.label}")
                if not self._is_meant(loss) and all(
                    old.kind not in ("lr", "schedule") for old in losses
                ):
                    self._add_loss(rank, loss)

    @staticmethod
    def _add_loss(rank: _Rank, loss: Lost) -> None:
        """Add a loss to the rank's latest resume."""
        resumed = rank.state.resumes[-1]
        resumed.resume = replace(resumed.resume, lost=(*resumed.resume.lost, loss))

    @staticmethod
    def _add_unjudged(rank: _Rank, label: str) -> None:
        """List a part as not checked in the rank's latest resume."""
        resumed = rank.state.resumes[-1]
        if label not in resumed.resume.untraced:
            resumed.resume = replace(resumed.resume, untraced=(*resumed.resume.untraced, label))


def _excusing_a_scaler(loss: Lost) -> Lost:
    """Let a scaler live through a rollback, since it has rightly adapted to the later steps."""
    return replace(loss, is_excused=True) if loss.kind == "scaler" else loss


def _origin_of(match: Match) -> State | None:
    """Return the state that a match goes on from: the rank's own, or one that it has parts of."""
    return match.own or next((state for state in match.donors if state.step == match.step), None)


def _with_ranks_apart(resumed: list[Resumed]) -> list[Resume]:
    """Return the resumes, each with the ranks that went on from a step that does not fit it.

    Each rank is compared with one rank for each other step of the same recovery.
    """
    recoveries: defaultdict[int, dict[int, Resumed]] = defaultdict(dict)
    for entry in resumed:
        recoveries[entry.resume.recovery][entry.resume.rank] = entry
    apart: defaultdict[Resumed, list[int]] = defaultdict(list)
    for ranks in recoveries.values():
        placed = [entry for entry in ranks.values() if entry.states]
        by_step = {entry.resume.step: entry for entry in reversed(placed)}
        for entry, other in itertools.product(placed, by_step.values()):
            if not _go_together(entry, other):
                apart[entry].append(other.resume.rank)
    return [replace(entry.resume, apart_from=tuple(apart[entry])) for entry in resumed]


def _go_together(first: Resumed, second: Resumed) -> bool:
    """Return whether two ranks can go on together from where they have resumed."""
    if any(are_one_point(one, other) for one in first.states for other in second.states):
        return True
    behind, ahead = sorted((first, second), key=lambda entry: entry.states[0].step)
    is_one_step_behind = behind.states[0].step + 1 == ahead.states[0].step
    return is_one_step_behind and catches_up(behind.progress, ahead.progress)
