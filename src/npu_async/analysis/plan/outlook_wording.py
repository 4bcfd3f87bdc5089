"""Puts a plan's throughput and its advice on checkpoints into text, and into fields of its JSON."""

from typing import Any

from npu_async.analysis.plan.checkpoint_wording import (
    checkpoint_fields,
    checkpoint_lines,
    with_range,
)
from npu_async.analysis.plan.outlook import Outlook

_NO_BATCH = (
    "The job's calls do not show how many tokens or samples a step has; "
    "divide its global batch by the step."
)
_NO_SIZE = "The checkpoint's size was not found; give --checkpoint-size to get an interval."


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
