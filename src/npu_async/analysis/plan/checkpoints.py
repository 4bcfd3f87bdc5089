"""Says how often a planned job should checkpoint, over the ranges of what is not known exactly."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from npu_async.analysis.plan.interval import FailureModel, Interval
from npu_async.analysis.plan.whole_job import CheckpointSize
from npu_async.settings import failures
from npu_async.settings.failures import ClusterFigures

_DAY = 86_400


class Ranged(NamedTuple):
    """A figure for the likeliest inputs, and its extremes over their ranges."""

    value: float
    low: float
    high: float


class Schedule(NamedTuple):
    """The best interval, and what it leaves of the job's time."""

    steps: Ranged
    seconds: Ranged
    useful_share: Ranged


@dataclass(frozen=True)
class Advice:
    """How often to checkpoint, and all that this rests on. Times are seconds."""

    given: ClusterFigures
    size: CheckpointSize | None  # as it was found, also if the user has given another
    nbytes: Ranged
    failure_rate: Ranged  # in 1,000 device-days
    write_bytes_per_second: Ranged
    hang_timeout: float | None  # None if no timer would find a hang, so that hangs are left out
    likeliest: FailureModel
    load: float
    restarting: Schedule
    in_place: Schedule


def advise(
    step: Ranged,
    devices: int,
    size: CheckpointSize | None,
    hang_timeout: float | None,
    given: ClusterFigures,
) -> Advice | None:
    """Return the advice, or None if the checkpoint's size is neither found nor given."""
    if given.checkpoint_size is not None:
        stated = round(given.checkpoint_size * failures.GIGABYTE)
        nbytes = Ranged(stated, stated, stated)
    elif size is not None:
        nbytes = Ranged(size.total, size.least, size.total)
    else:
        return None
    rate, factor = given.failures_per_1000_device_days, failures.FAILURE_RATE_FACTOR
    rates = Ranged(rate, rate / factor, rate * factor)
    detect = failures.DETECT_SECONDS
    if hang_timeout is not None:
        detect += failures.SHARE_OF_HANGS * max(0, hang_timeout - detect)
    slowest, fastest = given.storage_factors(devices)
    write, read = given.write_bytes_per_second, given.read_bytes_per_second
    likeliest = step.value, nbytes.value, rate, 1.0
    corners = itertools.product(step[1:], nbytes[1:], rates[1:], (slowest, fastest))
    models = [
        FailureModel(
            step=seconds,
            save=saved / (write * speed),
            between_failures=1000 * _DAY / (per_1000_days * devices),
            detect=detect,
            restart=given.seconds_until_load + saved / (read * speed),
        )
        for seconds, saved, per_1000_days, speed in (likeliest, *corners)
    ]
    return Advice(
        given=given,
        size=size,
        nbytes=nbytes,
        failure_rate=rates,
        write_bytes_per_second=Ranged(write, write * slowest, write * fastest),
        hang_timeout=hang_timeout,
        likeliest=models[0],
        load=nbytes.value / read,
        restarting=_schedule(models),
        in_place=_schedule([_repairing(model) for model in models]),
    )


def _repairing(model: FailureModel) -> FailureModel:
    repair = failures.HANDLE_SECONDS + model.step
    return replace(model, repair=repair, repaired_share=failures.SHARE_REPAIRED_IN_PLACE)


def _schedule(models: Sequence[FailureModel]) -> Schedule:
    """Return the first model's best interval, with the extremes of all the models'."""
    best: list[Interval] = [model.best_interval() for model in models]
    return Schedule(*(Ranged(row[0], min(row), max(row)) for row in zip(*best, strict=True)))
