"""The options of `npu-async explore`, and the course of a sweep."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from _npu_async_command import importing
from npu_async.analysis.explore.ran import Ran, check_fault_free
from npu_async.analysis.explore.search import DOWNLOADS_DIFFER, Failure, Runner, Search
from npu_async.cli.programs import IsAModule, Words, check_program, is_a_script, prepare_environment
from npu_async.cli.sweep import findings
from npu_async.cli.sweep.progress_file import ProgressFile
from npu_async.cli.sweep.target import Target, usual_devices
from npu_async.dropin.environment import MODULE_FLAG
from npu_async.dropin.job.spec import DEFAULT_SKIP_AFTER
from npu_async.dropin.launcher import hash_seeds
from npu_async.errors import InputError, say
from npu_async.events.checks import known_checks
from npu_async.faults.fault import Kind
from npu_async.settings.chips import DEFAULT_CHIP
from npu_async.settings.limits import MAX_DEVICES, MAX_PROCESSES, seconds_to_ns

_INTERRUPTED = 130
# A run counts as hung after these seconds, these skips of the clock and these fault-free runs.
_SPARE_SECONDS, _SKIPS, _HEALTHY_RUNS = 15, 3, 5
_SECONDS_BETWEEN_LINES = 10  # of progress, where no terminal can show a bar
_MOST_SECONDS_SHOWN = 120  # A longer time is given in minutes.


def explore(
    words: Words,
    is_a_module: IsAModule = False,
    nproc: Annotated[
        int | None,
        typer.Option(metavar="N", help="Ranks of a torch_npu script.", min=1, max=MAX_PROCESSES),
    ] = None,
    kinds: Annotated[
        str, typer.Option(metavar="K,...", help="Kinds of fault to try.")
    ] = "uce,ecc,link",
    budget: Annotated[
        int,
        typer.Option(
            metavar="RUNS", help="Runs with faults. Shrinking a failure takes a few more.", min=1
        ),
    ] = 60,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Where scenario files go. None is overwritten.")
    ] = Path("failures"),
    seed: Annotated[int, typer.Option(metavar="S", help="Chooses the faults.")] = 0,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Runs at a time. Default: 1, or on Ray every CPU.",
            min=1,
            max=MAX_PROCESSES,
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Make the runs on this Ray cluster.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with a sweep that was interrupted.")
    ] = False,
    devices: Annotated[int | None, typer.Option(metavar="N", help="As for run.")] = None,
    chip: Annotated[str, typer.Option(metavar="NAME", help="As for run.")] = DEFAULT_CHIP,
    max_restarts: Annotated[int, typer.Option(metavar="N", help="As for run.", min=0)] = 0,
    keep_survivors: Annotated[bool, typer.Option("--keep-survivors", help="As for run.")] = False,
    unchecked: Annotated[str | None, typer.Option(metavar="PART,...", help="As for run.")] = None,
    shapes_only: Annotated[bool, typer.Option("--shapes-only", help="As for run.")] = False,
    expert_skew: Annotated[float, typer.Option(metavar="FACTOR", help="As for run.")] = 1.0,
    skip_after: Annotated[
        float, typer.Option(metavar="SECONDS", help="As for run.")
    ] = DEFAULT_SKIP_AFTER,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="A longer run hangs. Default: from a healthy run."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Try faults all over a program. Exit 1, with a scenario file for each way that it fails."""
    is_script = is_a_script(words) or (words[0].endswith(".py") and Path(words[0]).is_file())
    if is_a_module:
        words, is_script = [MODULE_FLAG, *words], True
    check_program(words, is_script)
    chosen = list(dict.fromkeys(kind.strip() for kind in kinds.split(",")))
    if unknown := [kind for kind in chosen if kind not in get_args(Kind)]:
        raise InputError(f"unknown kind {unknown[0]!r}; choose from {', '.join(get_args(Kind))}")
    if timeout is not None:
        seconds_to_ns("--timeout", timeout)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is not a folder")
    if devices is None:
        devices = max(usual_devices(chip, shapes_only), min(nproc or 0, MAX_DEVICES))
    target = Target(
        words=tuple(words),
        is_script=is_script,
        nproc=nproc,
        devices=devices,
        chip=chip,
        max_restarts=max_restarts,
        keep_survivors=keep_survivors,
        skip_after=skip_after,
        unchecked=known_checks(unchecked or ()),
        shapes_only=shapes_only,
        expert_skew=expert_skew,
    )
    target.spec()  # A bad option is refused here, and not by each run.
    trials = _trials(target, jobs, ray)
    progress = ProgressFile(out, target, trials.run, resume)
    search = Search(progress.run, chosen, seed)
    with _interruptible(progress), contextlib.closing(trials):
        trials.timeout = trials.timeout_afresh = timeout
        say("running the program with no fault first, a few times")
        first = _run_without_faults(trials.run_afresh)
        trials.timeout_afresh = timeout or _time_limit(first, skip_after, jobs or 1)
        trials.import_libraries(first)
        usual = _run_without_faults(trials.run)
        _learn(search, first, usual)
        trials.timeout = timeout or _time_limit(usual, skip_after, jobs or 1)
        trials.expected = search.expected_result
        repeats_survived = bool(is_script and nproc and hash_seeds.is_left_to_us())
        repeats = min(len(chosen), budget) if repeats_survived else 0
        _say_how_long(
            budget - len(progress.known), usual, repeats, first, jobs, is_on_ray=ray is not None
        )
        rate, failures = _sweep(search, budget, progress, trials.run_afresh)
        if repeats_survived:
            say("repeating one survived fault of each kind, with a hash seed for each rank")
            failures += search.retry_survived(trials.run_afresh)
    program = words if is_script else ["--", *words]
    saved = []
    for failure in failures:
        options = _options_of(
            target, round(trials.timeout_afresh) if failure.how == "hang" else None
        )
        saved.append(findings.save(failure, search.expected_result, out, options, program))
    progress.remove()
    findings.report(search, rate, saved, as_json)
    raise typer.Exit(1 if failures else 0)


