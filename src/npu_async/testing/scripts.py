"""Runs a script with `npu-async run`, for a test."""

import functools
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import final

from npu_async.analysis.explain import Explanation, explain
from npu_async.dropin.environment import COMMAND
from npu_async.errors import InputError
from npu_async.events.log import EventLog, read_log


@final
@dataclass(frozen=True)
class ScriptResult:
    """What one `npu-async run` gave: its exit status, its output and its log."""

    status: int
    stdout: str = field(repr=False)
    stderr: str = field(repr=False)
    log_path: Path

    @functools.cached_property
    def log(self) -> EventLog:
        return read_log(self.log_path)

    @functools.cached_property
    def explanation(self) -> Explanation:
        return explain(self.log_path)


def run_script(words: Sequence[object], log: Path, env: Mapping[str, str]) -> ScriptResult:
    """Run `npu-async run` with these words, and raise `InputError` if it wrote no log."""
    command = [*COMMAND, "run", f"--log={log}", *map(str, words)]
    done = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=env, check=False
    )
    if not log.exists():
        raise InputError(done.stderr.strip())
    return ScriptResult(done.returncode, done.stdout, done.stderr, log)
