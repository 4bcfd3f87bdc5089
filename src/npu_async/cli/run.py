"""The options of `npu-async run` and `npu-async plan`, and the lines that they end with."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

import npu_async as npu
from _npu_async_command import importing
from npu_async.cli import plan
from npu_async.cli.programs import IsAModule, Words, check_program, is_a_script, prepare_environment
from npu_async.cli.sweep.target import Target, usual_devices
from npu_async.dropin.environment import DEFAULT_DEVICES, MODULE_FLAG
from npu_async.dropin.job.handshake import SECRET, network_secret
from npu_async.dropin.job.spec import DEFAULT_SKIP_AFTER
from npu_async.dropin.launcher.host_memory import own_limit
from npu_async.errors import printable, say
from npu_async.events.checks import known_checks
from npu_async.events.files import check_log_replaceable
from npu_async.faults.scenario import Scenario, read_scenario
from npu_async.settings.chips import DEFAULT_CHIP, find_chip
from npu_async.settings.failures import ClusterFigures
from npu_async.settings.limits import MAX_PROCESSES, MAX_RANKS, seconds_to_ns

_JOB_OPTIONS = ("devices", "chip", "fault", "scenario", "seed", "log", "skip_after", "real_time")
_CHECK_OPTIONS = ("check_races", "compare", "unchecked")
_SHAPES_OPTIONS = ("shapes_only", "expert_skew", "nnodes", "real_ranks", "profile")
_PLAN_OPTIONS = tuple(field.name for field in dataclasses.fields(ClusterFigures))
_HOSTS_OPTIONS = (
    *_JOB_OPTIONS,
    *_CHECK_OPTIONS,
    *_SHAPES_OPTIONS,
    *_PLAN_OPTIONS,
    "listen",
    "as_json",
)


def _option(metavar: str, text: str, **more: Any) -> object:
    return typer.Option(metavar=metavar, help=text, **more)


def _is_given(context: typer.Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name == "COMMANDLINE"


def run(
    context: typer.Context,
    words: Words,
    is_a_module: IsAModule = False,
    nproc: Annotated[
        int | None,
        _option(
            "N",
            f"Start N ranks, up to {MAX_PROCESSES}, as torchrun would.",
            min=1,
            max=MAX_PROCESSES,
        ),
    ] = None,
    nnodes: Annotated[
        int | None,
        _option(
            "M",
            "By shapes, emulate M nodes of N ranks, of which only a few really run.",
            min=1,
            max=MAX_RANKS,
        ),
    ] = None,
    real_ranks: Annotated[
        str | None,
        _option("RANKS", "In a job of several nodes, really run these ranks too: 3,8-11 or all."),
    ] = None,
    devices: Annotated[
        int, _option("N", "Devices on each node, up to 64. By shapes, an A3 node has 16.")
    ] = DEFAULT_DEVICES,
    chip: Annotated[str, _option("NAME", "A chip's name, A2 or A3.")] = DEFAULT_CHIP,
    fault: Annotated[
        list[str] | None,
        _option("SPEC", "A fault, such as uce:rank=1,step=3,target=param. Repeatable."),
    ] = None,
    scenario: Annotated[Path | None, _option("FILE", "Take faults from this TOML file.")] = None,
    seed: Annotated[int, _option("S", "Chooses damage, landings and the ranks' hash seeds.")] = 0,
    log: Annotated[Path | None, _option("FILE", "Write one event log for all processes.")] = None,
    max_restarts: Annotated[
        int, _option("N", "With --nproc, restart all ranks after a failure, up to N times.", min=0)
    ] = 0,
    keep_survivors: Annotated[
        bool,
        typer.Option(
            "--keep-survivors", help="With --nproc, a rank's death does not end the others."
        ),
    ] = False,
    timeout: Annotated[
        float | None, _option("SECONDS", "End the program after this much real time; exit 124.")
    ] = None,
    skip_after: Annotated[
        float, _option("SECONDS", "Skip to the next timer once every rank is blocked this long.")
    ] = DEFAULT_SKIP_AFTER,
    real_time: Annotated[bool, typer.Option("--real-time", help="Never skip ahead.")] = False,
    check_races: Annotated[
        bool, typer.Option("--check-races", help="Log every access, to name more lines of a race.")
    ] = False,
    compare: Annotated[
        bool,
        typer.Option("--compare", help="Run it with no fault first; exit 5 unless both end alike."),
    ] = False,
    unchecked: Annotated[
        str | None,
        _option(
            "PART,...", "What the job loses on purpose: optimizer, lr, buffers, scaler, damage."
        ),
    ] = None,
    shapes_only: Annotated[
        bool, typer.Option("--shapes-only", help="Keep no values in large tensors, nor any file.")
    ] = False,
    expert_skew: Annotated[
        float, _option("FACTOR", "By shapes, the busiest expert gets this many fair shares.")
    ] = 1.0,
    profile: Annotated[
        Path | None, _option("FILE", "By shapes, time kernels as in this kernel_details.csv.")
    ] = None,
    listen: Annotated[
        str | None, _option("HOST:PORT", f"Let nodes that have the same {SECRET} join here.")
    ] = None,
    join: Annotated[str | None, _option("HOST:PORT", "Be another node of that job.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="End with a line of JSON.")] = False,
) -> None:
    """Run a torch_npu program, unmodified. Exit with its status, or 3 if a fault never fired."""
    is_a_plan = context.info_name == plan.NAME
    is_script = is_a_script(words)
    if is_a_module:
        words, is_script = [MODULE_FLAG, *words], True
    check_program(words, is_script)
    if not _is_given(context, "devices"):
        devices = usual_devices(chip, shapes_only or is_a_plan)
    target = Target(
        words=tuple(words),
        is_script=is_script,
        nproc=nproc,
        devices=devices,
        chip=chip,
        max_restarts=max_restarts,
        keep_survivors=keep_survivors,
        skip_after=None if real_time else skip_after,
        unchecked=known_checks(unchecked or ()),
        shapes_only=shapes_only or is_a_plan,
        expert_skew=expert_skew,
        nodes=nnodes,
        real_ranks=real_ranks,
    )
    if timeout is not None:
        seconds_to_ns("--timeout", timeout)
    for name in _HOSTS_OPTIONS if join else ():
        if _is_given(context, name):
            flag = name.removeprefix("as_").replace("_", "-")
            raise npu.InputError(f"--{flag} belongs to the run that hosts the job, not to --join")
    if nnodes and (listen or compare):
        raise npu.InputError("--listen and --compare need every rank, and --nnodes plays most")
    if profile is not None and not target.shapes_only:
        raise npu.InputError("--profile needs --shapes-only, since only then are ops timed")
    from_file = read_scenario(scenario) if scenario else Scenario([], None)
    faults = [*map(npu.Fault.parse, fault or ()), *from_file.faults]
    spec = target.spec(
        faults,
        log,
        seed=seed,
        check_races=check_races,
        has_other_nodes=bool(listen),
        is_a_plan=is_a_plan,
    )
    if compare and (listen or not faults):
        raise npu.InputError("--compare needs a fault, and a job on one machine")
    # These are checked again when they are used, but by then the backend has been built.
    if log is not None:
        check_log_replaceable(log)
    if listen or join:
        network_secret()
    own_limit()
    prepare_environment(nproc)
    if is_a_plan:
        plan.silence_cleaning()
    with importing():
        from npu_async.cli.comparison import fault_free_result
        from npu_async.cli.hosting import host, join_host
        from npu_async.dropin.job.connection import Address
        from npu_async.dropin.launcher.preload import skip_teardown_of_preloaded
        from npu_async.dropin.launcher.program import Program
        from npu_async.dropin.launcher.run import RunOptions
        from npu_async.ops.calibration import calibrate

    if profile is not None:
        spec = spec.calibrated(calibrate(profile, find_chip(chip)))
    # --compare loads torch's compiler here. By shapes a script may be a launcher, which only the
    # start of a new Python prepares for folding.
    may_share_torch = not (compare or target.shapes_only or join)
    program = Program(tuple(words), is_script)
    options = RunOptions(
        program, nproc, max_restarts, keep_survivors, timeout, may_share_torch=may_share_torch
    )
    if join:
        raise typer.Exit(join_host(options, Address.parse(join)))
    expected, fault_free = from_file.expected_result, None
    if compare:
        fault_free = fault_free_result(target, timeout, spec.seed)
        expected = fault_free.expected
    address = Address.parse(listen) if listen else None
    cluster = context.ensure_object(ClusterFigures)  # Only `plan` has options for these.
    summary = host(options, spec, address, expected, fault_free, cluster)
    if as_json:
        print(json.dumps(summary.fields))
    else:
        for line in summary.lines:
            say(line)
        for line in summary.answer:
            print(printable(line))
    skip_teardown_of_preloaded()
    raise typer.Exit(summary.status)
