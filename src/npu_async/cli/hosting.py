"""Hosts one run of a program, of either front door, and judges it."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec

from npu_async.analysis.explain import Explainer
from npu_async.analysis.explain.result import is_corrupted
from npu_async.analysis.explain.state import comparison_of
from npu_async.analysis.explore.ran import own_status
from npu_async.analysis.explore.search import DOWNLOADS_DIFFER, NEW_FOLDER
from npu_async.analysis.plan.answer import Planner
from npu_async.analysis.recovery_time.incidents import IncidentReader
from npu_async.analysis.recovery_time.prediction import recovery_times
from npu_async.analysis.recovery_time.wording import recovery_fields, recovery_lines
from npu_async.checks.flaws import WRONG_RESULT
from npu_async.cli.plan import conclude
from npu_async.cli.step import MOST_CALLS_OF_A_RUN, with_the_step
from npu_async.cli.summary import Summary, summarise
from npu_async.cli.sweep.placeholders import filled_in
from npu_async.dropin.job.connection import Address
from npu_async.dropin.job.spec import JobSpec
from npu_async.dropin.launcher.program import Program
from npu_async.dropin.launcher.run import Outcome, RunOptions, host_job, join_job, refolding
from npu_async.errors import InputError, say
from npu_async.events.base import Event
from npu_async.events.derived import WorkEnded
from npu_async.events.files import writing_log
from npu_async.events.inputs import RunClose
from npu_async.events.log import EventLog
from npu_async.events.reader import LogReader
from npu_async.events.roles import AsOneWorld
from npu_async.faults.result import Result
from npu_async.faults.trial import Plan, Trial, scratch_folder
from npu_async.settings.failures import ClusterFigures
from npu_async.timing.recording import Recorder

RACE = 4
_OTHER_MODE = (
    "the scenario's expected_result was not compared, as only one of the two runs went by shapes"
)
_CLUSTER_BY_SHAPES = (
    "the program opened a Cluster, which cannot run by shapes, so its results mean nothing; "
    "--shapes-only and plan are for torch_npu scripts"
)
_DOES_NOT_REPEAT = (
    "the run cannot be compared, as {} differed from the fault-free run's before any "
    "fault; seed the program, and if it resumes from a folder, pass {} for that"
)


class _Attempt:
    """Hosts a job, and holds what has followed its latest start."""

    explainer: Explainer
    planner: Planner
    recorder: Recorder
    incidents: IncidentReader
    trial: Trial

    def __init__(self, plan: Plan, address: Address | None) -> None:
        self._plan, self._address = plan, address

    def host(self, options: RunOptions, spec: JobSpec) -> Outcome:
        """Start the job afresh, and return how it has ended."""
        assert options.scratch is not None
        self.explainer, self.planner = Explainer(), Planner()
        self.recorder = Recorder(
            most_calls=None if spec.settings.is_a_plan else MOST_CALLS_OF_A_RUN
        )
        self.incidents = IncidentReader()
        self._as_one_world = AsOneWorld()
        self.trial = Trial.create(options.scratch, self._plan)
        self.trial.enter()
        progress = self.planner.progress
        options = replace(options, has_run_enough=lambda: progress.has_run_enough)
        on_event = self._feed_all if spec.settings.shapes_only else self.explainer.feed
        return host_job(options, spec, self._address, on_event)

    def _feed_all(self, event: Event) -> None:
        self.explainer.feed(event)
        event = self._as_one_world.view(event)
        self.planner.feed(event)
        self.recorder.feed(event)
        self.incidents.feed(event)


def host(
    options: RunOptions,
    spec: JobSpec,
    address: Address | None,
    expected: str | None,
    fault_free: Result | None,
    cluster: ClusterFigures,
) -> Summary:
    """Run the program once, judge it, and return what the command is to print.

    `expected` is a scenario's result, or that of the `fault_free` run if one was made.
    """
    with scratch_folder() as folder:
        plan = _plan_for(options.program, spec, wants_result=bool(expected))
        options = replace(_filled_in(options, folder), scratch=folder)
        attempt = _Attempt(plan, address)
        outcome = refolding(options, spec, attempt.host)
        explainer, planner, trial = attempt.explainer, attempt.planner, attempt.trial
        log, works = EventLog(outcome.events), outcome.completed_works
        status = outcome.status
        if trial.has_cluster_log and not log.find("process.start"):
            if spec.settings.shapes_only:
                raise InputError(_CLUSTER_BY_SHAPES)
            explainer = Explainer()
            log, works = _read_cluster_log(trial.cluster_log, explainer)
            status = _status_of_cluster(status, log, explainer)
            if spec.log is not None:
                with trial.cluster_log.open("rb") as source, writing_log(spec.log) as file:
                    shutil.copyfileobj(source, file)
        result = trial.result()
    first_fault_ns = min((fault.t_ns for fault in log.find("fault.injected")), default=math.inf)
    if fault_free is not None and not result.starts_as(fault_free, first_fault_ns):
        raise InputError(_DOES_NOT_REPEAT.format("its weights", NEW_FOLDER))
    if fault_free is not None and not result.downloads_as(fault_free, first_fault_ns):
        if (expected := fault_free.without_downloads().expected) is None:
            raise InputError(_DOES_NOT_REPEAT.format("what it read from the device", NEW_FOLDER))
        say(DOWNLOADS_DIFFER)
    if expected is not None and not status and not result.is_comparable_with(expected):
        say(_OTHER_MODE)
    elif expected is not None and not status:
        compared = comparison_of(result, expected, after=log[-1])
        if spec.log is not None and spec.log.is_file():
            with spec.log.open("ab") as file:
                file.write(msgspec.json.encode(compared) + b"\n")
        explainer.feed(compared)
    explanation = explainer.finish()
    if not status and explainer.has_races:
        status = RACE
    elif not status and is_corrupted(explanation):
        status = WRONG_RESULT
    summary = summarise(log, works, status, spec.log, explanation)
    if not spec.settings.shapes_only:
        return summary
    recoveries = recovery_times(attempt.incidents)
    of_recoveries = recovery_fields(recoveries)
    summary = summary.extended(recovery_lines(recoveries), of_recoveries)
    if not spec.settings.is_a_plan:
        return with_the_step(summary, attempt.recorder.recording)
    answer = conclude(planner, attempt.recorder.recording, explanation, summary, cluster)
    return answer._replace(fields=answer.fields | of_recoveries)


def join_host(options: RunOptions, address: Address) -> int:
    """Run a program as another node of the job at that address, and return its exit status."""
    with scratch_folder() as folder:
        return join_job(_filled_in(options, folder), address)


def _filled_in(options: RunOptions, scratch: Path) -> RunOptions:
    """Return the options with a new folder and a free port in place of their placeholders."""
    words = filled_in(options.program.words, scratch)
    return replace(options, program=Program(words, options.program.is_script))


def _plan_for(program: Program, spec: JobSpec, wants_result: bool) -> Plan:
    # A command such as pytest may open many clusters, none of which the faults are meant for.
    is_for_a_cluster = program.is_script or wants_result
    return Plan(
        faults=tuple(map(str, spec.faults)) if is_for_a_cluster else None,
        check_races=spec.settings.check_races,
        wants_result=wants_result,
        unchecked=spec.unchecked,
    )


def _status_of_cluster(status: int, log: EventLog, explainer: Explainer) -> int:
    """Return the exit status of a script that opened a cluster, and tell the explainer of it.

    The cluster's own log does not know how its process went on to end.
    """
    status = 0 if status == 1 and explainer.has_races else own_status(status, log)
    checks = next((close.checks for close in log.find("run.close")), None)
    explainer.feed(RunClose(status, checks, t_ns=log[-1].t_ns))
    return status


def _read_cluster_log(path: Path, explainer: Explainer) -> tuple[EventLog, int]:
    """Feed a log to the explainer. Return its rare events, and how many works completed."""
    notable, works = [], 0
    for event in LogReader(path):
        explainer.feed(event)
        if isinstance(event, WorkEnded) and event.state == "completed":
            works += 1
        if not event._routine:
            notable.append(event)
    return EventLog(notable), works
