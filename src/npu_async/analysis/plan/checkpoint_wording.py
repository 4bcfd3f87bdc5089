"""Puts the advice on checkpoints into text, and into the fields of its JSON."""

from collections.abc import Callable, Iterator
from typing import Any

from npu_async.analysis.plan.checkpoints import Advice, Ranged, Schedule
from npu_async.settings import failures

_SIZES = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
_TIMES = (("days", 86_400, 2), ("h", 3600, 3), ("min", 60, 2))  # Each is used from so many on.


def checkpoint_fields(advice: Advice) -> dict[str, Any]:
    """Return the `checkpoint` of the JSON. Sizes are bytes, and times are seconds."""
    model, size = advice.likeliest, advice.size
    return {
        **_ranged("bytes", advice.nbytes),
        "weight_bytes": size and size.weights,
        "optimizer_bytes": size and size.optimizer,
        **_schedule_fields(advice.restarting),
        "in_place": {
            **_schedule_fields(advice.in_place),
            "has_replica": size and size.has_replica,
            "share_of_failures": failures.SHARE_REPAIRED_IN_PLACE,
        },
        **_ranged("failure_rate", advice.failure_rate),
        "seconds_between_failures": model.between_failures,
        **_ranged("save_bytes_per_second", advice.write_bytes_per_second),
        "save_seconds": model.save,
        "detect_seconds": model.detect,
        "hang_timeout_seconds": advice.hang_timeout,
        "restart_seconds": advice.given.seconds_until_load,
        "load_seconds": advice.load,
        "assumptions": list(_assumptions(advice)),
    }


def checkpoint_lines(advice: Advice) -> list[str]:
    """Return the advice as text."""
    model, size = advice.likeliest, advice.size
    in_place = f"With in-place recovery, {_schedule_words(advice.in_place)}."
    if size is not None and not size.has_replica:
        in_place += " That needs a replica of all its state, which this job lacks."
    lines = [
        f"Checkpoint {_schedule_words(advice.restarting)}.",
        in_place,
        f"A checkpoint has {_size_words(advice)}. It takes {_time(model.save)} to save, and the "
        f"job fails every {_time(model.between_failures)} on average.",
    ]
    if model.save + model.restart >= model.between_failures:
        lines.append(
            "A restart and a save take longer than that, so the job would hardly advance at any "
            "interval: it needs faster storage or a faster restart."
        )
    return [*lines, *_assumptions(advice)]


def _ranged(name: str, figure: Ranged) -> dict[str, Any]:
    return {name: figure.value, f"{name}_range": [figure.low, figure.high]}


def _schedule_fields(schedule: Schedule) -> dict[str, Any]:
    return {
        **_ranged("interval_steps", schedule.steps),
        **_ranged("interval_seconds", schedule.seconds),
        **_ranged("useful_share", schedule.useful_share),
    }


def _schedule_words(schedule: Schedule) -> str:
    unit = "step" if schedule.steps.value == 1 else "steps"
    steps = with_range(schedule.steps, "{:,.0f}".format, f" {unit}")
    useful = with_range(schedule.useful_share, _percent)
    return (
        f"every {steps}, or {with_range(schedule.seconds, _time)}: {useful} of the time is useful"
    )


def with_range(figure: Ranged, write: Callable[[float], str], unit: str = "") -> str:
    """Write a figure, and then its range unless both ends read the same."""
    value, low, high = map(write, figure)
    return value + unit + ("" if low == high else f" ({low} to {high})")


def _size_words(advice: Advice) -> str:
    total, size = _size(advice.nbytes.value), advice.size
    if size is None or advice.given.checkpoint_size is not None:
        return f"{total}, as given"
    words = (
        f"{total}: {_size(size.weights)} of weights and {_size(size.optimizer)} of optimizer state"
    )
    if size.least < size.total:
        words += f", or as little as {_size(size.least)}, since some ranks may hold copies"
    return words


def _assumptions(advice: Advice) -> Iterator[str]:
    """Yield each input that the job has not shown, with where it is from."""
    given, rate = advice.given, advice.failure_rate
    origin = "as given" if given.failure_rate else "from Llama 3's GPU cluster"
    yield (
        f"No accuracy was measured for these. They take {rate.value:g} failures in 1,000 "
        f"device-days, {origin}, and assume {rate.low:g} to {rate.high:g} for the ranges."
    )
    write, slowest, fastest = (speed / failures.GIGABYTE for speed in advice.write_bytes_per_second)
    read = given.read_bytes_per_second / failures.GIGABYTE
    storage = f"{write:g} GB/s to save, {read:g} to load"
    restart = f"{given.seconds_until_load:g} s to restart"
    from_guide = [
        f"{failures.DETECT_SECONDS:g} s to detect",
        f"{failures.HANDLE_SECONDS:g} s to repair",
    ]
    from_user: list[str] = []
    (from_guide if given.restart_seconds is None else from_user).append(restart)
    (from_guide if given.storage_bandwidth is None else from_user).append(storage)
    text = f"From {failures.GUIDE}, for {failures.GUIDE_DEVICES} devices: {', '.join(from_guide)}."
    if slowest < fastest:
        text += f" The ranges assume {slowest:g} to {fastest:g} GB/s to save."
    yield text + (f" As given: {', '.join(from_user)}." if from_user else "")
    hangs = "hangs are left out, as no HCCL timeout would end one"
    if advice.hang_timeout is not None:
        hangs = (
            f"{failures.SHARE_OF_HANGS:.0%} of failures are hangs, which last for the job's "
            f"timeout of {advice.hang_timeout:,.0f} s"
        )
    repairs = f"in-place recovery repairs {failures.SHARE_REPAIRED_IN_PLACE:.0%}"
    yield f"Assumed: a save stops the training; {hangs}; {repairs}."


def _percent(share: float) -> str:
    """Write a share with enough digits that it never reads as all of the time."""
    if share > 0.9999:
        return "over 99.99%"
    return f"{share:.2%}" if share > 0.999 else f"{share:.1%}"


def _size(nbytes: float) -> str:
    for unit, size in _SIZES:
        if nbytes >= size:
            return f"{nbytes / size:,.1f} {unit}"
    return f"{nbytes:.0f} bytes"


def _time(seconds: float) -> str:
    for unit, length, least in _TIMES:
        if seconds >= least * length:
            count = seconds / length
            return f"{count:,.0f} {unit}" if count >= 10 else f"{count:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
