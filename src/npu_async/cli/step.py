"""Adds the predicted step to what `run --shapes-only` ends with."""

from npu_async.analysis.plan.step_wording import fields_of_step, one_line_of_step
from npu_async.cli.summary import Summary
from npu_async.timing.prediction import Prediction
from npu_async.timing.recording import Recording
from npu_async.timing.step import predict_step

# Of each process. A job whose two steps take more is left to `plan`, which is run for the answer.
MOST_CALLS_OF_A_RUN = 100_000


def with_the_step(summary: Summary, recording: Recording) -> Summary:
    """Return the summary with a line for the step, if the job has made two healthy ones."""
    prediction = predict_step(recording)
    if not isinstance(prediction, Prediction):
        return summary
    *lines, last = summary.lines
    lines += [one_line_of_step(prediction), last]
    return summary._replace(lines=lines, fields=summary.fields | fields_of_step(prediction))
