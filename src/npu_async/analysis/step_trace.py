"""The predicted step as records of a trace, in processes of its own beside the run's."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from npu_async.analysis.plan.step_wording import fields_of_rank, headline_of_step, notes_on_step
from npu_async.analysis.predicted_step import lanes_of, title_of
from npu_async.timing.prediction import Prediction
from npu_async.timing.timeline import Span

MAX_SLICES = 200_000  # Beyond so many, neighbouring spans share a slice.


class Slice(NamedTuple):
    """A span of predicted time on one of a rank's tracks."""

    rank: int
    track: str
    name: str
    category: str
    start_ns: int
    end_ns: int
    fields: dict[str, Any]


def slices_of(prediction: Prediction) -> Iterator[Slice]:
    """Yield the step's slices. Their time counts from when the first host begins the step."""
    ranks = prediction.step.ranks
    origin = min(rank.on_host[0] for rank in ranks)
    count = sum(len(spans) for rank in ranks for _, spans in lanes_of(rank))
    per_slice = max(1, math.ceil(count / MAX_SLICES))
    about = {"job": headline_of_step(prediction), "notes": " ".join(notes_on_step(prediction))}
    for rank in ranks:
        start, end = (time - origin for time in rank.on_device)
        fields = fields_of_rank(rank) | about
        yield Slice(rank.rank, "step", "predicted step", "step", start, end, fields)
        for lane, spans in lanes_of(rank):
            track = title_of(lane, spans)
            if len({other.device for other in rank.timeline if other.kind != "host"}) > 1:
                track += "" if lane.kind == "host" else f" of npu:{lane.device}"
            for first in range(0, len(spans), per_slice):
                yield _slice(rank.rank, track, spans[first : first + per_slice], origin)


def _slice(rank: int, track: str, spans: list[Span], origin: int) -> Slice:
    """Return one slice for these neighbours, which is named after the longest of them."""
    label = max(spans, key=lambda span: span.end - span.start).label
    named = {"group": label.group, "source": label.source}
    fields: dict[str, Any] = {key: value for key, value in named.items() if value is not None}
    name = label.title
    if len(spans) > 1:
        name += f" and {len(spans) - 1} more"
        fields["covered_ns"] = sum(end - start for start, end, _ in spans)
    start, end = spans[0].start - origin, spans[-1].end - origin
    return Slice(rank, track, name, label.activity, start, end, fields)
