"""The options that `npu-async plan` has beyond those of `run`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from npu_async.cli.run import run
from npu_async.settings import failures
from npu_async.settings.failures import ClusterFigures

Command = Callable[..., None]
_DEFAULTS = ClusterFigures()


def _option(metavar: str, text: str) -> object:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="How often to checkpoint")


def _with_options_of(base: Command, but: str) -> Callable[[Command], Command]:
    """Return a decorator that shows Typer the parameters of `base` before a command's own.

    The command gets those of `base` among its `**` arguments.
    """

    def extend(command: Command) -> Command:
        shared = inspect.signature(base)
        parameters = inspect.signature(command).parameters.values()
        own = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        kept = [parameter for name, parameter in shared.parameters.items() if name != but]
        signature = shared.replace(parameters=[*kept, *own])
        vars(command)["__signature__"] = signature
        command.__annotations__ = base.__annotations__ | command.__annotations__
        return command

    return extend


@_with_options_of(run, but="compare")  # which needs a whole run
def plan(
    context: typer.Context,
    *,
    failure_rate: Annotated[
        float | None,
        _option(
            "RATE",
            f"Failures in 1,000 device-days. Default: {failures.FAILURES_PER_1000_DEVICE_DAYS}.",
        ),
    ] = None,
    storage_bandwidth: Annotated[
        float | None,
        _option(
            "GB/S",
            "At which the whole job saves and loads. Default: "
            f"{failures.WRITE_BYTES_PER_SECOND / failures.GIGABYTE:g} and "
            f"{failures.READ_BYTES_PER_SECOND / failures.GIGABYTE:g}.",
        ),
    ] = None,
    restart_seconds: Annotated[
        float | None,
        _option(
            "SECONDS",
            f"From a failure's detection to the load. Default: {_DEFAULTS.seconds_until_load:g}.",
        ),
    ] = None,
    checkpoint_size: Annotated[
        float | None, _option("GB", "In place of the weights and optimizer state that are found.")
    ] = None,
    **shared: Any,
) -> None:
    """Check the figures of the cluster, and leave them in the context for the answer."""
    context.obj = ClusterFigures(failure_rate, storage_bandwidth, restart_seconds, checkpoint_size)
    run(context, **shared)
