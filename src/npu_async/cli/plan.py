"""What `npu-async plan` ends with. It takes its options from `run`."""

import os

from npu_async.analysis.explain.result import Explanation
from npu_async.analysis.plan.answer import Answer, Planner
from npu_async.analysis.plan.step_wording import fields_of_step, lines_of_step
from npu_async.analysis.plan.wording import fields_of, lines_of
from npu_async.cli.summary import Summary
from npu_async.timing.recording import Recording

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
}


def silence_cleaning() -> None:
    """Keep multiprocessing from warning of what it removes after the processes that are killed."""
    filters = (os.environ.get("PYTHONWARNINGS"), "ignore:resource_tracker:UserWarning")
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, filters))


def conclude(
    planner: Planner, recording: Recording, explanation: Explanation, ran: Summary
) -> Summary:
    """Return the answer, or why there is none. `ran` is what `run` would have ended with."""
    answer = planner.answer(explanation.verdict, explanation.recovered)
    lines = ran.lines[:-1]  # The last has the status of `run`.
    if isinstance(answer, Answer):
        status = DOES_NOT_FIT if answer.worst.fits == "no" else 0
        from npu_async.timing.step import predict_step  # It imports torch.

        step = predict_step(recording)
        fields = fields_of(answer) | fields_of_step(step) | {"status": status}
        return Summary(status, lines, fields, [*lines_of(answer), "", *lines_of_step(step)])
    if not ran.status and explanation.findings:
        lines += explanation.lines(short=True)
    fields = {**_NO_PEAKS, "problem": answer.problem, "status": NO_ANSWER}
    return Summary(NO_ANSWER, [*lines, f"no answer: {answer.problem}"], fields)
