"""Turns a cluster's arguments and its environment into the settings of a run."""

import os
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from npu_async.errors import InputError
from npu_async.events.base import RunSettings
from npu_async.hccl.rank_table import read_rank_table
from npu_async.hccl.topology import Topology
from npu_async.runtime.job import check_rank_count
from npu_async.settings.chips import find_chip
from npu_async.settings.environment import read_settings
from npu_async.settings.limits import seconds_to_ns
from npu_async.settings.variables.reading import VARIABLES, check_input, emulated_variables
from npu_async.settings.variables.row import Reader


def _as_text(value: object) -> str:
    """Return a variable's text. torch_npu would read "True" as 0."""
    return str(int(value) if isinstance(value, bool) else value)


def run_settings(
    ranks: int, chip: str, timeout: float | timedelta, env: Mapping[str, object]
) -> RunSettings:
    """Check a cluster's arguments, and return them with the environment as a run's settings."""
    check_rank_count(ranks)
    for name in env:
        if name not in VARIABLES:
            raise InputError(f"{name} is not emulated; docs/variables.md lists what env takes")
    given = {**os.environ, **{name: _as_text(value) for name, value in env.items()}}
    variables = emulated_variables(given)
    check_input(variables, *Reader)
    settings, profile = read_settings(variables), find_chip(chip)
    visible = Topology(1, profile, settings.visible_devices, None).visible
    table, problem = None, None
    if settings.rank_table_file:
        try:
            table = read_rank_table(Path(settings.rank_table_file), ranks, visible)
        except InputError as error:
            problem = str(error)
    timeout_ns = seconds_to_ns("timeout", timeout)
    return RunSettings(ranks, profile.name, timeout_ns, "virtual", variables, table, problem)
