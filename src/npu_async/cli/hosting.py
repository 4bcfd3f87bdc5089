"""Hosts one run of a program, of either front door, and judges it."""

import shutil
from dataclasses import replace
from pathlib import Path

from npu_async.analysis.explain import Explainer
from npu_async.analysis.explain.result import is_corrupted
from npu_async.cli.render import printable
from npu_async.cli.summary import Summary, summarise
from npu_async.dropin.job.connection import Address
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.launcher.run import Launch, host_job
from npu_async.events.derived import WorkEnded
from npu_async.events.inputs import RunClose
from npu_async.events.log import EventLog
from npu_async.events.reader import LogReader
from npu_async.faults.trial import Trial

WRONG_RESULT = 5
RACE = 4


def host(
    launch: Launch, spec: JobSpec, address: Address | None, expected_result: str | None
) -> Summary:
    explainer = Explainer()
    with Trial.temporary() as trial:
        # A command such as pytest may open many clusters, none of which the faults are meant for.
        faults = spec.faults if launch.program.is_script or expected_result else None
        trial.begin(faults, spec.settings.check_races, bool(expected_result))
        outcome = host_job(replace(launch, scratch=trial.folder), spec, address, explainer.feed)
        log, works = EventLog(outcome.events), outcome.completed_works
        status = outcome.status
        if has_own_cluster(trial) and not log.find("process.start"):
            explainer = Explainer()
            log, works = _read(trial.cluster_log, explainer)
            explainer.feed(RunClose(status, t_ns=log[-1].t_ns))
            status = 0 if status == 1 and explainer.has_races else status  # the cluster raised them
            if spec.log is not None:
                shutil.copyfile(trial.cluster_log, spec.log)
        result = trial.result()
    explanation = explainer.finish()
    is_wrong = not outcome.status and expected_result not in (None, result)
    status = status or RACE * explainer.has_races
    status = status or WRONG_RESULT * (is_wrong or is_corrupted(explanation))
    summary = summarise(log, works, status, spec.log, explanation)
    told = [f"the result is {result}, but the scenario expects {expected_result}"] * is_wrong
    if status and (explanation.culprits or explanation.advice):
        told += map(printable, explanation.lines(short=True))
    summary.lines[-1:-1] = told
    return summary


def has_own_cluster(trial: Trial) -> bool:
    return trial.cluster_log.exists() and trial.cluster_log.stat().st_size > 0


def _read(path: Path, explainer: Explainer) -> tuple[EventLog, int]:
    """The events that are not routine, and how many works completed."""
    notable, works = [], 0
    for event in LogReader(path):
        explainer.feed(event)
        works += isinstance(event, WorkEnded) and event.state == "completed"
        notable += [] if event._routine else [event]
    return EventLog(notable), works
