"""Predicts the step once a job has ended, for `plan` and for `run --shapes-only`."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from npu_async.analysis.plan.step_wording import fields_of_step, one_line_of_step
from npu_async.cli.summary import Summary
from npu_async.dropin.launcher.progress import ProgressClock
from npu_async.errors import say
from npu_async.timing.prediction import NoPrediction, Prediction
from npu_async.timing.recording import JobRecording

# Of each process. A job whose two steps take more is left to `plan`, which is run for the answer.
MOST_CALLS_OF_A_RUN = 100_000
_CALLS_WORTH_A_LINE = 200_000
_USUAL_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}


def predicted_step(recording: JobRecording) -> Prediction | NoPrediction:
    """Return the prediction. That may take minutes, so Ctrl-C gives it up and keeps the rest."""
    from npu_async.timing.step import predict_step  # It imports torch.

    calls = sum(len(track.calls) for track in recording.tracks.values())
    if recording.settings.is_a_plan and calls >= _CALLS_WORTH_A_LINE:
        say(f"playing {calls:,} calls on virtual time, to predict the step")
    clock = ProgressClock()

    def on_progress(share: float) -> None:
        clock.write_if_due(lambda: f"played {share:.0%} of the calls, to predict the step")

    try:
        with _heeding_signals():
            return predict_step(recording, on_progress)
    except KeyboardInterrupt:
        return NoPrediction("it was interrupted")


@contextlib.contextmanager
def _heeding_signals() -> Iterator[None]:
    """Put back the usual handlers meanwhile. The launcher's own only end a job that is running."""
    before = {number: signal.getsignal(number) for number in _USUAL_HANDLERS}
    for number, handler in _USUAL_HANDLERS.items():
        if before[number] is not signal.SIG_IGN:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def with_the_step(summary: Summary, recording: JobRecording) -> Summary:
    """Return the summary with a line for the step. If there is none, only its fields say why."""
    prediction = predicted_step(recording)
    lines = [one_line_of_step(prediction)] if isinstance(prediction, Prediction) else []
    return summary.extended(lines, fields_of_step(prediction))
