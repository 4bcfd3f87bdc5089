"""The commands. Each imports torch only when it runs, so that `--help` is quick."""

import dataclasses
import io
import json
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

import npu_async as npu
from _npu_async_command import importing
from npu_async import autoload
from npu_async.analysis.explain import Explainer
from npu_async.analysis.latency import recovery_latencies
from npu_async.analysis.recovery_time.incidents import IncidentReader
from npu_async.analysis.recovery_time.prediction import recovery_times
from npu_async.analysis.recovery_time.wording import recovery_fields, recovery_lines
from npu_async.cli import explore, plan, plan_options, render, run, upstream, views
from npu_async.cli.summary import NEVER_FIRED
from npu_async.errors import printable, say
from npu_async.events.reader import LogReader
from npu_async.settings.limits import MAX_RANKS
from npu_async.settings.version import VERSION

app = typer.Typer(
    help="An emulator of the Ascend NPU runtime, for testing fault-tolerant training.",
    epilog="Exit status 2 means bad usage or input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"npu-async {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Take the options that come before any command, and set up the output."""
    # A log may hold any character, whatever the locale. The ranks of `run` inherit this stream.
    starts_ranks = context.invoked_subcommand in ("run", plan.NAME)
    if not starts_ranks and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def demo(
    ranks: Annotated[int, typer.Option(min=2, max=MAX_RANKS, help="How many ranks train.")] = 8,
    seed: Annotated[int, typer.Option(help="Seeds the model, the data and the damage.")] = 0,
    log: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the event log.")] = None,
    fault: Annotated[
        list[str] | None,
        typer.Option(metavar="SPEC", help="In place of the UCE, such as kill:rank=2,step=4."),
    ] = None,
    scenario: Annotated[Path | None, typer.Option(metavar="FILE", help="Faults in TOML.")] = None,
    repair: Annotated[bool, typer.Option(help="Repair the weights from a peer.")] = True,
    as_json: AsJson = False,
) -> None:
    """Train, suffer a memory fault, recover. Exit 1 unless the weights are the fault-free ones."""
    _own_warnings()
    faults = [
        *map(npu.Fault.parse, fault or ()),
        *(npu.load_scenario(scenario) if scenario else ()),
    ]
    with importing():
        from npu_async.cli import demo as demo_module

    result = npu.run(demo_module.demo, ranks, seed, faults, log, repair)
    specs = list(map(str, result.faults))
    latencies = recovery_latencies(result.log)
    if as_json:
        verdict = {"weights_equal": result.problem is None, "problem": result.problem}
        stages = [row._asdict() for row in latencies]
        print(json.dumps({"faults": specs, **verdict, "latency": stages}))
    else:
        console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 110)
        console.print(f"Training data-parallel on {ranks} ranks, with {' and '.join(specs)}\n")
        console.print(render.timeline(result.log), *render.latency_tables(latencies))
        console.print("Emulated times come from a model; measured times are the emulator's own.")
        good = "Final weights equal the fault-free run's, bit for bit."
        console.print(printable(result.problem or good), style="red" if result.problem else "green")
    if result.problem:
        raise typer.Exit(1)
    raise typer.Exit(NEVER_FIRED if result.log.find("run.end")[0].unfired else 0)


app.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(run.run)
app.command(
    plan.NAME,
    help=plan.HELP,
    context_settings={"allow_interspersed_args": False},
    no_args_is_help=True,
)(plan_options.plan)
app.command(context_settings={"allow_interspersed_args": False}, no_args_is_help=True)(
    explore.explore
)


@app.command()
def build(as_json: AsJson = False) -> None:
    """Build the native backend that `run` needs, if it is not built, and print where it is."""
    with importing():
        from npu_async.dropin.clock.library import build_clock
        from npu_async.dropin.files.private import build_tracer
        from npu_async.dropin.native import build as builder

    library = str(builder.build())
    build_clock(Path(library).parent)
    build_tracer(Path(library).parent)
    print(json.dumps({"library": library}) if as_json else library)


@app.command()
def replay(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="An event log.")],
    as_json: AsJson = False,
) -> None:
    """Run a log's inputs through a fresh runtime. Exit 1 and the first difference if any."""
    _own_warnings()
    with importing():
        replay_log = npu.replay
    result = replay_log(log)
    if as_json:
        print(json.dumps({"matches": result.matches, **dataclasses.asdict(result)}))
    elif result.matches:
        derived = result.events - result.inputs
        what = "outcomes" if result.outcomes_only else "derived events"
        print(printable(f"{log}: replayed {result.inputs} inputs; all {derived} {what} match"))
    else:
        print(printable(str(result.difference)))
    raise typer.Exit(0 if result.matches else 1)


@app.command()
def explain(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="An event log.")],
    as_json: AsJson = False,
) -> None:
    """Say what went wrong in a run: the verdict, the culprits, their lines, and what followed."""
    _own_warnings()
    explainer, incidents = Explainer(), IncidentReader()
    for event in LogReader(log):
        explainer.feed(event)
        incidents.feed(event)
    explanation, recoveries = explainer.finish(), recovery_times(incidents)
    if as_json:
        print(json.dumps(explanation.to_dict() | recovery_fields(recoveries)))
    else:
        print(printable("\n".join([*explanation.lines(), *recovery_lines(recoveries)])))


app.command()(views.report)
app.command()(views.trace)
app.command()(upstream.upstream)


def _own_warnings() -> None:
    """Print warnings as the command's own lines.

    `run` must not call this, since its ranks are forked from this process.
    """
    warnings.formatwarning = lambda message, *_, **__: printable(f"npu-async: warning: {message}\n")


def main() -> None:
    """Run the command, and turn bad input into a message and exit status 2."""
    autoload.hold_back()
    try:
        app()
    except KeyboardInterrupt:  # Typer catches only those that come once a command runs
        sys.exit(128 + signal.SIGINT)
    except npu.InputError as error:
        say(str(error))
        sys.exit(2)
    except OSError as error:  # such as a full disk
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(2)
