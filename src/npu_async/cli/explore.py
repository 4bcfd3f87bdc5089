"""The options of `npu-async explore`, and its report."""

import json
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npu_async.analysis.explain import Explanation
from npu_async.analysis.explore.search import NEW_FOLDER, Failure, Search
from npu_async.cli.render import printable
from npu_async.cli.run import check_program, prepare_environment
from npu_async.dropin.environment import DEFAULT_DEVICES
from npu_async.dropin.job.spec import DEFAULT_SKIP_AFTER, job_spec
from npu_async.errors import InputError, say
from npu_async.faults.fault import Kind
from npu_async.faults.scenario import Scenario
from npu_async.faults.trial import Trial
from npu_async.settings.chips import DEFAULT_CHIP
from npu_async.settings.limits import MAX_PROCESSES, seconds_to_ns

if TYPE_CHECKING:
    from npu_async.cli.trials import Trials

_OUTPUT_LINES = 15


def explore(
    words: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]")],
    nproc: Annotated[
        int | None,
        typer.Option(metavar="N", help="Ranks of a torch_npu script.", min=1, max=MAX_PROCESSES),
    ] = None,
    kinds: Annotated[str, typer.Option(metavar="K,...", help="Kinds of fault.")] = "uce,ecc,link",
    budget: Annotated[int, typer.Option(metavar="RUNS", help="Schedules to try.", min=1)] = 60,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For scenario files.")] = Path(
        "failures"
    ),
    seed: Annotated[int, typer.Option(metavar="S", help="Chooses the schedules.")] = 0,
    max_restarts: Annotated[int, typer.Option(metavar="N", help="As for run.", min=0)] = 0,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="A longer run hangs. Default: 15 s + 5 healthy runs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Try faults all over a program. Exit 1, with a scenario file for each way that it fails."""
    check_program(words[0], is_script=True)
    chosen = list(dict.fromkeys(kind.strip() for kind in kinds.split(",")))
    if unknown := [kind for kind in chosen if kind not in get_args(Kind)]:
        raise InputError(f"unknown kind {unknown[0]!r}; choose from {', '.join(get_args(Kind))}")
    if nproc is None and max_restarts:
        raise InputError("--max-restarts needs --nproc")
    if timeout is not None:
        seconds_to_ns("--timeout", timeout)
    if out.exists() and not out.is_dir():
        raise InputError(f"--out {out} is not a folder")
    devices = max(DEFAULT_DEVICES, min(nproc or 0, 64))
    spec = job_spec(
        ranks=nproc,
        chip=DEFAULT_CHIP,
        faults=[],
        log=None,
        skip_after=DEFAULT_SKIP_AFTER,
        devices=devices,
        seed=0,
    )
    prepare_environment(nproc)
    from npu_async.cli.trials import Trials
    from npu_async.dropin.launcher.program import Program
    from npu_async.dropin.launcher.run import Launch

    launch = Launch(Program(tuple(words), True), nproc, max_restarts, False, timeout)
    with Trial.temporary() as trial:
        trials = Trials(launch, spec, trial)
        search = Search(trials, chosen, seed)
        _run_without_faults(trials, search)
        seconds, failures = _sweep(search, budget)
    given = {"nproc": nproc, "max-restarts": max_restarts}
    given["devices"] = devices if devices > DEFAULT_DEVICES else None
    options = [f"--{name}={value}" for name, value in given.items() if value]
    hung = [f"--timeout={round(trials.timeout or 0)}"]
    reports = [
        _save(each, search.expected_result, out, options + hung * (each.how == "hang"), words)
        for each in failures
    ]
    _report(search, seconds, reports, as_json)
    raise typer.Exit(1 if failures else 0)


def _run_without_faults(trials: "Trials", search: Search) -> None:
    runs = []
    for _ in range(2):
        began = time.monotonic()
        runs.append(trials(()))
        if runs[-1].status:
            tail = printable("\n".join(trials.output.splitlines()[-_OUTPUT_LINES:]))
            raise InputError(f"with no fault the program exits with {runs[-1].status}:\n{tail}")
    trials.timeout = trials.timeout or 15 + 5 * (time.monotonic() - began)
    search.learn(*runs)
    if search.expected_result is None:
        say("the program has no result that can be compared, so only crashes and hangs count")


def _sweep(search: Search, budget: int) -> tuple[float, list[Failure]]:
    """The bar has no thread of its own, as each run is forked from this process."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not console.is_terminal, **quiet) as bar:  # type: ignore[arg-type]
        task, began = bar.add_task("exploring", total=budget), time.monotonic()
        for _ in search.sweep(budget):
            text = f"exploring; {len(search.failures)} distinct failures"
            bar.update(task, advance=1, description=text, refresh=True)
        seconds = time.monotonic() - began
        task, failures = bar.add_task("shrinking", total=len(search.failures)), []
        for failure in search.failures.values():
            failures.append(search.shrink(failure))
            bar.update(task, advance=1, refresh=True)
    return seconds, failures


def _save(
    failure: Failure, expected: str | None, out: Path, options: list[str], words: list[str]
) -> dict[str, Any]:
    what = f"{failure.how}: {failure.error}" if failure.error else failure.how
    lines = failure.explanation.lines(short=True)
    text = Scenario(list(failure.faults), expected).as_toml([what, *lines])
    try:
        out.mkdir(parents=True, exist_ok=True)
        path = _write_beside_others(out, failure.how, text)
    except OSError as error:
        raise InputError(
            f"cannot write to {out}: {error.strerror}; the scenario is\n{text}"
        ) from None
    command = shlex.join(["npu-async", "run", *options, f"--scenario={path}", *words])
    return {
        "how": failure.how,
        "error": failure.error,
        "count": failure.runs,
        "faults": list(map(str, failure.faults)),
        "explanation": failure.explanation,
        "scenario": str(path),
        "command": command.replace(NEW_FOLDER, """'"$(mktemp -d)"'"""),
    }


def _write_beside_others(out: Path, stem: str, text: str) -> Path:
    """An earlier file may be someone's regression test by now."""
    number = 1
    while (path := out / f"{stem}-{number}.toml").exists() and path.read_bytes() != text.encode():
        number += 1
    path.write_bytes(text.encode())
    return path


def _report(search: Search, seconds: float, reports: list[dict[str, Any]], as_json: bool) -> None:
    rate = search.runs / seconds
    if as_json:
        counts = {name: getattr(search, name) for name in ("runs", "with_two_faults", "void_runs")}
        print(
            json.dumps(
                {**counts, "runs_per_second": rate, "failures": reports},
                default=Explanation.to_dict,
            )
        )
        return
    for each in reports:
        error = f": {each['error']}" if each["error"] else ""
        print(printable(f"{each['how']}{error} (in {each['count']} of the runs)"))
        told = each["explanation"].lines(short=True)
        lines = [f"smallest: {' and '.join(each['faults'])}", *told, each["command"]]
        print(printable("".join(f"  {line}\n" for line in lines)))
    void = f", {search.void_runs} with nothing to damage" if search.void_runs else ""
    print(
        f"{search.runs} runs ({search.with_two_faults} with two faults{void}) at {rate:.2g} a "
        f"second; {len(reports) or 'no'} distinct failure{'' if len(reports) == 1 else 's'}"
    )
