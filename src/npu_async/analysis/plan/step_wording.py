"""Puts the prediction of a step into text, and into the fields of a plan's JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from npu_async.events.ranks import ranks_named
from npu_async.settings.limits import SECOND
from npu_async.settings.rates import calibration_in_words
from npu_async.timing.accuracy import Accuracy
from npu_async.timing.prediction import NoPrediction, Prediction
from npu_async.timing.shares import RankStep, shares_of

_MAX_RANK_LINES = 16
_WORTH_A_WORD = 0.01  # of the step
_UNSEEN = (
    "The job's own sleeps, data loading, gloo calls, other threads and ops on the CPU take no time "
    "in this, but for an optimizer's."
)
_POLLS = (
    "The job polls its events or works. Each poll that succeeded counts as a wait, and what the "
    "job does meanwhile may differ from run to run."
)


def time_in_words(seconds: float) -> str:
    """Write a predicted time to three digits, which is more than it is good for."""
    if seconds >= 0.9995:
        return f"{seconds:,.0f} s" if seconds >= 99.95 else f"{seconds:#.3g} s"
    return f"{round(seconds * 1e3, 3):.3g} ms"


def fields_of_step(prediction: Prediction | NoPrediction) -> dict[str, Any]:
    """Return the step's part of what `--json` prints."""
    if isinstance(prediction, NoPrediction):
        unknown = dict.fromkeys(("step_seconds", "step_seconds_range", "shares", "step_error"))
        return {**unknown, "step_problem": prediction.problem}
    step = prediction.step
    return {
        "step_seconds": step.seconds,
        "step_seconds_range": list(prediction.seconds_range),
        "shares": step.shares._asdict(),
        "step_error": prediction.accuracy.worst,
        "healthy_step_seconds": prediction.healthy_step.seconds,
        "step_ranks": list(map(fields_of_rank, step.ranks)),
        "calibration": msgspec.to_builtins(prediction.settings.calibration),
        "step_notes": list(notes_on_step(prediction)),
    }


def fields_of_rank(rank: RankStep) -> dict[str, Any]:
    return {
        "rank": rank.rank,
        "step_seconds": rank.duration_ns / SECOND,
        "shares": shares_of([rank])._asdict(),
        "waiting_seconds": rank.waiting_ns / SECOND,
        "hidden_communication_seconds": rank.hidden_ns / SECOND,
    }


def lines_of_step(prediction: Prediction | NoPrediction) -> list[str]:
    """Return the step as text."""
    if isinstance(prediction, NoPrediction):
        return [f"Step: no prediction, since {prediction.problem}."]
    table, ranks = _table(prediction.step.typical), _rank_lines(prediction.step.ranks)
    slowed = _slowdown_lines(prediction) if prediction.slowdowns else []
    return [headline_of_step(prediction), *table, "", *slowed, *ranks, *notes_on_step(prediction)]


def headline_of_step(prediction: Prediction) -> str:
    low, high = map(time_in_words, prediction.seconds_range)
    seconds, chip = time_in_words(prediction.step.seconds), prediction.settings.chip
    return f"Step: {seconds} predicted on {chip}, between {low} and {high}."


def one_line_of_step(prediction: Prediction) -> str:
    """Return all that `run` says of the step."""
    low, high = map(time_in_words, prediction.seconds_range)
    which, without = "a healthy step", ""
    if prediction.slowdowns:
        which = f"with {_slowdowns_in_words(prediction)} a step"
        without = f", and {time_in_words(prediction.healthy_step.seconds)} without"
    return (
        f"{which} is predicted to take {time_in_words(prediction.step.seconds)} "
        f"({low} to {high}, by the model's error of up to {prediction.accuracy.worst:.0%}){without}"
        f"; {shares_in_words(prediction.step.typical)}"
    )


def shares_in_words(ranks: Sequence[RankStep]) -> str:
    compute, communication, idle = shares_of(ranks)
    return f"{compute:.0%} compute, {communication:.0%} exposed communication, {idle:.0%} idle"


