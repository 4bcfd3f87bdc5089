"""What follows from a plan's step for the whole job: its throughput and how often to checkpoint."""

from dataclasses import dataclass
from typing import Any

from npu_async.analysis.plan.answer import Answer
from npu_async.analysis.plan.checkpoint_wording import (
    checkpoint_fields,
    checkpoint_lines,
    with_range,
)
from npu_async.analysis.plan.checkpoints import Advice, Ranged, advise
from npu_async.analysis.plan.whole_job import GlobalBatch, checkpoint_size, global_batch, members_of
from npu_async.settings.failures import ClusterFigures
from npu_async.settings.limits import SECOND
from npu_async.timing.prediction import NoPrediction, Prediction

_NO_BATCH = (
    "The job's calls do not show how many tokens or samples a step has; "
    "divide its global batch by the step."
)
_NO_SIZE = "The checkpoint's size was not found; give --checkpoint-size to get an interval."


@dataclass(frozen=True)
class Outlook:
    devices: int
    batch: GlobalBatch
    step: Ranged | None  # seconds
    advice: Advice | None

    def per_second(self, count: int | None) -> Ranged | None:
        """Return the rate of something that each step has so many of."""
        if count is None or self.step is None:
            return None
        return Ranged(count / self.step.value, count / self.step.high, count / self.step.low)


def outlook_of(
    answer: Answer, prediction: Prediction | NoPrediction, given: ClusterFigures
) -> Outlook:
    fold = answer.settings.fold
    devices = len(answer.ranks) if fold is None else fold.world_size
    trainings = {rank.rank: rank.report.training for rank in answer.ranks}
    members = members_of(trainings, fold)
    batch = global_batch(members)
    if isinstance(prediction, NoPrediction):
        return Outlook(devices, batch, None, None)
    step = Ranged(prediction.step.seconds, *prediction.seconds_range)
    timeouts = [training.hang_timeout_ns for training in trainings.values() if training]
    longest = max(filter(None, timeouts), default=None)
    hang_timeout = None if longest is None else longest / SECOND
    advice = advise(step, devices, checkpoint_size(members), hang_timeout, given)
    return Outlook(devices, batch, step, advice)


def fields_of_outlook(outlook: Outlook) -> dict[str, Any]:
    """Return the outlook's part of what `--json` prints. Each field is None if it is not known."""
    fields: dict[str, Any] = {}
    for unit, count in (("tokens", outlook.batch.tokens), ("samples", outlook.batch.samples)):
        rate = outlook.per_second(count)
        fields[f"{unit}_per_step"] = count
        fields[f"{unit}_per_second"] = rate and rate.value
        fields[f"{unit}_per_second_range"] = rate and [rate.low, rate.high]
    return fields | {"checkpoint": outlook.advice and checkpoint_fields(outlook.advice)}


def lines_of_outlook(outlook: Outlook) -> list[str]:
    """Return the outlook as paragraphs that follow the step's, or nothing if there is no step."""
    if outlook.step is None:
        return []
    advice = [_NO_SIZE] if outlook.advice is None else checkpoint_lines(outlook.advice)
    return ["", _throughput_line(outlook), "", *advice]


def _throughput_line(outlook: Outlook) -> str:
    """Say how many tokens, or else samples, the job trains on in a second."""
    tokens, samples = outlook.batch.tokens, outlook.batch.samples
    unit, count = ("samples", samples) if tokens is None else ("tokens", tokens)
    if (rate := outlook.per_second(count)) is None:
        return _NO_BATCH
    whole = with_range(rate, _rounded, f" {unit} a second")
    each = f", or {_rounded(rate.value / outlook.devices)} a device" if outlook.devices > 1 else ""
    rows = f" in {samples:,} sample{'' if samples == 1 else 's'}" if tokens and samples else ""
    return f"Throughput: {whole}{each}. A step has {count:,} {unit}{rows}."


def _rounded(rate: float) -> str:
    """Write a rate to three digits, as the step is."""
    return f"{float(f'{rate:.3g}'):,.0f}" if rate >= 100 else f"{rate:.3g}"
