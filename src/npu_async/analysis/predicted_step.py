"""The predicted step of a log, as the report and the trace both show it."""

from collections.abc import Iterator

from npu_async.events.base import Event
from npu_async.timing.prediction import NoPrediction, Prediction
from npu_async.timing.recording import Recorder
from npu_async.timing.shares import RankStep
from npu_async.timing.timeline import Lane, Span

_MOST_CALLS = 2_000_000  # of each process, since a run may go on long after its second step
_KINDS = ("host", "compute", "communication")


class StepFinder:
    """Is fed a log's events, and then predicts its step if the job ran by shapes."""

    def __init__(self) -> None:
        self._recorder = Recorder(_MOST_CALLS)

    def feed(self, event: Event) -> None:
        self._recorder.feed(event)

    def prediction(self) -> Prediction | NoPrediction | None:
        """Return the prediction. Only a plan, which was asked for one, says why it has none."""
        recording = self._recorder.recording
        if not recording.settings.shapes_only:
            return None
        from npu_async.timing.step import predict_step  # It imports torch.

        found = predict_step(recording)
        return found if isinstance(found, Prediction) or recording.settings.is_a_plan else None


def lanes_of(rank: RankStep) -> Iterator[tuple[Lane, list[Span]]]:
    """Yield a rank's lanes with the spans of its step: the host, then kernels, then works."""
    for lane in sorted(rank.timeline, key=lambda lane: (_KINDS.index(lane.kind), lane)):
        period = rank.on_host if lane.kind == "host" else rank.on_device
        if spans := list(rank.timeline[lane].within(*period)):
            yield lane, spans


def title_of(lane: Lane, spans: list[Span]) -> str:
    """Name a lane. A stream of works is known by its groups."""
    if lane.kind == "host":
        return "host"
    if lane.kind == "compute":
        return f"compute, stream {lane.stream}"
    groups = dict.fromkeys(str(span.label.group) for span in spans)
    return f"group {', '.join(groups)}, stream {lane.stream}"