def _trials(target: Target, jobs: int | None, ray: str | None) -> Any:
    """Return what runs the trials, on this machine or on a Ray cluster."""
    if ray is not None:
        with importing():
            from npu_async.cli.sweep.on_ray import RayTrials

        return RayTrials(target, jobs, ray)
    prepare_environment(target.nproc)
    with importing():
        from npu_async.cli.sweep.trials import Trials

    return Trials(target, jobs or 1)


@contextlib.contextmanager
def _interruptible(progress: ProgressFile) -> Iterator[None]:
    """Let a signal end the sweep as Ctrl-C does, and say how to resume it."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        done = len(progress.known)
        hint = "; add --resume to go on from there" if done else ""
        say(f"interrupted after {done} runs{hint}")
        raise typer.Exit(_INTERRUPTED) from None


def _run_without_faults(run: Runner) -> Ran:
    [(_, ran)] = run([()])
    check_fault_free(ran)
    return ran


def _learn(search: Search, first: Ran, ran: Ran) -> None:
    """Let the search learn from two fault-free runs, and say what it cannot compare."""
    search.learn(first, ran)
    if not search.do_downloads_repeat:
        say(DOWNLOADS_DIFFER)
    if search.expected_result is None:
        say("the program has no result that can be compared, so only crashes and hangs count")
    elif search.do_downloads_repeat and ran.result.downloads:
        say("the program does not train, so each run must read the same values from its devices")
    elif any(part.unknown for part in ran.result.parts):
        say("by shapes, results are compared only in step counts, learning rates and known values")


def _time_limit(ran: Ran, skip_after: float, jobs: int) -> float:
    """Return the seconds after which a run counts as hung, given a fault-free one."""
    jobs_on_a_core = math.ceil(jobs / (os.cpu_count() or 1))
    limit = _SPARE_SECONDS + _HEALTHY_RUNS * ran.seconds * jobs_on_a_core
    if any(points.is_a_script for points in ran.points):
        limit += _SKIPS * skip_after
    return limit


def _say_how_long(
    runs: int, usual: Ran, repeats: int, afresh: Ran, jobs: int | None, is_on_ray: bool
) -> None:
    """Say how long so many runs and repeats should take, given a fault-free one of either sort."""
    if runs < 1:
        return
    at_a_time = (jobs or 1) if is_on_ray else min(jobs or 1, os.cpu_count() or 1)
    seconds = math.ceil(runs / at_a_time) * usual.seconds
    seconds += math.ceil(repeats / at_a_time) * afresh.seconds
    duration = _in_words(seconds)
    if is_on_ray and jobs is None:
        duration += " divided by the cluster's CPUs"
    what = f"{runs} run{'' if runs == 1 else 's'}"
    if repeats:
        what += f" and {repeats} slower repeat{'' if repeats == 1 else 's'}"
    say(
        f"{what} should take about {duration} at the fault-free pace; a restart can double that, "
        "and hangs and shrinking add to it"
    )


def _in_words(seconds: float) -> str:
    """Write a duration roughly, such as "40 s" or "12 min"."""
    if seconds < _MOST_SECONDS_SHOWN:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:,.0f} min"


def _sweep(
    search: Search, budget: int, progress: ProgressFile, rerun: Runner
) -> tuple[float, list[Failure]]:
    """Sweep and shrink under a progress bar. Return the runs in a second, and the failures.

    The bar has no thread, as each run is forked from here.
    """
    console, known = Console(stderr=True), len(progress.known)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not console.is_terminal, **quiet) as bar:  # type: ignore[arg-type]
        task, failed = bar.add_task("exploring", total=budget), 0
        began = last_line = time.monotonic()
        for done, has_failed in enumerate(search.sweep(budget), 1):
            if has_failed:
                failed += 1
            bar.update(task, advance=1, description=f"exploring; {failed} failed", refresh=True)
            if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                seconds_a_run = (last_line - began) / max(len(progress.known) - known, 1)
                left = _in_words((budget - done) * seconds_a_run)
                say(f"{done} of {budget} runs; {failed} failed; about {left} left")
        rate = (len(progress.known) - known) / (time.monotonic() - began)
        task, failures = bar.add_task("shrinking", total=len(search.failures)), []
        for failure in search.failures.values():
            failures.append(search.shrink(failure, rerun))
            bar.update(task, advance=1, refresh=True)
    return rate, failures


def _options_of(target: Target, timeout: int | None) -> list[str]:
    """Return the options with which `run` starts the same program, without the defaults."""
    given = {
        "nproc": (target.nproc, None),
        "max-restarts": (target.max_restarts, 0),
        "devices": (target.devices, usual_devices(target.chip, target.shapes_only)),
        "chip": (target.chip, DEFAULT_CHIP),
        "skip-after": (target.skip_after, DEFAULT_SKIP_AFTER),
        "unchecked": (",".join(target.unchecked), ""),
        "expert-skew": (target.expert_skew, 1.0),
        "timeout": (timeout, None),
    }
    options = [f"--{name}={value}" for name, (value, default) in given.items() if value != default]
    if target.keep_survivors:
        options.append("--keep-survivors")
    if target.shapes_only:
        options.append("--shapes-only")
    return options
