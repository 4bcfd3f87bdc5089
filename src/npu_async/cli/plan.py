"""What `npu-async plan` ends with. Its options are in `plan_options.py`."""

import os

from npu_async.analysis.explain.result import Explanation
from npu_async.analysis.plan.answer import Answer, Planner
from npu_async.analysis.plan.outlook import outlook_of
from npu_async.analysis.plan.outlook_wording import fields_of_outlook, lines_of_outlook
from npu_async.analysis.plan.step_wording import fields_of_step, lines_of_step
from npu_async.analysis.plan.wording import fields_of, lines_of
from npu_async.cli.step import predicted_step
from npu_async.cli.summary import Summary
from npu_async.settings.failures import ClusterFigures
from npu_async.timing.recording import JobRecording

NAME = "plan"
HELP = "Run two steps by shapes, and say whether the job fits its devices. Exit 1 if it does not."
DOES_NOT_FIT = 1
NO_ANSWER = 6
_NO_PEAKS: dict[str, object] = {
    "fits": None,
    "peak_allocated": None,
    "peak_reserved": None,
    "ranks": [],
    "step_seconds": None,
    "tokens_per_step": None,
    "tokens_per_second": None,
    "samples_per_second": None,
    "checkpoint": None,
}


def silence_cleaning() -> None:
    """Keep multiprocessing from warning of what it removes after the processes that are killed."""
    filters = (os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker:UserWarning")
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def conclude(
    planner: Planner,
    recording: JobRecording,
    explanation: Explanation,
    ran: Summary,
    cluster: ClusterFigures,
) -> Summary:
    """Return the answer, or why there is none. `ran` is what `run` would have ended with."""
    answer = planner.answer(explanation.verdict, explanation.recovered)
    lines = ran.lines[:-1]  # The last has the status of `run`.
    if isinstance(answer, Answer):
        status = DOES_NOT_FIT if answer.worst.fits == "no" else 0
        step = predicted_step(recording)
        outlook = outlook_of(answer, step, cluster)
        fields = fields_of(answer) | fields_of_step(step) | fields_of_outlook(outlook)
        text = [*lines_of(answer), "", *lines_of_step(step)]
        if answer.worst.fits != "no":
            text += lines_of_outlook(outlook)
        return Summary(status, lines, fields | {"status": status}, text)
    if not ran.status and explanation.findings:
        lines += explanation.lines(short=True)
    fields = {**_NO_PEAKS, "problem": answer.problem, "status": NO_ANSWER}
    return Summary(NO_ANSWER, [*lines, f"no answer: {answer.problem}"], fields)
