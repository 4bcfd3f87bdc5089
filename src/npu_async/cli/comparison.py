"""`run --compare`: the fault-free run that goes first."""

from npu_async.analysis.explore.ran import check_fault_free
from npu_async.cli.sweep.target import Target
from npu_async.cli.sweep.trials import Trials
from npu_async.errors import InputError, say
from npu_async.faults.result import Result


def fault_free_result(target: Target, timeout: float | None, seed: int) -> Result:
    """Run the program with no fault, and return its result. Its output shows only if it fails."""
    say("running the program with no fault first, for --compare")
    trials = Trials(target, jobs=1, seed=seed)
    trials.timeout_afresh = timeout
    [(_, ran)] = trials.run_afresh([()])
    check_fault_free(ran)
    if ran.result.expected is None:
        raise InputError(
            "--compare has nothing to compare: the program ended with no module or optimizer, "
            "and read no result from a device"
        )
    return ran.result
