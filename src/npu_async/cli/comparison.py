"""`run --compare`: the fault-free run that goes first."""

from npu_async.cli.render import printable
from npu_async.cli.sweep.target import Target
from npu_async.cli.sweep.trials import Trials
from npu_async.errors import InputError, say
from npu_async.faults.result import Result


def fault_free_result(target: Target, timeout: float | None) -> Result:
    """The run's output is shown only if it fails."""
    say("running the program with no fault first, for --compare")
    trials = Trials(target, jobs=1)
    trials.timeout = timeout
    [(_, ran)] = trials.run([()])
    if ran.status:
        text = printable(ran.output)
        raise InputError(f"with no fault the program exits with {ran.status}:\n{text}")
    if ran.result.expected is None:
        raise InputError(
            "--compare has nothing to compare: the program ended with no module or optimizer"
        )
    return ran.result