def notes_on_step(prediction: Prediction) -> Iterator[str]:
    """Yield what the prediction rests on, and what it leaves out."""
    yield _error_in_words(prediction.accuracy)
    if calibration := prediction.settings.calibration:
        yield f"Your {calibration_in_words(calibration)}. The error with a profile is not measured."
    transfers = {label for rank in prediction.step.ranks for label in rank.transfers}
    unmeasured = []
    if any(label.crosses_servers for label in transfers):
        unmeasured.append("collective between servers")
    if any(label.is_all_to_all for label in transfers):
        unmeasured.append("all-to-all")
    if unmeasured:
        yield (
            f"No {' and no '.join(unmeasured)} has been measured, and this job has such, "
            "so its error may be larger."
        )
    yield _UNSEEN
    if prediction.has_polled:
        yield _POLLS


def _error_in_words(accuracy: Accuracy) -> str:
    return (
        f"The steps of {accuracy.runs} published runs of {accuracy.kind} are predicted within "
        f"{accuracy.median:.0%} in the median, and {accuracy.worst:.0%} at worst. "
        "The model was fitted to them."
    )


def _slowdowns_in_words(prediction: Prediction) -> str:
    return " and ".join(map(str, prediction.slowdowns))


def _slowdown_lines(prediction: Prediction) -> list[str]:
    """Return the lines on what the slow ranks and links do to the step, and to whom."""
    step, healthy = prediction.step, prediction.healthy_step
    changes: dict[str, list[int]] = {}
    for slowed, before in zip(step.ranks, healthy.ranks, strict=True):
        growth = {
            "compute": slowed.compute_ns - before.compute_ns,
            "exposed communication": slowed.communication_ns - before.communication_ns,
            "waiting for other ranks": slowed.waiting_ns - before.waiting_ns,
        }
        words = [
            f"{time_in_words(added / SECOND)} more {what}"
            for what, added in growth.items()
            if added >= _WORTH_A_WORD * slowed.duration_ns
        ]
        if words:
            changes.setdefault(", ".join(words), []).append(slowed.rank)
    return [
        f"That is with {_slowdowns_in_words(prediction)}, and {step.seconds / healthy.seconds:.2f} "
        f"times the healthy step of {time_in_words(healthy.seconds)}.",
        *(f"  {line}" for line in _lines_by_ranks(changes)),
    ]


def _table(ranks: Sequence[RankStep]) -> list[str]:
    """Return the lines that divide these ranks' mean step."""
    total = sum(rank.duration_ns for rank in ranks)

    def mean(nanoseconds: int) -> str:
        return time_in_words(nanoseconds / len(ranks) / SECOND)

    def row(nanoseconds: int, what: str) -> str:
        return f"{mean(nanoseconds):>12}  {nanoseconds / total:4.0%}  {what}"

    hidden = sum(rank.hidden_ns for rank in ranks)
    behind = f"; {mean(hidden)} more is hidden behind compute" if hidden else ""
    return [
        row(sum(rank.compute_ns for rank in ranks), "compute"),
        row(sum(rank.communication_ns for rank in ranks), f"exposed communication{behind}"),
        row(sum(rank.waiting_ns for rank in ranks), "idle, waiting for other ranks"),
        row(sum(rank.starved_ns for rank in ranks), "idle, waiting for the host"),
    ]


def _rank_lines(ranks: Sequence[RankStep]) -> list[str]:
    """Return a line for each set of ranks whose shares read the same, if there are several sets."""
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        alike.setdefault(shares_in_words([rank]), []).append(rank.rank)
    return _lines_by_ranks(alike) if len(alike) > 1 else []


def _lines_by_ranks(ranks: dict[str, list[int]]) -> list[str]:
    """Return a line for each text, with the ranks of which it is true."""
    lines = [f"{ranks_named(who).capitalize()}: {text}." for text, who in ranks.items()]
    if len(lines) > _MAX_RANK_LINES:
        lines[_MAX_RANK_LINES:] = ["--json lists the other ranks."]
    return lines
